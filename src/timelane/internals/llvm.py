"""What leans on llvmlite's internals."""

import ctypes
from typing import Any

from llvmlite.binding import ffi


def emit_object_unlocked(machine: Any, module: Any) -> bytes:
    """`machine.emit_object(module)`, without the one lock that llvmlite holds around every call.

    LLVM itself needs none, if no other thread uses `machine` or the context of `module`.
    """
    with ffi.OutputString() as error:
        buffer = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, 1, error)
        if not buffer:
            raise RuntimeError(str(error))
    try:
        start, size = ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer)
        return ctypes.string_at(start, size)
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
