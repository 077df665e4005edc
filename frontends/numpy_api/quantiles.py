"""Medians, quantiles and percentiles, by sorting."""

from functools import partial
from typing import Any

import numpy as np

from ...scheduler.ir import dims
from ..capture.builder import refuse, require
from ..capture.tracer import as_size, is_traced, lift
from .arranging import full
from .checks import checked
from .registry import axes_of, implements

_ROUNDINGS: dict[str, Any] = {"lower": np.floor, "higher": np.ceil, "nearest": np.rint}


class _Ranked:
    """An array with `axis`, which may be several or all, made one sorted last axis."""

    def __init__(self, x: Any, axis: Any, skips_nan: bool) -> None:
        axes = axes_of(axis, x.ndim)
        length = dims.product(x.value.shape[at] for at in axes)
        require(length - 1, ">=", "cannot take a quantile of an empty axis")
        moved = np.moveaxis(x, axes, range(-len(axes), 0))
        lines = np.sort(moved.reshape([*moved.shape[: x.ndim - len(axes)], as_size(length)]))
        self.lines, self._skips_nan = lines, skips_nan and x.dtype.kind == "f"
        self._axes = [at - x.ndim for at in axes]
        """From the end, so that they come after any axes of `q`."""
        self.last: Any = lines.shape[-1] - 1
        """The highest place that counts: one for all lines, or one for each. NaN sorts last."""
        if self._skips_nan:
            self.last = np.maximum(np.sum(lines == lines, -1) - 1, 0)

    def at(self, place: Any) -> Any:
        """`place` has any axes of `q`, and then those of `last`."""
        if self._skips_nan:
            lines = np.expand_dims(self.lines, range(place.ndim - self.last.ndim))
            return np.take_along_axis(lines, place[..., None], -1)[..., 0]
        if not np.ndim(place):
            return self.lines[..., place]
        return np.moveaxis(self.lines[..., place], range(-place.ndim, 0), range(place.ndim))

    def finish(self, result: Any, keepdims: bool) -> Any:
        if self.lines.dtype.kind == "f" and not self._skips_nan:
            result = np.where(self.lines[..., -1] != self.lines[..., -1], np.nan, result)
        return np.expand_dims(result, self._axes) if keepdims else result


def _median(skips_nan: bool, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    ranked = _Ranked(lift(a), axis, skips_nan)
    middle = np.stack([ranked.at(ranked.last // 2), ranked.at((ranked.last + 1) // 2)])
    return ranked.finish(np.mean(middle, 0), keepdims)


def _quantile(
    skips_nan: bool,
    a: Any,
    q: Any,
    axis: Any = None,
    *,
    method: str = "linear",
    keepdims: bool = False,
) -> Any:
    if method not in ("linear", "midpoint", *_ROUNDINGS):
        raise refuse(f"a traced quantile has no method {method!r}")
    x, levels = lift(a), lift(q)
    example = q if type(q) in (int, float) else np.zeros(1, levels.dtype)
    levels = checked(levels, _is_outside(q), "a quantile is out of its range")
    dtype = np.quantile(np.zeros(1, x.dtype), example, method=method).dtype  # type: ignore[call-overload]
    ranked = _Ranked(x, axis, skips_nan)
    position = np.multiply.outer(levels, full(np.shape(ranked.last), ranked.last, np.float64))

    def element(place: Any) -> Any:
        return ranked.at(np.minimum(place.astype(np.int64), ranked.last))

    if method in _ROUNDINGS or (method == "linear" and levels.dtype.kind != "f"):
        result = element(_ROUNDINGS.get(method, np.floor)(position))
    else:
        place = np.floor(position)
        below, above = element(place), element(place + 1)
        share = position - place if method == "linear" else np.sign(position - place) / 2
        share = share.reshape((*share.shape, *[1] * (below.ndim - share.ndim))).astype(dtype)
        # From the nearer end, as NumPy does it, so that the result never passes either.
        gap = above - below
        result = np.where(share < 0.5, below + gap * share, above - gap * (1 - share))
    return ranked.finish(result.astype(dtype), keepdims)


def _is_outside(q: Any) -> Any:
    levels: Any = lift(q) if is_traced(q) else np.asarray(q)
    return ~((levels >= 0) & (levels <= 1))


def _percentile(
    skips_nan: bool,
    a: Any,
    q: Any,
    axis: Any = None,
    *,
    method: str = "linear",
    keepdims: bool = False,
) -> Any:
    levels = q / 100 if type(q) in (int, float) else np.divide(lift(q) if is_traced(q) else q, 100)
    return _quantile(skips_nan, a, levels, axis, method=method, keepdims=keepdims)


implements(np.median)(partial(_median, False))
implements(np.quantile)(partial(_quantile, False))
implements(np.percentile)(partial(_percentile, False))
implements(np.nanmedian)(partial(_median, True))
implements(np.nanquantile)(partial(_quantile, True))
implements(np.nanpercentile)(partial(_percentile, True))
