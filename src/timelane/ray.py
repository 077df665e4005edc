"""A module as a Ray Serve deployment or a Ray Data stage. Ray does all placing and transport."""

from __future__ import annotations

import contextvars
import functools
import importlib
import json
import math
import os
import pickle
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from .errors import InputError, Overloaded
from .pipelines.interface import pipeline
from .pipelines.options import stage
from .runtime.calls.signature import Signature
from .runtime.devices import Device, substitute_default
from .runtime.loading import compile
from .runtime.module import Module
from .scheduler.ir.program import PRECISIONS, Array, Precision
from .support.checks import check_choice

try:
    # Typed as Any, so that type checks come out the same whether or not Ray is installed.
    ray: Any = importlib.import_module("ray")
except ModuleNotFoundError as missing:
    raise ModuleNotFoundError("timelane.ray needs Ray: pip install 'ray[data,serve]'") from missing

Loader: TypeAlias = Callable[[], Module]
Source: TypeAlias = "Module | str | os.PathLike[str] | Loader"

MAX_ONGOING_REQUESTS = 128
"""Serve's own default of five would leave a replica little to run in lock-step."""

_CONSTANTS = {"NaN": "null", "Infinity": "1e999"}
_STRING_OR_CONSTANT = re.compile(r'"(?:[^"\\]|\\.)*+"|NaN|Infinity')


