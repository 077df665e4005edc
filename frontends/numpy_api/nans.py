"""Reductions and running totals that skip NaN."""

from typing import Any

import numpy as np

from .checks import checked
from .registry import implements


def _skipping_nan(reduce: Any) -> Any:
    def skipping(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        return reduce(a, axis, keepdims=keepdims, where=a == a)

    return skipping


def _spread_skipping_nan(reduce: Any) -> Any:
    def skipping(a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Any:
        result = reduce(a, axis, ddof=ddof, keepdims=keepdims, where=a == a)
        return np.where(np.sum(a == a, axis, keepdims=keepdims) > ddof, result, np.nan)

    return skipping


def _extreme_skipping_nan(reduce: Any, neutral: float) -> Any:
    def skipping(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        if a.dtype.kind != "f":
            return reduce(a, axis, keepdims=keepdims)
        result = reduce(np.where(a == a, a, neutral), axis, keepdims=keepdims)
        return np.where(np.any(a == a, axis, keepdims=keepdims), result, np.nan)

    return skipping


def _position_skipping_nan(find: Any, neutral: float) -> Any:
    def skipping(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        if a.dtype.kind != "f":
            return find(a, axis, keepdims=keepdims)
        found = find(np.where(a == a, a, neutral), axis, keepdims=keepdims)
        return checked(found, np.all(a != a, axis, keepdims=keepdims), "all of a slice is NaN")

    return skipping


def _running_skipping_nan(running: Any, neutral: int) -> Any:
    def skipping(a: Any, axis: Any = None, dtype: Any = None) -> Any:
        return running(np.where(a == a, a, a.dtype.type(neutral)), axis, dtype)

    return skipping


implements(np.nansum)(_skipping_nan(np.sum))
implements(np.nanmean)(_skipping_nan(np.mean))
implements(np.nanprod)(_skipping_nan(np.prod))
implements(np.nanvar)(_spread_skipping_nan(np.var))
implements(np.nanstd)(_spread_skipping_nan(np.std))
implements(np.nanmax)(_extreme_skipping_nan(np.max, -np.inf))
implements(np.nanmin)(_extreme_skipping_nan(np.min, np.inf))
implements(np.nanargmax)(_position_skipping_nan(np.argmax, -np.inf))
implements(np.nanargmin)(_position_skipping_nan(np.argmin, np.inf))
implements(np.nancumsum)(_running_skipping_nan(np.cumsum, 0))
implements(np.nancumprod)(_running_skipping_nan(np.cumprod, 1))
