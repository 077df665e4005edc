"""From what users hand over to a module."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError
from ..frontends.capture import capture
from ..frontends.spec import Spec
from ..scheduler.ir import Program
from ..scheduler.passes.waves import FAVOURS
from ..scheduler.pipeline import Options
from .compiled import Compiled
from .devices import Device, default_device
from .module import Module


def compile(
    source: Any, *specs: Any, device: Device | None = None, favour: str = "concurrency"
) -> Module:
    """Make a module that runs on `device`, or on the default device that modules share.

    `source` is the path of an .onnx file or a saved module, an `onnx.ModelProto`, a NumPy function
    with a `Spec` or an example array for each argument, or a dict of name -> (function, specs).
    `favour` is "concurrency" or "memory": which to prefer when ordering independent kernels.
    """
    if device is not None and not isinstance(device, Device):
        raise InputError(f"device= takes a tl.Device, but got {device!r}")
    if favour not in FAVOURS:
        raise InputError(f"favour= is one of {list(FAVOURS)}, but got {favour!r}")
    program = read_source(source, specs)
    return Module(Compiled(program, device or default_device(), Options(favour)))


async def load(
    source: Any, *specs: Any, device: Device | None = None, favour: str = "concurrency"
) -> Module:
    """`compile`, on another thread so that the event loop goes on."""
    import anyio.to_thread

    work = functools.partial(compile, source, *specs, device=device, favour=favour)
    return await anyio.to_thread.run_sync(work, abandon_on_cancel=True)


def read_source(source: Any, specs: Sequence[Any]) -> Program:
    if callable(source):
        return capture({"main": (source, specs)})
    if specs:
        raise InputError("only a function takes specs: a model or a dict brings its own")
    if isinstance(source, Mapping):
        if not source:
            raise InputError("a module needs at least one function")
        return capture({name: _function(name, item) for name, item in source.items()})
    if isinstance(source, str | os.PathLike):
        return _read_file(Path(source))
    if type(source).__name__ == "ModelProto":
        from ..frontends.onnx_import.importer import import_model

        return import_model(source)
    raise InputError(
        "expected a path, an onnx.ModelProto, a function or a dict of functions, "
        f"but got {type(source).__name__}"
    )


def _function(name: object, item: Any) -> tuple[Callable[..., Any], Sequence[Any]]:
    if not isinstance(name, str) or not isinstance(item, tuple | list) or len(item) != 2:
        raise InputError(f"expected name -> (function, specs), but got {name!r} -> {item!r}")
    function, specs = item
    return function, [specs] if isinstance(specs, Spec | np.ndarray | np.generic) else list(specs)


def _read_file(path: Path) -> Program:
    from ..frontends.onnx_import.importer import import_model
    from ..frontends.onnx_import.reading import read_model

    return import_model(read_model(path))
