"""The sliding windows that convolutions and pools share. Channels come last here."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...scheduler.ir import dims
from ...scheduler.ir.dims import Dim
from ...scheduler.ir.program import Value
from ..capture.builder import emit, require
from ..capture.tracer import Tracer, as_size
from .node import Node

FEW_CHANNELS = 4


@dataclass(frozen=True)
class Sliding:
    """How a window moves along one axis, of `size` elements before padding."""

    size: Dim
    length: int
    step: int = 1
    dilation: int = 1
    before: Dim = 0
    after: Dim = 0
    rounds_up: bool = False
    """Whether a last window may hang over the end of the padding."""

    @property
    def reach(self) -> int:
        return (self.length - 1) * self.dilation + 1

    @property
    def count(self) -> Dim:
        room = self.before + self.size + self.after - self.reach
        if not self.rounds_up:
            return dims.floordiv(room, self.step) + 1
        # No window starts in the padding at the end.
        return dims.minimum(
            dims.ceildiv(room, self.step) + 1, dims.ceildiv(self.before + self.size, self.step)
        )


def per_axis(node: Node, name: str, rank: int, default: int, least: int) -> list[int]:
    values: list[int] = node.get(name) or [default] * rank
    if len(values) != rank or not all(least <= value < 2**31 for value in values):
        raise ValueError(f"`{name}` must be {rank} numbers from {least} up, but is {values}")
    return values


def slidings(node: Node, sizes: Sequence[Dim], lengths: Sequence[Dim]) -> list[Sliding]:
    """What the attributes of a convolution or a pool say of each axis."""
    rank, mode = len(sizes), node["auto_pad"]
    steps, dilations = (per_axis(node, name, rank, 1, 1) for name in ("strides", "dilations"))
    pads = per_axis(node, "pads", 2 * rank, 0, 0)
    if mode not in ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER") or not rank:
        raise ValueError(f"it cannot slide over {rank} axes with auto_pad={mode!r}")
    found = []
    for axis, (size, length) in enumerate(zip(sizes, lengths, strict=True)):
        if not isinstance(length, int) or length < 1:
            raise ValueError(f"its window must have a fixed, positive size, but has {length}")
        step, dilation = steps[axis], dilations[axis]
        ends: Sequence[Dim] = (0, 0) if mode == "VALID" else pads[axis::rank]
        if mode.startswith("SAME"):
            covered = (dims.ceildiv(size, step) - 1) * step + (length - 1) * dilation + 1
            ends = halves(dims.maximum(covered - size, 0), mode == "SAME_UPPER")
        rounds_up = bool(node.get("ceil_mode")) and not mode.startswith("SAME")
        found.append(Sliding(size, length, step, dilation, ends[0], ends[1], rounds_up))
    return found


def halves(total: Dim, larger_last: bool) -> tuple[Dim, Dim]:
    half = dims.floordiv(total, 2)
    return (half, total - half) if larger_last else (total - half, half)


def channels_last(x: Any) -> Any:
    return np.moveaxis(x, 1, -1)


def channels_first(x: Any) -> Any:
    return np.moveaxis(x, -1, 1)


def has_few_channels(x: Any) -> bool:
    """Whether `x` has too few channels to fill a vector, so that vectors should lie along rows."""
    channels = x.value.shape[1]
    return isinstance(channels, int) and channels <= FEW_CHANNELS


def _require_room(each: Sliding) -> None:
    require(each.count - 1, ">=", f"a window of {each.reach} does not fit in ", each.size)


def slide(
    name: str, operands: Sequence[Value], axes: Sequence[Sliding], channels: Dim, **attrs: Any
) -> Any:
    """A convolution or a pool over (batch, *sizes, channels)."""
    for each in axes:
        _require_room(each)
    result = emit(
        name,
        operands,
        (operands[0].shape[0], *(each.count for each in axes), channels),
        steps=tuple(each.step for each in axes),
        dilations=tuple(each.dilation for each in axes),
        before=tuple(each.before for each in axes),
        **attrs,
    )
    return Tracer(result)


def windows(x: Any, axes: Sequence[Sliding], filling: Any = 0) -> Any:
    """A view of (batch, *sizes, channels) as (batch, *counts, *lengths, channels)."""
    widths = []
    for each in axes:
        _require_room(each)
        needed = (each.count - 1) * each.step + each.reach - each.before - each.size
        after = dims.maximum(needed, 0) if each.rounds_up else each.after
        widths.append((as_size(each.before), as_size(after)))
    value = np.pad(x, [(0, 0), *widths, (0, 0)], constant_values=filling).value  # type: ignore[attr-defined]
    for axis, each in reversed(list(enumerate(axes, 1))):
        shape = (*value.shape[:axis], each.count, each.length, *value.shape[axis + 1 :])
        value = emit("unfold", [value], shape, axis=axis, step=each.step, dilation=each.dilation)
    last = 2 * len(axes) + 1
    return Tracer(value).transpose(0, *range(1, last, 2), *range(2, last, 2), last)
