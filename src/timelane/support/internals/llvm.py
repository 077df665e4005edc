"""What leans on llvmlite's internals."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

from llvmlite.binding import ModuleRef, create_context, ffi, set_option

_emitting: set[object] = set()


@contextlib.contextmanager
def without_strength_reduction() -> Iterator[None]:
    """Loop strength reduction takes a third of LLVM's time, and makes no kernel faster.

    Its switch is one for the whole process, so it is off only while some thread is in such a block:
    Numba, for one, shares this LLVM.
    """
    user = object()
    try:
        with ffi.lib._lock:
            if not _emitting:
                set_option("timelane", "-disable-lsr=true")
            _emitting.add(user)
        yield
    finally:
        with ffi.lib._lock:
            _emitting.discard(user)
            if not _emitting:
                set_option("timelane", "-disable-lsr=false")


# These do without the one lock that llvmlite holds around every call. LLVM itself needs none, if no
# other thread uses the same target machine or context.


def parse_unlocked(text: str) -> Any:
    """`parse_assembly`, in a context of its own."""
    context = create_context()
    with ffi.OutputString() as error:
        module = ffi.lib.LLVMPY_ParseAssembly._cfn(context, text.encode(), error)
        if error:
            raise RuntimeError(str(error))
    return ModuleRef(module, context)


def run_passes_unlocked(passes: Any, module: Any, builder: Any) -> None:
    ffi.lib.LLVMPY_RunNewModulePassManager._cfn(passes, module, builder)


def emit_object_unlocked(machine: Any, module: Any) -> bytes:
    with ffi.OutputString() as error:
        buffer = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, 1, error)
        if not buffer:
            raise RuntimeError(str(error))
    try:
        start, size = ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer)
        return ctypes.string_at(start, size)
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
