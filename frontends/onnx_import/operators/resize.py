"""Resizing, one axis at a time: each new element is a weighted sum of its old neighbours."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ....scheduler.ir import dims
from ...capture.builder import emit
from ...capture.shaping import along as lay_along
from ...capture.tracer import Tracer, as_dim, as_size, lift
from ...numpy_api.registry import axes_of
from ..node import Node, along, count_up, known, operator, widened
from ..sizes import checked_sizes
from ..windows import channels_first, channels_last, has_few_channels

MAX_UNROLLED_RADIUS = 4
"""So few taps are added one by one, which leaves the vectors to the image."""


@dataclass(frozen=True)
class Axis:
    old: Any
    new: Any
    scale: tuple[Any, Any]
    """As a fraction, so that a position which is a whole number comes out as one."""
    region: tuple[Any, Any]

    @property
    def is_unchanged(self) -> bool:
        factors = [known(lift(each)) for each in self.scale]
        unscaled = self.scale[0] is self.new or (factors[0] is not None and factors[0] == 1)
        return as_dim(self.old) == as_dim(self.new) and bool(unscaled)


def _real(number: Any) -> Any:
    return lift(number).astype(np.float64)


def _whole(number: Any) -> Any:
    return checked_sizes(number.astype(np.int64))[0]


def scaled_size(size: Any, scale: Any) -> Any:
    if (factor := known(scale)) is not None:
        above, below = float(factor).as_integer_ratio()
        if below <= 1024 and above > 0:  # The call need not wait for a size that it can work out.
            return as_size(dims.floordiv(as_dim(size) * above, below))
    return _whole(np.floor(lift(size).astype(scale.dtype) * scale))


def _plan(node: Node, olds: list[Any], roi: Any, scales: Any, sizes: Any) -> list[Axis]:
    count, policy = len(olds), node.get("keep_aspect_ratio_policy", "stretch")
    if sizes is None:
        factors = [lift(scales).astype(np.float32).reshape(count)[at] for at in range(count)]
        news = list(map(scaled_size, olds, factors))
        fractions = [(factor, 1) for factor in factors]
    else:
        news = checked_sizes(sizes)
        fractions = list(zip(news, olds, strict=True))
        if policy != "stretch":
            choose = {"not_larger": np.minimum, "not_smaller": np.maximum}[policy]
            common = functools.reduce(choose, [_real(new) / old for new, old in fractions])
            news = [_whole(np.floor(common * old + 0.5)) for old in olds]
            fractions = [(common, 1)] * count
    regions = [(0, 1) if roi is None else (roi[at], roi[count + at]) for at in range(count)]
    return list(map(Axis, olds, news, fractions, regions))


def sources_of(axis: Axis, mode: str, nearest: bool) -> Any:
    """Where in the old axis each new element lies."""
    at = count_up(axis.new).astype(np.float64)
    old, new, above, below = map(_real, (axis.old, axis.new, *axis.scale))
    if nearest:  # In float32, as onnxruntime does: a scale of 0.33333334 is meant as a third.
        at, above, below = at.astype(np.float32), (above / below).astype(np.float32), 1
    if mode == "asymmetric":
        return at * below / above
    if mode in ("align_corners", "tf_crop_and_resize"):
        start, end = map(_real, axis.region)
        alone = 0 if mode == "align_corners" else (start + end) * (old - 1) / 2
        return np.where(
            new > 1, start * (old - 1) + at * (end - start) * (old - 1) / (new - 1), alone
        )
    if mode == "half_pixel_symmetric":
        # Counted from the middle, so that the middle element lands exactly on the old middle.
        return (at - ((new - 1) / 2).astype(at.dtype)) * below / above + (old - 1) / 2
    centres = (at + 0.5) * below / above
    if mode == "pytorch_half_pixel":
        return np.where(new > 1, centres - 0.5, 0)
    if mode == "tf_half_pixel_for_nn":  # Shifting an unscaled axis would mix images or channels.
        return np.where(above == below, at, centres)
    if mode != "half_pixel":
        raise ValueError(f"{mode!r} is not a coordinate_transformation_mode")
    return centres - 0.5


_TIE = 1e-6
"""How near to halfway a position must be, to count as halfway."""
_ROUNDINGS: dict[str, Any] = {
    "round_prefer_floor": lambda x: np.ceil(_real(x) - (0.5 + _TIE)),
    "round_prefer_ceil": lambda x: np.floor(_real(x) + (0.5 + _TIE)),
    "floor": np.floor,
    "ceil": np.ceil,
}


def cubic_weight(distance: Any, a: float) -> Any:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def _interpolate(node: Node, x: Any, at: int, axis: Axis, sources: Any) -> Any:
    radius: Any = {"linear": 1, "bilinear": 1, "cubic": 2}[node["mode"]]
    squeeze: Any = 1.0
    if node.get("antialias"):  # Shrinking widens the filter.
        squeeze = np.minimum(_real(axis.scale[0]) / _real(axis.scale[1]), 1)
        radius = _whole(np.ceil(radius / squeeze))
    taps = np.floor(sources)[:, None] + (count_up(2 * radius) + 1 - radius)
    distance = abs(taps - sources[:, None]) * squeeze
    cubic = node["mode"] == "cubic"
    weights = (
        cubic_weight(distance, node["cubic_coeff_a"]) if cubic else np.maximum(1 - distance, 0)
    )
    if node.get("exclude_outside"):
        weights = np.where((taps >= 0) & (taps < axis.old), weights, 0)
    if node.get("exclude_outside") or node.get("antialias"):
        weights = weights / np.sum(weights, 1, keepdims=True)
    dtype = x.dtype if x.dtype.kind == "f" else np.result_type(x.dtype, np.float32)
    weights, taps = weights.astype(dtype), np.clip(taps.astype(np.int64), 0, axis.old - 1)

    def terms(places: Any, factors: Any) -> Any:
        factors = factors.reshape(*factors.shape, *[1] * (x.ndim - 1 - at))
        return np.where(factors == 0, 0, np.take(x, places, at).astype(dtype) * factors)

    if not isinstance(radius, int) or radius > MAX_UNROLLED_RADIUS:
        return np.sum(terms(taps, weights), at + 1)
    each = (terms(taps[:, n], weights[:, n]) for n in range(2 * radius))
    return functools.reduce(np.add, each)


def _pick(x: Any, picks: dict[int, Any]) -> Any:
    """The elements at the given positions along some axes, in one pass."""
    axes = range(x.ndim)
    shape = tuple((picks[at].value.shape[0] if at in picks else x.value.shape[at]) for at in axes)
    indices = [lay_along(picks[at].value, at, shape) for at in sorted(picks)]
    followed = tuple(-1 if at in picks else at for at in axes)
    return Tracer(emit("gather", [x.value, *indices], axes=followed))


@operator("Resize", "Upsample")
def resize(node: Node, x: Any, *inputs: Any) -> Any:
    given = [None if each is None or each.value.tensor.size == 0 else each for each in inputs]
    if node.opset >= 11:
        roi, scales, sizes = (*given, None, None, None)[:3]
    else:
        roi, scales, sizes = None, given[0] if given else node["scales"], None
    mode = node.get("coordinate_transformation_mode", "asymmetric")
    crops = mode == "tf_crop_and_resize"
    chosen = axes_of(node.get("axes"), x.ndim)
    plan = _plan(node, [x.shape[at] for at in chosen], roi if crops else None, scales, sizes)
    is_nearest = node["mode"] == "nearest"
    return resized(node, x, chosen, plan, lambda axis: sources_of(axis, mode, is_nearest))


def resized(
    node: Node, x: Any, chosen: Sequence[int], plan: Sequence[Axis], locate: Callable[[Axis], Any]
) -> Any:
    """`locate` says where in an old axis each new element lies."""
    crops = node.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    # Images come from convolutions, and go to them, with their channels last. One that is leaving
    # the network, and may grow much, is turned back first.
    grows_little = all(dims.nonnegative(2 * as_dim(axis.old) - as_dim(axis.new)) for axis in plan)
    turned = x.ndim > 2 and not has_few_channels(x) and (node.precedes_convolution or grows_little)
    order = [0, x.ndim - 1, *range(1, x.ndim - 1)] if turned else range(x.ndim)
    result = channels_last(widened(x)) if turned else widened(x)
    inside: Any = True
    picks: dict[int, Any] = {}
    steps = list(zip((order[at] for at in chosen), plan, strict=True))
    # Picking along an inner axis costs most, so it is done while the image is smallest.
    shrinks = all(dims.nonnegative(as_dim(axis.old) - as_dim(axis.new)) for axis in plan)
    for at, axis in steps if shrinks else reversed(steps):
        if axis.is_unchanged and not crops:
            continue
        sources = locate(axis)
        if node["mode"] != "nearest":
            result = _interpolate(node, result, at, axis, sources)
        else:
            if node.opset >= 11:
                nearest = _ROUNDINGS[node["nearest_mode"]](sources)
            else:
                nearest = np.where(lift(axis.new) < axis.old, np.ceil(sources), np.floor(sources))
            picks[at] = np.clip(nearest.astype(np.int64), 0, axis.old - 1)
        inside = inside & along((sources >= 0) & (sources <= axis.old - 1), at, x.ndim)
    if picks:
        result = _pick(result, picks)
    if crops:
        outside = node["extrapolation_value"]
        result = np.where(inside, result, np.trunc(outside) if x.dtype.kind in "iu" else outside)
    if x.dtype.kind in "iu" and result.dtype.kind == "f":
        result = np.clip(np.rint(result), np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return (channels_first(result) if turned else result).astype(x.dtype)
