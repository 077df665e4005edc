"""PyTorch models, by way of PyTorch's own exporter to ONNX.

Nothing here imports torch or onnx until it is given such a model.
"""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, BinaryIO

from ...errors import CompileError
from ...scheduler.ir.program import Program

Loader = Callable[[Program], AbstractContextManager[Any]]
"""Makes a Timelane module of a program, for as long as it takes to compare it with PyTorch's."""


def is_module(source: object) -> bool:
    return "torch" in sys.modules and isinstance(source, sys.modules["torch"].nn.Module)


def is_exported(source: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(source, torch.export.ExportedProgram)


def import_module(module: Any, examples: Sequence[Any], load: Loader) -> Program:
    """`examples` has a `Spec`, a tensor or an array for each argument of `module.forward`."""
    _require_exporter()
    from .importer import from_module

    return from_module(module, examples, load)


def import_exported(exported: Any, load: Loader) -> Program:
    _require_exporter()
    from .importer import from_exported

    return from_exported(exported, load)


def import_file(file: BinaryIO, name: str, trusted: bool, load: Loader) -> Program:
    """Only a file that is `trusted` may hold pickles, or anything else that would run as code."""
    from .archive import without_code

    with nullcontext(file) if trusted else without_code(file, name) as readable:
        _require_exporter()
        from .exporting import read_export

        exported = read_export(readable, name)
    return import_exported(exported, load)


def _require_exporter() -> None:
    if not all(map(importlib.util.find_spec, ("torch", "onnxscript"))):
        raise CompileError("PyTorch models need its exporter: pip install 'timelane[torch]'")