def replica_device() -> Device:
    """A new device that is sized to what Ray gave the actor or task that calls this.

    It has a lane for each CPU. If Ray gave it memory too, half of that is its memory limit.
    """
    try:
        given = ray.get_runtime_context().get_assigned_resources() if ray.is_initialized() else None
    except AssertionError:  # How Ray says that this is the driver.
        given = None
    if given is None:
        raise InputError("replica_device() is for use inside a Ray actor or task")
    lanes = max(math.ceil(given.get("CPU", 1)), 1)
    return Device(lanes=lanes, memory_limit=int(given.get("memory", 0)) // 2 or None)


def deployment(
    source: Source,
    *,
    function: str | None = None,
    precision: Precision | None = None,
    **options: Any,
) -> Any:
    """A Serve application whose replicas each run the module, for `serve.run` or `.bind`.

    `source` is a module, a path that every node can read, or a function of no arguments that
    returns a module. `precision` is for a path, and `options` go to `serve.deployment`. A handle
    takes what `Module.invoke` takes.
    Over HTTP, a JSON object of inputs by name gives one of outputs by name.
    """
    serve = importlib.import_module("ray.serve")
    options = {"max_ongoing_requests": MAX_ONGOING_REQUESTS, **options}
    return serve.deployment(**options)(ModuleReplica).bind(_loader(source, precision), function)


def map_batches(
    dataset: Any,
    source: Source,
    *,
    function: str | None = None,
    precision: Precision | None = None,
    batch_size: int = 64,
    **options: Any,
) -> Any:
    """`dataset` with a column for each output of the module, whose inputs are its columns by name.

    The first axis of every input and output is the rows. Rows may differ in shape. `source` is as
    for `deployment`, and `options` go to `Dataset.map_batches`.
    """
    arguments = (_loader(source, precision), function)
    return dataset.map_batches(
        ModuleBatches,
        fn_constructor_args=arguments,
        batch_size=batch_size,
        batch_format="numpy",
        **options,
    )


def _loader(source: Source, precision: Precision | None) -> Loader:
    if precision is not None:
        check_choice("precision", precision, PRECISIONS)
    if isinstance(source, str | os.PathLike):
        return functools.partial(compile, os.path.abspath(source), precision=precision)
    if precision not in (None, getattr(source, "precision", None)):
        raise InputError("precision= is for a path: give a module its own when you compile it")
    if isinstance(source, Module):
        # As bytes, or Ray would unpickle it before the replica has a device to put it on.
        return functools.partial(pickle.loads, ray.cloudpickle.dumps(source))
    if not callable(source):
        raise InputError(
            "expected a module, a path or a function that returns a module, "
            f"but got {type(source).__name__}"
        )
    return source


class _Worker:
    def __init__(self, load: Loader, function: str | None) -> None:
        context = contextvars.copy_context()
        context.run(substitute_default.set, replica_device())
        module = context.run(load)
        if not isinstance(module, Module):
            raise InputError(f"the source must return a module, not {type(module).__name__}")
        self._module, self._function = module, function
        entry = module.loaded.entry(function)
        self._signature: Signature = entry.signature
        self._has_state = bool(entry.groups)

    def _by_name(self, result: Any) -> dict[str, Array]:
        names = self._signature.output_names
        return dict(zip(names, [result] if len(names) == 1 else result or (), strict=True))


class ModuleReplica(_Worker):
    async def __call__(self, *inputs: Any, **options: Any) -> Any:
        if len(inputs) == 1 and isinstance(inputs[0], _starlette("requests").Request):
            return await self._answer(inputs[0])
        return await self._module.invoke(*inputs, **{"function": self._function, **options})

    async def stats(self) -> Any:
        """`Device.stats` of this replica."""
        return self._module.loaded.device.stats()

    async def _answer(self, request: Any) -> Any:
        respond = _starlette("responses").JSONResponse
        try:
            inputs = await request.json()
        except (ValueError, RecursionError):
            inputs = None
        if not isinstance(inputs, dict):
            names = list(self._signature.input_names)
            return respond({"detail": f"the body must be a JSON object with the keys {names}"}, 400)
        try:
            result = await self._module.invoke(inputs, function=self._function)
        except InputError as error:
            return respond({"detail": str(error)}, 422)
        except Overloaded as error:
            return respond({"detail": str(error)}, 503, {"Retry-After": "1"})
        outputs = self._by_name(result).items()
        members = ",".join(f"{json.dumps(name)}:{_to_json(output)}" for name, output in outputs)
        return _starlette("responses").Response(f"{{{members}}}", media_type="application/json")


@functools.cache
def _starlette(name: str) -> Any:
    """It comes with Serve, which users of Ray Data need not have."""
    return importlib.import_module(f"starlette.{name}")


def _to_json(output: Array | list[Any]) -> str:
    """JSON has no NaN, which becomes null, nor infinity, which becomes a number that overflows."""
    text = json.dumps(
        output if isinstance(output, list) else output.tolist(), separators=(",", ":")
    )
    if "NaN" not in text and "Infinity" not in text:
        return text
    return _STRING_OR_CONSTANT.sub(lambda found: _CONSTANTS.get(found[0], found[0]), text)


class ModuleBatches(_Worker):
    def __init__(self, load: Loader, function: str | None) -> None:
        super().__init__(load, function)
        if self._has_state:
            raise InputError(
                "the module keeps state from call to call, so a row's result would depend on "
                "which rows its worker had before: make the state an input and an output"
            )

    def __call__(self, batch: Mapping[str, Array]) -> dict[str, Array]:
        names = self._signature.input_names
        if absent := [name for name in names if name not in batch]:
            raise InputError(f"the module needs the columns {absent}, but there are {list(batch)}")
        if taken := [name for name in self._signature.output_names if name in batch]:
            raise InputError(
                f"the module's outputs would overwrite the columns {taken}: "
                "rename or drop those columns, or rename the outputs"
            )
        columns = [batch[name] for name in names]
        count = len(next(iter(batch.values())))
        if all(column.dtype != object for column in columns):
            result = self._module(*columns, function=self._function)
            return {**batch, **self._rows_of(result, count)}
        # Rows of different shapes are one call each. They run in lock-step, with no padding.
        rows = (tuple(np.asarray(cell)[None] for cell in row) for row in zip(*columns, strict=True))
        with pipeline(rows, stage(self._module, function=self._function), window=count) as results:
            outputs = [self._rows_of(result, 1) for result in results]
        return {**batch, **{name: _join([each[name] for each in outputs]) for name in outputs[0]}}

    def _rows_of(self, result: Any, count: int) -> dict[str, Array]:
        outputs = self._by_name(result)
        for name, array in outputs.items():
            if array.shape[:1] != (count,):
                raise InputError(
                    f"output {name!r} must have one row for each of {count} rows of input, "
                    f"but has shape {array.shape}"
                )
        return outputs


def _join(rows: list[Array]) -> Array:
    if len({row.shape for row in rows}) == 1:
        return np.concatenate(rows)
    return np.fromiter((row[0] for row in rows), object, len(rows))
