"""Has kernels written as for other CPUs, in forms that this one can run."""

import numpy as np

from timelane.kernels.codegen import libraries
from timelane.kernels.codegen.assembly import Code
from timelane.kernels.codegen.target import Target

HIDDEN = {
    "no VNNI": ("avx512vnni", "avxvnni"),
    "AVX2": ("avx512", "avxvnni"),
    "no dot products": ("avx", "sse2", "ssse3"),
    "emulated VNNI": ("avx512vnni", "avxvnni"),
}
"""For each kind of CPU, how the names of the features that it lacks begin."""


def imitate(cpu, monkeypatch, cache):
    has, call = Target._has, Code.call

    def emulating(code, callee, kind, *operands, **options):
        if callee != "vnni":
            return call(code, callee, kind, *operands, **options)
        total, unsigned, signed = operands
        for shift in range(0, 32, 8):
            total += ((unsigned >> shift) & 255) * ((signed << (24 - shift)) >> 24)
        return total

    monkeypatch.setattr(
        Target, "_has", lambda own, f: has(own, f) and not f.startswith(HIDDEN[cpu])
    )
    if cpu == "emulated VNNI":
        monkeypatch.setattr(Target, "quad_product", "vnni")
        monkeypatch.setattr(Code, "call", emulating)
    monkeypatch.setattr(libraries, "_loaded", type(libraries._loaded)())
    monkeypatch.setenv("TIMELANE_CACHE", str(cache))


def near(zero, *shape):
    """Bytes as activations are: about their zero point, with a few anywhere."""
    random = np.random.default_rng(zero)
    usual = np.clip(random.normal(zero, 20, shape), 0, 255)
    return np.where(random.random(shape) < 0.02, random.integers(0, 256, shape), usual).astype("u1")
