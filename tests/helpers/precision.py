"""What each level of precision promises."""

import numpy as np

from timelane.kernels.codegen import levels
from timelane.kernels.cpu.gemm.microkernels import faster_than_fma

BOUNDS = {"highest": 1e-5, "high": 2e-3, "medium": 2e-2, "low": (2 * (1 - 0.999)) ** 0.5}
"""Of the relative error. The last is that of two vectors at a cosine of 0.999."""


def error_of(result, exact, axis=None):
    exact = np.asarray(exact, np.float64)
    with np.errstate(invalid="ignore"):
        return np.linalg.norm(result - exact, axis=axis) / np.linalg.norm(exact, axis=axis)


def is_quantized(name):
    return faster_than_fma(name, levels.host()) is not None
