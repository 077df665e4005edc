"""Reads each kind of thing that can be compiled, as a program or as a stored one.

A frontend is imported only when a source needs it, as a warm load needs none.
"""

import contextlib
import os
import posixpath
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from ..errors import CompileError, InputError
from ..frontends import torch
from ..frontends.capture.spec import Spec
from ..frontends.carry import Wanted, with_carry
from ..scheduler.ir.carry import Pairs
from ..scheduler.ir.program import Program
from ..scheduler.options import Options
from ..support import hub
from ..support.platform.files import open_regular
from .caches import pickling
from .caches.artifacts import Stored
from .caches.onnx_imports import Names, import_bytes, import_file
from .calls.compiled import Compiled
from .calls.instance import Instance
from .devices import Device, Kind
from .format.container import Container, Contents
from .format.header import is_container
from .module import Module

MIN_CACHED_BYTES = 1 << 16
"""A smaller model in bytes is imported sooner than another process would start."""


class ModelProto(Protocol):
    """An `onnx.ModelProto`, described so that nothing has to import onnx."""

    ir_version: int

    def SerializeToString(self) -> bytes: ...


Example = Spec | ArrayLike
Functions = Mapping[str, tuple[Callable[..., Any], Sequence[Example] | Example]]
Source = str | os.PathLike[str] | bytes | bytearray | ModelProto | Callable[..., Any] | Functions
"""A `torch.nn.Module` and an `ExportedProgram` are callables."""


class TorchSettings(NamedTuple):
    trusted: bool = False
    """Whether a .pt2 file may run code as it loads."""
    kind: Kind = "cpu"
    lanes: int | None = None
    """These two are for the device on which a program is compared with PyTorch's."""

    @contextlib.contextmanager
    def load(self, program: Program) -> Iterator[Module]:
        """On a device of its own, so that the user's sees no calls but the user's."""
        with Device(self.kind, self.lanes) as device:
            yield Module(Instance(Compiled.of(program, device, Options())))


_USUAL = TorchSettings()


def read_source(
    source: object,
    specs: Sequence[Any],
    outputs: Sequence[str] | None = None,
    settings: TorchSettings = _USUAL,
) -> Program | Stored:
    wanted = _checked_names(outputs)
    if torch.is_module(source):
        return _keep(torch.import_module(source, specs, settings.load), wanted)
    if callable(source) and not torch.is_exported(source):
        return _keep(_capture({"main": (source, specs)}), wanted)
    if specs:
        raise InputError("only a function or a torch.nn.Module takes specs: a model has its own")
    if torch.is_exported(source):
        return _keep(torch.import_exported(source, settings.load), wanted)
    if isinstance(source, Mapping):
        if not source:
            raise InputError("a module needs at least one function")
        return _keep(_capture({n: _function(n, item) for n, item in source.items()}), wanted)
    if isinstance(source, str) and source.startswith(hub.PREFIX):
        return _read_from_hub(source, wanted, settings)
    if isinstance(source, str | os.PathLike):
        if "\0" in os.fsdecode(source):
            raise InputError(f"a path cannot hold a null character, but got {source!r}")
        return _read_file(Path(os.fsdecode(source)), wanted, settings)
    if isinstance(source, bytes | bytearray | memoryview):
        return _read_bytes(bytes(source), wanted)
    if type(source).__name__ == "ModelProto":
        return _import(source, wanted)
    raise InputError(
        "expected a path, bytes, an onnx.ModelProto, a PyTorch model, a function or a dict of "
        f"functions, but got {type(source).__name__}"
    )


def read_carrying(
    source: object,
    specs: Sequence[Any],
    outputs: Sequence[str],
    carry: Wanted,
    settings: TorchSettings,
) -> tuple[Program | Stored, Pairs]:
    """With those `outputs`, and the ones that are carried. Gives what `carry` comes to as well."""
    whole = with_carry(_as_program(read_source(source, specs, None, settings)), carry)
    attrs = whole.default_function.attrs
    fed = (output for _, output in attrs["carry"] if output is not None)
    names = tuple(dict.fromkeys((*(_checked_names(outputs) or ()), *fed)))
    if set(names) <= set(attrs["outputs"]):
        return _keep(whole, names), attrs["carry"]
    return read_source(source, specs, names, settings), attrs["carry"]


def with_seed(read: Program | Stored, seed: int) -> Program:
    """Each function gets a seed of its own, or they would all draw the same numbers."""
    program = _as_program(read)
    for number, function in enumerate(program.of_kind("public")):
        if function.attrs.get("random"):
            function.attrs["seed"] = (seed + number * 0x9E3779B97F4A7C15) % 2**63
    return program


