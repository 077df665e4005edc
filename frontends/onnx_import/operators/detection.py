"""What object detectors do with boxes."""

import functools
from typing import Any

import numpy as np

from ...capture.builder import require
from ...capture.shaping import conform
from ...capture.tracer import Tracer, as_dim
from ...numpy_api.arranging import full
from ...numpy_api.control import while_loop
from ..node import Node, count_up, operator
from ..sizes import checked_sizes
from ..windows import channels_first, channels_last
from .reductions import highest

MAX_SAMPLES = 4096
"""The most samples along one side of a bin of RoiAlign."""
FIRST_BOXES, GROWTH = 256, 8
"""NonMaxSuppression tries so many more than twice its limit, and then so many times as many."""


@operator("NonMaxSuppression")
def non_max_suppression(
    node: Node, boxes: Any, scores: Any, limit: Any = None, overlap: Any = None, least: Any = None
) -> Any:
    """Only boxes with a score that counts are sorted. Of those, the best few are tried first."""
    batch, _, count = scores.value.shape
    boxes = Tracer(conform(boxes.value, (batch, count, 4), "the boxes"))
    limit, overlap = (0 if each is None else each.reshape(()) for each in (limit, overlap))
    is_out = scores != scores if least is None else ~(scores > least.reshape(()))
    counts = np.sum(~is_out, 2)
    (length,) = checked_sizes(np.max(counts, initial=0))
    candidates = np.argsort(is_out, 2)[..., :length]
    is_candidate = count_up(candidates.shape[2]) < counts[..., None]
    keys = np.where(is_candidate, -np.take_along_axis(scores, candidates, 2), np.nan)
    order = np.take_along_axis(candidates, np.argsort(keys, 2), 2)

    def try_more(state: Any) -> Any:
        kept, tried, _ = state
        (some,) = checked_sizes(tried)
        sides = [np.take_along_axis(boxes[:, None, :, at], order[..., :some], 2) for at in range(4)]
        kept[..., :some] = _survivors(node, sides, is_candidate[..., :some], limit, overlap)
        is_short = np.any((np.sum(kept, 2) < limit) & (counts > tried))
        return kept, np.minimum(tried * GROWTH, length), is_short

    first = np.minimum(np.clip(limit, 0, length) * 2 + FIRST_BOXES, length).astype(np.int64)
    start = np.zeros_like(is_candidate), first, full((), True, bool)
    image, kind, rank = np.nonzero(while_loop(lambda state: state[2], try_more, start)[0])
    return np.stack([image, kind, order[image, kind, rank]], 1)


def _survivors(node: Node, sides: list[Any], alive: Any, limit: Any, overlap: Any) -> Any:
    """Of boxes in order. Each step keeps the best that is left of every image and class."""
    if node["center_point_box"]:
        spans = [(sides[at] - sides[at + 2] / 2, sides[at] + sides[at + 2] / 2) for at in (0, 1)]
    else:
        spans = [(np.minimum(*sides[at::2]), np.maximum(*sides[at::2])) for at in (0, 1)]
    areas, length = (spans[0][1] - spans[0][0]) * (spans[1][1] - spans[1][0]), alive.shape[2]
    places = count_up(length)

    def keep_best(state: Any) -> Any:
        alive, kept, step = state
        best = np.min(np.where(alive, places, length - 1), 2, keepdims=True, initial=2**62)

        def own(x: Any) -> Any:
            return np.take_along_axis(x, best, 2)

        height, width = (
            np.maximum(np.minimum(high, own(high)) - np.maximum(low, own(low)), 0)
            for low, high in spans
        )
        shared = height * width
        covered = (shared > 0) & (shared / (areas + own(areas) - shared) > overlap)
        return alive & ~covered & (places != best), kept | (alive & (places == best)), step + 1

    return while_loop(
        lambda state: np.any(state[0]) & (state[2] < limit),
        keep_best,
        (alive, np.zeros_like(alive), full((), 0, np.int64)),
    )[1]


def _bins(node: Node, ends: Any, bins: int) -> tuple[Any, Any]:
    """Along one axis: where each region starts, and the length of one of its bins."""
    centred = node.get("coordinate_transformation_mode") == "half_pixel"
    start, end = (ends * node["spatial_scale"] - (0.5 if centred else 0)).T
    return start, (end - start if centred else np.maximum(end - start, 1)) / bins


