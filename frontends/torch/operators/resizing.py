"""`interpolate`. ONNX keeps a scale in float32, and applies one that leaves the size as it is."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ...capture.tracer import lift
from ...onnx_import.node import Node, count_up
from ...onnx_import.operators.resize import Axis, resized, scaled_size, sources_of
from .table import aten, size_of

SMALL_IMAGE = 128
"""Up to this height plus width, PyTorch ignores the scale of an axis that it keeps or doubles."""


def _plan(x: Any, sizes: Sequence[Any] | None, factors: Sequence[float] | None) -> list[Axis]:
    olds = x.shape[2:]
    if sizes is not None:
        news = list(map(size_of, sizes))
        return [Axis(old, new, (new, old), (0, 1)) for old, new in zip(olds, news, strict=True)]
    assert factors is not None
    return [
        Axis(old, scaled_size(old, factor := lift(each).astype(np.float64)), (factor, 1), (0, 1))
        for old, each in zip(olds, factors, strict=True)
    ]


def _nearest_sources(offset: float, plan: Sequence[Axis], axis: Axis) -> Any:
    above, below = (lift(each).astype(np.float64) for each in axis.scale)
    places = count_up(axis.new).astype(np.float32)
    sources = (places + offset) * (below / above).astype(np.float32)
    if offset or len(plan) != 2:
        return sources
    old, new = lift(axis.old), lift(axis.new)
    by_sizes = np.where(new == old, places, np.where(new == 2 * old, places / 2, sources))
    return np.where(np.less_equal(lift(plan[0].new + plan[1].new), SMALL_IMAGE), by_sizes, sources)


def _nearest(offset: float, node: Node, x: Any, output_size: Any, scale_factors: Any) -> Any:
    node = node.with_attributes(mode="nearest", nearest_mode="floor")
    plan = _plan(x, output_size, scale_factors)
    return resized(node, x, range(2, x.ndim), plan, partial(_nearest_sources, offset, plan))


def _blend(
    mode: str,
    antialias: bool,
    node: Node,
    x: Any,
    output_size: Any,
    align_corners: bool,
    scale_factors: Any,
) -> Any:
    node = node.with_attributes(
        mode=mode,
        antialias=antialias,
        exclude_outside=antialias,
        cubic_coeff_a=-0.5 if antialias else -0.75,
    )

    def sources(axis: Axis) -> Any:
        found = sources_of(axis, "align_corners" if align_corners else "half_pixel", False)
        if mode == "cubic" and not antialias:
            return found
        return np.where(lift(axis.new) == axis.old, count_up(axis.new), found)

    return resized(node, x, range(2, x.ndim), _plan(x, output_size, scale_factors), sources)


_LOWERINGS = {
    **{f"upsample_nearest{rank}d": partial(_nearest, 0) for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": partial(_nearest, 0.5) for rank in (1, 2, 3)},
    "upsample_linear1d": partial(_blend, "linear", False),
    "upsample_bilinear2d": partial(_blend, "linear", False),
    "upsample_trilinear3d": partial(_blend, "linear", False),
    "upsample_bicubic2d": partial(_blend, "cubic", False),
    "_upsample_bilinear2d_aa": partial(_blend, "linear", True),
    "_upsample_bicubic2d_aa": partial(_blend, "cubic", True),
}
for _name, _lowering in _LOWERINGS.items():
    aten(f"{_name}.vec", takes_node=True)(_lowering)
