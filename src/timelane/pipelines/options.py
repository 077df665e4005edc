"""How users describe stages: `stage`, `flat_map`, `filter`, `batch` and `unbatch`."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from inspect import isasyncgenfunction
from typing import Any

from ..errors import InputError
from ..queues.ops.host_call import is_async
from ..runtime.module import Module
from ..support.checks import check_priority, check_timeout, whole_number
from .fields import Fields, Names, checked_names


class Kind(enum.Enum):
    MAP = "stage"
    FLAT_MAP = "flat_map"
    FILTER = "filter"


@dataclass(frozen=True)
class Stage:
    """A function or module in a pipeline, with its options."""

    target: Callable[..., Any]
    kind: Kind = Kind.MAP
    workers: int | None = None
    function: str | None = None
    priority: int = 0
    timeout: float | None = None
    processes: bool = False
    retries: int = 0
    take: str | tuple[str, ...] | None = None
    into: str | tuple[str, ...] | None = None

    @property
    def fields(self) -> Fields:
        return Fields((self.take,) if isinstance(self.take, str) else self.take, self.into)

    @property
    def module(self) -> Module | None:
        """The module that the stage calls on its device. `flat_map` and `filter` need a call's
        result on the host, so they take a module for a plain function.
        """
        return self.target if isinstance(self.target, Module) and self.kind is Kind.MAP else None

    @property
    def is_async(self) -> bool:
        target = _unwrapped(self.target)
        parts = target, type(target).__call__
        return is_async(target) or (
            self.kind is Kind.FLAT_MAP and any(map(isasyncgenfunction, parts))
        )

    @property
    def name(self) -> str:
        target = _unwrapped(self.target)
        if isinstance(target, Module):
            name = f"module({', '.join(target.loaded.entry(self.function).signature.input_names)})"
        else:
            name = str(getattr(target, "__name__", type(target).__name__))
        return name if self.kind is Kind.MAP else f"{self.kind.value}({name})"


@dataclass(frozen=True)
class Batch:
    """A stage that gathers items into lists."""

    size: int
    timeout: float | None
    name = "batch"


@dataclass(frozen=True)
class Unbatch:
    """A stage that gives each member of a batch its part of the batch's result."""

    name = "unbatch"


AnyStage = Stage | Batch | Unbatch


def _unwrapped(target: Callable[..., Any]) -> Callable[..., Any]:
    return _unwrapped(target.func) if isinstance(target, functools.partial) else target


def stage(
    target: Callable[..., Any] | Stage,
    workers: int | None = None,
    *,
    function: str | None = None,
    priority: int = 0,
    timeout: float | None = None,
    processes: bool = False,
    retries: int = 0,
    take: Names | None = None,
    into: Names | None = None,
) -> Stage:
    """A pipeline stage with options.

    `workers` is how many items it has at once: by default one for a function, and the whole window
    for a module. With `processes`, a plain function runs in that many worker processes. An item
    that fails is tried up to `retries` more times. `timeout` limits each try, for a stage that can
    be stopped: a module, an async function or a process. `function` and `priority` are those of
    `Module.invoke`.

    For items that are dicts, `take` names the fields that `target` gets as its arguments, and
    `into` the field that its result is added as, or one for each of several results. After a
    `batch`, it gets a list for each field, and gives a result for each member.
    """
    given = {
        "workers": None if workers is None else whole_number("workers", workers, 1),
        "function": function,
        "priority": check_priority(priority),
        "timeout": check_timeout(timeout),
        "processes": bool(processes),
        "retries": whole_number("retries", retries),
        "take": checked_names("take", take),
        "into": checked_names("into", into),
    }
    changes: dict[str, Any] = {k: v for k, v in given.items() if v != getattr(Stage, k)}
    return _checked(replace(_as_stage(target), **changes))


def flat_map(
    target: Callable[..., Any] | Stage,
    workers: int | None = None,
    *,
    timeout: float | None = None,
    processes: bool = False,
    retries: int = 0,
    take: Names | None = None,
    into: Names | None = None,
) -> Stage:
    """A stage that passes on each value that `target(item)` yields, as room for it comes up.

    `target` is a plain or async generator function, or returns any iterable. The options are those
    of `stage`. `timeout` limits the wait for each value. A retry starts the item again, and skips
    as many values as were passed on already.
    """
    expands = _of_kind(target, Kind.FLAT_MAP)
    return stage(
        expands,
        workers,
        timeout=timeout,
        processes=processes,
        retries=retries,
        take=take,
        into=into,
    )


def filter(
    target: Callable[..., Any] | Stage,
    workers: int | None = None,
    *,
    timeout: float | None = None,
    processes: bool = False,
    retries: int = 0,
    take: Names | None = None,
) -> Stage:
    """A stage that keeps the items for which `target(item)` is true, with `stage`'s options."""
    keeps = _of_kind(target, Kind.FILTER)
    return stage(keeps, workers, timeout=timeout, processes=processes, retries=retries, take=take)


def batch(size: int, timeout: float | None = None) -> Batch:
    """A stage that gathers items into lists of `size`.

    A list is shorter if the items end, or if its first item has waited for `timeout` seconds.
    """
    return Batch(whole_number("size", size, 1), check_timeout(timeout))


def unbatch() -> Unbatch:
    """A stage that undoes the last `batch`: each member goes on with its own result.

    The stages in between must give a list or an array with a value for each member, in order, or
    else a dict, a named tuple or a module's outputs of those. A value that is an exception fails
    its member, and an error of the whole batch fails them all.
    """
    return Unbatch()


def _as_stage(target: object) -> Stage:
    if isinstance(target, Stage):
        return target
    if isinstance(target, Batch | Unbatch):
        raise InputError(f"tl.{target.name} runs no function, so it goes in a pipeline as it is")
    if target is unbatch:
        raise InputError("tl.unbatch makes a stage, so call it: tl.unbatch()")
    if target is batch:
        raise InputError("tl.batch makes a stage, so call it, as in tl.batch(500)")
    if not callable(target):
        raise InputError(f"a stage is a module or a function, but got {type(target).__name__}")
    return Stage(target)


def _of_kind(target: object, kind: Kind) -> Stage:
    given = _as_stage(target)
    if given.kind is not Kind.MAP:
        raise InputError(f"tl.{kind.value} takes a function, but got {given.name}")
    return replace(given, kind=kind)


def _checked(stage: Stage) -> Stage:
    if stage.kind is Kind.FILTER and stage.into is not None:
        raise InputError(f"{stage.name} passes items on as they are, so it takes no into=")
    if stage.processes and (stage.is_async or isinstance(stage.target, Module)):
        raise InputError(f"processes=True is only for a plain function, which {stage.name} is not")
    if stage.module is not None:
        stage.module.loaded.entry(stage.function)
    elif (stage.function, stage.priority) != (None, 0):
        raise InputError("function= and priority= are only for a stage that is a module")
    elif stage.timeout is not None and not (stage.processes or stage.is_async):
        raise InputError(
            "timeout= is only for a stage that is a module, is async or has processes=True: "
            f"{stage.name} would run on a thread, which cannot be stopped"
        )
    return stage
