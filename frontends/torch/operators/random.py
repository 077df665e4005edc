"""Operators that draw random numbers. The numbers are not those of PyTorch."""

from typing import Any

import numpy as np

from ...capture.builder import require
from ...capture.tracer import as_dim
from ...numpy_api.random import uniform
from ...onnx_import.node import count_up
from .table import aten, size_of


@aten("multinomial")
def multinomial(weights: Any, num_samples: Any, replacement: bool = False, **more: Any) -> Any:
    count = size_of(num_samples)
    if replacement:
        totals = np.cumsum(weights.astype(np.float64), -1)[..., None, :]
        draws = uniform((*weights.shape[:-1], count, 1), np.float64)
        return np.sum(totals[..., :-1] <= draws * totals[..., -1:], -1)
    require(as_dim(weights.shape[-1] - count), ">=", "cannot draw more than there are")
    # Each category arrives after a random time whose rate is its weight, and the first ones win.
    times = -np.log1p(-uniform(weights.shape, np.float64)) / weights
    return np.argsort(times, -1)[..., count_up(count)]
