"""Which CPU a process makes code for: its own, or the best level that its cache was filled for."""

import contextlib
import functools

import llvmlite
import llvmlite.binding as llvm
import numpy as np

from ...errors import InputError
from ...support.disk_cache import DiskCache, digest, root, source_digest, warn_once
from ...support.internals import ARRAY_DATA_OFFSET
from ...support.platform.features import arm_features, request_amx
from .target import Target

NATIVE = "native"
_V2 = "sse2 sse3 ssse3 sse4.1 sse4.2 popcnt cx16"
_V3 = f"{_V2} avx avx2 bmi bmi2 f16c fma lzcnt movbe"
_V4 = f"{_V3} avx512f avx512bw avx512cd avx512dq avx512vl"
X86_LEVELS = {
    "x86-64-v4-amx": ("x86-64-v4", f"{_V4} avx512vnni amx-tile amx-int8 amx-bf16"),
    "x86-64-v4-vnni": ("x86-64-v4", f"{_V4} avx512vnni"),
    "x86-64-v4": ("x86-64-v4", _V4),
    "x86-64-v3": ("x86-64-v3", _V3),
    "x86-64-v2": ("x86-64-v2", _V2),
}
"""From the best down, each with LLVM's name for it and its features."""
ARM_LEVELS = {
    "armv8-bf16": ("generic", "neon lse dotprod i8mm bf16"),
    "armv8-i8mm": ("generic", "neon lse dotprod i8mm"),
    "armv8-dotprod": ("generic", "neon lse dotprod"),
    "armv8": ("generic", "neon"),
}


@functools.cache
def native() -> Target:
    own = Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), "")
    features = llvm.get_host_cpu_features()
    if own.is_arm:
        features.update(arm_features(), neon=True)
    target = Target(own.triple, own.cpu, features.flatten())
    if target.has("amx-int8") and not request_amx():
        features["amx-int8"] = False
        return Target(own.triple, own.cpu, features.flatten())
    return target


def listed(triple: str) -> dict[str, Target]:
    """The levels of a kind of machine, by name, the best first."""
    plain = Target(triple, "generic", "")
    table = X86_LEVELS if plain.is_x86 else ARM_LEVELS if plain.is_arm else {}
    return {
        name: Target(triple, cpu, ",".join(f"+{each}" for each in features.split()))
        for name, (cpu, features) in table.items()
    }


def levels() -> dict[str, Target]:
    """What code can be made for here, by name, the best first."""
    return {NATIVE: native()} | listed(native().triple)


def level(name: str) -> Target:
    if name not in levels():
        raise InputError(f"a CPU level here is one of {', '.join(levels())}, but got {name!r}")
    return levels()[name]


def runs_here(target: Target) -> bool:
    return set(target.features.split(",")) <= set(native().features.split(","))


def generator() -> str | None:
    """Names all but the target that decides a kernel's machine code, if that is known."""
    source = source_digest("kernels", "scheduler", "queues")
    versions = llvmlite.__version__, llvm.llvm_version_info, np.__version__
    # The dispatcher reads arrays, whose layout differs on free-threaded Python.
    return source and digest(source, *versions, ARRAY_DATA_OFFSET)


def _marks() -> DiskCache:
    return DiskCache("levels", 1 << 20)


def mark(target: Target) -> None:
    """Note in the cache that it has been filled for `target`."""
    cache, name = _marks(), digest(target)
    with cache.staging() as folder:
        (folder / name).write_text(str(generator()))
        cache.keep(folder / name, name)


@functools.cache
def host() -> Target:
    """All modules of a process have one target, because they share kernels and packed weights."""
    if not (cache := _marks()).keys():
        return native()
    problem = "it was filled for CPU levels that this CPU lacks"
    for target in filter(runs_here, levels().values()):
        with contextlib.suppress(OSError), cache.open(digest(target)) as file:
            if file.read().decode(errors="replace") == generator():
                return target
            problem = "it was filled by another version of Timelane, Python, llvmlite or NumPy"
    warn_once(root(), problem)
    return native()
