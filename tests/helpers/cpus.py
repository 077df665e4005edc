"""Has this process make code for another CPU, and inputs that tell CPUs apart."""

from contextlib import contextmanager
from unittest import mock

import numpy as np

from timelane.kernels.codegen import levels
from timelane.kernels.cpu.executor import recorder


@contextmanager
def as_host(target):
    """What is compiled in the block, on a new device, is code for `target`, with its dispatcher."""
    with (
        mock.patch.object(levels, "native", lambda: target),
        mock.patch.object(recorder, "_dispatchers", []),
    ):
        levels.host.cache_clear()
        try:
            yield
        finally:
            levels.host.cache_clear()


def near(zero, *shape):
    """Bytes as activations are: about their zero point, with a few anywhere."""
    random = np.random.default_rng(zero)
    usual = np.clip(random.normal(zero, 20, shape), 0, 255)
    return np.where(random.random(shape) < 0.02, random.integers(0, 256, shape), usual).astype("u1")
