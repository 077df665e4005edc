"""The optional instructions that only the system can tell a program of, or allow it."""

import ctypes
import sys

_AT_HWCAP, _AT_HWCAP2 = 16, 26
_LINUX_BITS = {
    "lse": (_AT_HWCAP, 8),
    "dotprod": (_AT_HWCAP, 20),
    "i8mm": (_AT_HWCAP2, 13),
    "bf16": (_AT_HWCAP2, 14),
}
_APPLE_NAMES = {"lse": b"FEAT_LSE", "dotprod": b"FEAT_DotProd", "i8mm": b"FEAT_I8MM"}
_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA = 158, 0x1023, 18


def request_amx() -> bool:
    """On an x86-64 CPU with AMX, ask that this process and its forks may use it.

    Linux refuses before 5.16, and if a thread's signal stack is too small for the tile registers.
    """
    if sys.platform == "linux":
        request = map(ctypes.c_long, (_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA))
        return bool(ctypes.CDLL(None).syscall(*request) == 0)
    return False


def arm_features() -> dict[str, bool]:
    """Whether this CPU has each feature that kernels gain from, by LLVM's name for it.

    LLVM infers them from the CPU's name, and so finds none in a CPU that is newer than itself.
    """
    if sys.platform == "linux":
        return {name: bool(_auxiliary(key) >> bit & 1) for name, (key, bit) in _LINUX_BITS.items()}
    if sys.platform == "darwin":
        found = {name: _is_set(b"hw.optional.arm." + key) for name, key in _APPLE_NAMES.items()}
        return found | {"bf16": False}  # Apple's is slower than its float32.
    return {}


def _auxiliary(key: int) -> int:
    read = ctypes.CDLL(None).getauxval
    read.restype = ctypes.c_ulong
    return int(read(ctypes.c_ulong(key)))


def _is_set(name: bytes) -> bool:
    """A name that this version of macOS does not know leaves the value at 0."""
    value, size = ctypes.c_int(), ctypes.c_size_t(ctypes.sizeof(ctypes.c_int))
    read = ctypes.CDLL(None).sysctlbyname
    read(name, ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return bool(value)
