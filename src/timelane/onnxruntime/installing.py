"""`install`: makes `import onnxruntime` lead to Timelane's sessions."""

import functools
import importlib
import importlib.machinery
import importlib.util
import sys
import threading
from contextlib import ExitStack
from typing import Any, Self

import timelane as tl

from ..support.checks import check_choice
from . import errors
from .real import RealRuntime
from .session import installed_settings

_lock = threading.RLock()
_undo = ExitStack()
_real_runtime = functools.cache(RealRuntime)


class Installation:
    """What `install` returns. Leaving its `with` block undoes it."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings

    def uninstall(self) -> None:
        """Undo this `install`. Sessions that exist go on as they are."""
        with _lock:
            installed_settings[:] = [
                each for each in installed_settings if each is not self._settings
            ]
            if not installed_settings:
                _undo.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.uninstall()


def install(precision: str = "highest", device: tl.Device | None = None) -> Installation:
    """From now on, in all threads, the sessions that libraries ask onnxruntime for are Timelane's.

    A model that Timelane refuses, or a session that asks for another provider, stays on the real
    onnxruntime, and the logger "timelane.onnxruntime" says why. Where that is not installed, this
    package is imported in its place. Of several calls, the latest that is not undone counts.
    """
    check_choice("precision", precision, ("highest", "high", "medium", "low"))
    if device is not None and not isinstance(device, tl.Device):
        raise tl.InputError(f"device= takes a tl.Device, but got {device!r}")
    settings = {"precision": precision, "device": device}
    with _lock:
        if not installed_settings:
            if importlib.util.find_spec("onnxruntime") is None:
                _stand_in()
            else:
                _real_runtime(importlib.import_module("onnxruntime")).take_over(_undo)
        installed_settings.append(settings)
    return Installation(settings)


def uninstall() -> None:
    """Undo every `install`. Sessions that exist go on as they are."""
    with _lock:
        installed_settings.clear()
        _undo.close()


def _stand_in() -> None:
    ours = sys.modules[__name__.rpartition(".")[0]]
    public = {name: getattr(ours, name) for name in (*ours.__all__, "__version__")}
    raised = {name: item for name, item in public.items() if hasattr(errors, name)}
    contents = {
        "onnxruntime": public,
        "onnxruntime.capi": {},
        "onnxruntime.capi.onnxruntime_pybind11_state": raised,
    }
    for name, members in contents.items():
        spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        _undo.callback(sys.modules.pop, name, None)
        vars(module).update(members)
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)