def _samples(node: Node, ends: Any, bins: int, size: Any) -> tuple[list[tuple[Any, Any]], Any]:
    """Along one axis: the two positions that each sample reads, with their weights.

    Each is (regions, bins, samples). Also gives which samples count, as a region may take fewer.
    """
    start, step = (each[:, None, None] for each in _bins(node, ends, bins))
    if node["sampling_ratio"] > 0:
        most = node["sampling_ratio"]
        each: Any = full(step.shape, most, ends.dtype)
    else:
        each = np.ceil(step)
        (most,) = checked_sizes(np.max(each, initial=1).astype(np.int64))
        require(MAX_SAMPLES - as_dim(most), ">=", "a region is far larger than the image")
    numbers = count_up(most).astype(ends.dtype)
    at = start + count_up(bins).astype(ends.dtype)[:, None] * step + (numbers + 0.5) * step / each
    counted = np.broadcast_to(numbers < each, at.shape)
    inside = counted & (at >= -1) & (at <= size)
    at = np.where(inside, np.clip(at, 0, size - 1), 0)
    low, fraction = at.astype(np.int64), at - np.floor(at)
    taps = [(low, 1 - fraction), (np.minimum(low + 1, size - 1), fraction)]
    return [(place, np.where(inside, weight, 0)) for place, weight in taps], counted


@operator("RoiAlign")
def roi_align(node: Node, x: Any, regions: Any, images: Any) -> Any:
    regions = Tracer(conform(regions.value, (images.value.shape[0], 4), "the regions"))
    pixels, height, width = channels_last(x), node["output_height"], node["output_width"]
    if node["sampling_ratio"] > 0:
        return channels_first(_aligned(node, pixels, regions, images))

    def size_class(ends: Any, bins: int) -> Any:
        """In half octaves of the samples that a bin takes. It is below 32."""
        samples = np.ceil(_bins(node, ends, bins)[1])
        return np.ceil(2 * np.log2(np.fmin(np.fmax(samples, 1), MAX_SAMPLES))).astype(np.int64)

    # Each region costs as much as the largest beside it, so those of like size go together.
    classes = size_class(regions[:, 1::2], height) * 32 + size_class(regions[:, 0::2], width)

    def next_class(below: Any) -> Any:
        return np.max(classes, initial=-1, where=classes < below)

    def align_class(state: Any) -> Any:
        result, current = state
        chosen = np.flatnonzero(classes == current)
        result[chosen] = _aligned(node, pixels, regions[chosen], images[chosen])
        return result, next_class(current)

    first = full((regions.shape[0], height, width, x.shape[1]), 0, x.dtype), next_class(32 * 32)
    return channels_first(while_loop(lambda state: state[1] >= 0, align_class, first)[0])


def _aligned(node: Node, pixels: Any, regions: Any, images: Any) -> Any:
    """RoiAlign, with channels last."""
    rows, in_rows = _samples(node, regions[:, 1::2], node["output_height"], pixels.shape[1])
    columns, in_columns = _samples(node, regions[:, 0::2], node["output_width"], pixels.shape[2])
    # To (regions, height, width, samples down, samples across).
    down, across = np.s_[:, :, None, :, None], np.s_[:, None, :, None, :]
    image = images[:, None, None, None, None]
    terms = [
        pixels[image, row[down], column[across]] * (above[down] * beside[across])[..., None]
        for row, above in rows
        for column, beside in columns
    ]
    counted = (in_rows[down] & in_columns[across])[..., None]
    count = np.sum(counted, (3, 4), pixels.dtype)
    if node["mode"] == "avg":
        return np.sum(sum(terms[1:], terms[0]), (3, 4)) / np.maximum(count, 1)
    best = highest(np.where(counted, functools.reduce(np.maximum, terms), -np.inf), (3, 4))
    return np.where(count > 0, best, 0)


@operator("MaxRoiPool")
def max_roi_pool(node: Node, x: Any, regions: Any) -> Any:
    scaled = regions[:, 1:] * node["spatial_scale"]
    corners = np.trunc(scaled + np.copysign(0.5, scaled))

    def within(ends: Any, bins: int, size: Any) -> Any:
        """For each region, bin and place along one axis."""
        start, end = ends.T[:, :, None, None]
        step = np.maximum(end - start + 1, 1) / bins
        numbers, places = count_up(bins).astype(step.dtype)[:, None], count_up(size) - start
        return (places >= np.floor(numbers * step)) & (places < np.ceil((numbers + 1) * step))

    height, width = node["pooled_shape"]
    rows = within(corners[:, 1::2], height, x.shape[2])[:, None, :, None]
    columns = within(corners[:, 0::2], width, x.shape[3])[:, None, None]
    images = x[regions[:, 0].astype(np.int64)]
    across = highest(np.where(columns, images[:, :, :, None], -np.inf), 4)
    best = highest(np.where(rows, across.mT[:, :, None], -np.inf), 4)
    return np.where(best == -np.inf, 0, best)
