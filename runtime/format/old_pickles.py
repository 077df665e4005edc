"""Keeps the pickles of earlier releases loadable.

A pickle names each class by the module that it had then, and those of release 0.1 hold the IR's own
objects. Today's pickles of a module hold only the .tlm format and the state.
"""

import importlib
import sys
from functools import partial
from types import ModuleType

_MOVES = {
    "frontends.helpers": ("frontends.numpy_api.helpers", "HostFunction"),
    "frontends.spec": ("frontends.capture.spec", "Spec"),
    "frontends.state": ("frontends.numpy_api.state", "State"),
    "progress": ("support.progress", "PipelineStats StageStats"),
    "runtime.profiling.report": ("profiling.report", "DispatchTime"),
    "runtime.serving.limits": ("serving.limits", "Limits"),
    "runtime.signature": ("runtime.calls.signature", "Outputs"),
    "runtime.tracing.report": ("profiling.report", "DispatchTime"),
    "scheduler.dims": ("scheduler.ir.dims", "Apply Expr Symbol"),
    "scheduler.ir": ("scheduler.ir.program", "Block Function Handle Op Program TensorType Value"),
    "scheduler.pipeline": ("scheduler.options", "Options"),
}
"""From an old module, to today's and the classes that went there."""


def register_old_names() -> None:
    """Make each old name importable. `pickle.loads` has no other hook for a class that moved."""
    for old, (new, classes) in _MOVES.items():
        name = f"timelane.{old}"
        module = sys.modules.setdefault(name, ModuleType(name))
        vars(module)["__getattr__"] = partial(_moved, f"timelane.{new}", classes.split())


def _moved(home: str, classes: list[str], name: str) -> object:
    if name not in classes:
        raise AttributeError(name)
    return getattr(importlib.import_module(home), name)
