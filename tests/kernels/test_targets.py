"""One generator writes vector code for every CPU, of which only one can be run here."""

import re

import numpy as np
import pytest

import timelane as tl
from support.oracle import floats
from timelane.frontends.capture.functions import capture
from timelane.kernels.codegen.target import Target, listing
from timelane.kernels.cpu.emit.generate import write_kernel
from timelane.kernels.cpu.emit.tiles import strip_for, tile_height
from timelane.kernels.cpu.executor.dispatcher import write_dispatcher
from timelane.kernels.cpu.passes import CPU_LOWERING
from timelane.scheduler.compile import Options, schedule

X86 = "x86_64-unknown-linux-gnu"
AVX2 = Target(X86, "haswell", "+avx,+avx2,+fma,+sse2")
AVX512 = Target(X86, "icelake-server", "+avx,+avx2,+fma,+avx512f,+avx512bw,+avx512vnni")
NEON = Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon")
MULTIPLY_ADD = {
    AVX2: r"vfmadd\w+ps\s.*%ymm",
    AVX512: r"vfmadd\w+ps\s.*%zmm",
    NEON: r"fmla\s+v.*\.4s",
}
each_target = pytest.mark.parametrize("target", MULTIPLY_ADD, ids=lambda target: target.cpu)


def full_tile(dtype, target):
    """The assembly of the largest tile."""
    strip = strip_for(48, np.dtype(dtype), target)
    text = listing(strip.write(target), target)
    name = f"tile{tile_height(strip, target)}x{target.tile[1]}x1"
    return re.search(rf"^{name}:.*?\.size\s+{name}", text, re.DOTALL | re.MULTILINE).group()


@each_target
def test_a_tile_multiplies_whole_registers(target):
    rows, vectors = target.tile
    assert len(re.findall(MULTIPLY_ADD[target], full_tile("float32", target))) >= rows * vectors


@pytest.mark.parametrize(("target", "instruction"), [(AVX2, "vpmaddubsw"), (AVX512, "vpdpbusd")])
def test_bytes_use_dot_products(target, instruction):
    assert instruction in full_tile("int8", target)


@each_target
def test_fused_kernels_are_vector_code(target):
    weight = floats(32, 64)

    def layer(x):
        raised = np.exp(np.tanh(x @ weight))
        return np.log(raised / raised.sum(axis=-1, keepdims=True))

    program = schedule(
        capture({"main": (layer, [tl.Spec(("n", 32), "float32")])}), Options(), CPU_LOWERING
    )
    executables = program.of_kind("executable")
    assert executables
    for executable in executables:
        text = listing(write_kernel(executable, program.functions, target), target)
        assert re.search(MULTIPLY_ADD[target], text)
        assert not re.search(r"\b(expf|tanhf|logf)\b", text)


def test_the_executor_compiles_for_arm():
    assert "pthread_cond_wait" in listing(write_dispatcher(NEON), NEON)