def _as_program(read: Program | Stored) -> Program:
    return read.read() if isinstance(read, Stored) else read


def _checked_names(outputs: object) -> Names:
    if outputs is None:
        return None
    names = tuple(outputs) if isinstance(outputs, Sequence) and not isinstance(outputs, str) else ()
    if not all(isinstance(name, str) for name in names) or not 0 < len(names) == len(set(names)):
        raise InputError(f"outputs= takes a list of different names, but got {outputs!r}")
    return names


def _function(name: object, item: Any) -> tuple[Callable[..., Any], Sequence[Any]]:
    if not isinstance(name, str) or not isinstance(item, tuple | list) or len(item) != 2:
        raise InputError(f"expected name -> (function, specs), but got {name!r} -> {item!r}")
    function, specs = item
    return function, [specs] if isinstance(specs, Spec | np.ndarray | np.generic) else list(specs)


def _capture(functions: Mapping[str, tuple[Callable[..., Any], Sequence[Any]]]) -> Program:
    from ..frontends.numpy_api.numpy_proxy import capture_numpy

    return capture_numpy(functions)


def _saved(file: BinaryIO, name: str) -> Stored:
    def read() -> Program:
        from ..frontends.onnx_import.fallback import Fallback
        from .format.contents import read_program

        return read_program(contents, Fallback)

    contents = Container(file, name).read()
    return Stored(contents, read)


def _import(model: Any, outputs: Names) -> Program:
    from ..frontends.onnx_import.importer import import_model

    return import_model(model, outputs)


def _imported(contents: Contents) -> Stored:
    return Stored(contents, partial(pickling.load, [contents.arrays]), "highest")


def _read_bytes(data: bytes, outputs: Names) -> Program | Stored:
    name = "the model in bytes"
    if is_container(data[:16]):
        with tempfile.TemporaryFile() as file:
            file.write(data)
            file.flush()
            return _keep(_saved(file, name), outputs)
    if len(data) >= MIN_CACHED_BYTES:
        # A refusal is made again below, where it names no temporary file.
        with contextlib.suppress(OSError, CompileError):
            return _imported(import_bytes(data, name, outputs))
    from ..frontends.onnx_import.reading import parse_model

    return _import(parse_model(data, name), outputs)


def _read_file(path: Path, outputs: Names, settings: TorchSettings) -> Program | Stored:
    try:
        with open_regular(path) as file:
            if path.suffix == ".pt2":
                program = torch.import_file(file, str(path), settings.trusted, settings.load)
                return _keep(program, outputs)
            if path.suffix == ".tlm" or is_container(file.read(16)):
                return _keep(_saved(file, str(path)), outputs)
        return _imported(import_file(path, outputs))
    except OSError as error:
        raise CompileError(f"cannot read {path}: {error.strerror or error}") from error


def _read_from_hub(name: str, outputs: Names, settings: TorchSettings) -> Program | Stored:
    path = hub.download(name)
    try:
        return _read_file(path, outputs, settings)
    except CompileError:
        # Only now is it worth parsing the model here, to see whether it needs further files.
        if path.suffix == ".pt2" or not _download_weights(name, path):
            raise
    return _read_file(path, outputs, settings)


def _download_weights(name: str, path: Path) -> bool:
    """Fetch the external weights that the model `name`, now at `path`, lacks. False if none."""
    from ..frontends.onnx_import.reading import missing_files

    missing = missing_files(path)
    for location in missing:
        hub.download(posixpath.normpath(f"{name.rpartition('/')[0]}/{location}"))
    return bool(missing)


def _keep(read: Program | Stored, outputs: Names) -> Program | Stored:
    """`read`, with only these outputs of the function that `module.outputs` describes."""
    if outputs is None:
        return read
    from ..scheduler.passes.flow.prune import remove_dead

    program = _as_program(read)
    function = program.default_function
    ending = function.body.ops[-1]
    results = dict(zip(function.attrs["outputs"], ending.operands, strict=True))
    if unknown := [name for name in outputs if name not in results]:
        raise InputError(f"there is no output {unknown[0]!r}, only {list(results)}")
    fed = (output for _, output in function.attrs.get("carry", ()) if output is not None)
    outputs = tuple(dict.fromkeys((*outputs, *fed)))
    function.attrs["outputs"], ending.operands = outputs, [results[name] for name in outputs]
    remove_dead(function.body)
    return program
