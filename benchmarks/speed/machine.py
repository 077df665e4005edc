"""What this machine can do at most: multiply-adds from registers, and reads from memory."""

import ctypes
import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import llvmlite.binding as llvm

from timelane.kernels.codegen.assembly import Code
from timelane.kernels.codegen.compiler import machine_code
from timelane.kernels.codegen.levels import host
from timelane.kernels.codegen.linking import Library
from timelane.queues.memory.blocks import Block

CORES = len(os.sched_getaffinity(0))
AVX2_FEATURES = ("sse2", "ssse3", "avx", "avx2", "fma", "f16c")
CHAINS = 12
"""Independent sums, enough to hide the latency of a multiply-add on two units."""
STREAMS = 4
BUFFER_BYTES = 1 << 30


@dataclass(frozen=True)
class Machine:
    cpu: str
    cores: int
    vector_bits: int
    operations: float
    """Floating-point operations a second, on all cores."""
    bandwidth: float
    """Bytes a second."""

    def best_of(self, other: "Machine") -> "Machine":
        """A shared host's other tenants only ever lower a limit."""
        operations = max(self.operations, other.operations)
        return replace(self, operations=operations, bandwidth=max(self.bandwidth, other.bandwidth))


def hold_to_avx2() -> None:
    """Keep Timelane and OpenVINO from AVX-512, if neither has compiled anything yet.

    onnxruntime has no such setting, so it does not take part.
    """
    os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"
    llvm.get_host_cpu_name = lambda: "haswell"
    llvm.get_host_cpu_features = lambda: llvm.FeatureMap(dict.fromkeys(AVX2_FEATURES, True))


def is_held_to_avx2() -> bool:
    return os.environ.get("ONEDNN_MAX_CPU_ISA") == "AVX2"


def measure() -> Machine:
    target = host()
    library = Library(machine_code(_probes(target.vector_width), target), ("multiply", "read"), ())
    multiply, read = (
        ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(library.addresses[name])
        for name in ("multiply", "read")
    )
    buffer = Block(BUFFER_BYTES)
    buffer.bytes.fill(0)
    share, steps = BUFFER_BYTES // CORES // 4096 * 4096, 20_000_000

    def fastest(probe, count):
        def once():
            started = time.perf_counter()
            list(pool.map(lambda core: probe(buffer.address + core * share, count), range(CORES)))
            return time.perf_counter() - started

        return min(once() for _ in range(15))

    with ThreadPoolExecutor(CORES) as pool:
        operations = CORES * steps * CHAINS * target.vector_width * 2 / fastest(multiply, steps)
        bandwidth = CORES * share / fastest(read, share)
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    name = next((line.split(": ")[1] for line in lines if line.startswith("model name")), "CPU")
    return Machine(f"{name} ({target.cpu})", CORES, 8 * target.vector_bytes, operations, bandwidth)


def _probes(vector_width: int) -> str:
    code, step = Code(), 4 * vector_width
    with code.function("multiply", 2) as (address, count):
        factor = address.load("float", vector_width)
        sums = [
            code.variable((address + n * step).load("float", vector_width)) for n in range(CHAINS)
        ]
        with code.loop(0, count):
            for each in sums:
                each.set(each.get().intrinsic("fmuladd", factor, factor))
        for n, each in enumerate(sums):
            (address + n * step).store(each.get())
    with code.function("read", 2) as (address, count):
        part = count // STREAMS
        sums = [code.variable(code.constant(0, "i32", vector_width)) for _ in range(STREAMS)]
        with code.loop(0, part, step) as offset:
            for n, each in enumerate(sums):
                each.set(each.get() | (address + part * n + offset).load("i32", vector_width))
        for each in sums:
            address.store(each.get() | address.load("i32", vector_width))
    return code.text()
