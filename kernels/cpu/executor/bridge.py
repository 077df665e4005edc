"""The dispatcher's native functions, as Python calls them."""

import ctypes
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ....queues.memory.blocks import Block
from ...codegen.launch_args import SCRATCH_BYTES
from .spans import LOG_ADDRESS
from .tables import BindContext

_FASTCALL = 0x80


class _MethodDef(ctypes.Structure):
    """CPython's `PyMethodDef`, which is part of its stable ABI."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_new_builtin = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.POINTER(_MethodDef), ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


@functools.cache
def _definition(address: int) -> _MethodDef:
    """Kept for good, because a function object goes on pointing at it."""
    return _MethodDef(b"launch", address, _FASTCALL, None)


class Bridge:
    """One device's. Functions that return at once keep the GIL: taking it back can be slow."""

    def __init__(self, addresses: Mapping[str, int]) -> None:
        def bind(convention: Any, name: str, count: int) -> Any:
            return convention(*[ctypes.c_int64] * (count + 1))(addresses[name])

        self.open, self.stop = (bind(ctypes.PYFUNCTYPE, name, 1) for name in ("open", "stop"))
        self.submit = bind(ctypes.PYFUNCTYPE, "submit", 2)
        self.release = bind(ctypes.PYFUNCTYPE, "release", 2)
        self.cancel = bind(ctypes.PYFUNCTYPE, "cancel", 2)
        self.lane = bind(ctypes.CFUNCTYPE, "lane", 3)
        self.caller_runs = bind(ctypes.CFUNCTYPE, "caller_runs", 3)
        self.collect = bind(ctypes.CFUNCTYPE, "collect", 1)

        self._scratch = Block(SCRATCH_BYTES)
        """For `run_here`. That is called only under the lock, so by one thread at a time."""
        caller = np.zeros(BindContext.WORDS, np.int64)
        caller[BindContext.SCRATCH] = self._scratch.address
        caller[BindContext.LOG] = LOG_ADDRESS.buffer_info()[0]
        caller[BindContext.TO_INTEGER] = _address_of(ctypes.pythonapi.PyLong_AsLongLong)
        caller[BindContext.TO_BOOL] = _address_of(ctypes.pythonapi.PyBool_FromLong)
        # Every call uses one of these, so they are built-in functions: ctypes costs far more.
        self.bind: Callable[..., bool] = _new_builtin(_definition(addresses["bind"]), caller, None)
        """Takes the address of `LaunchArgs` and an array for each binding, and fills them in."""
        self.run_here: Callable[..., bool] = _new_builtin(
            _definition(addresses["run_here"]), caller, None
        )
        """`bind`, and then run the launch on this thread and say whether all went well."""


def _address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0
