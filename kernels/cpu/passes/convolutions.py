"""Leaves only the convolutions that have a kernel: depthwise or planar, or by a weight."""

import math

from ....scheduler.ir import dims
from ....scheduler.ir.program import Op, Program, Value
from ....scheduler.ir.rewriting import Rewriter, rewrite
from ....scheduler.ir.windows import Window, has_one_tap, windows_of
from ....support.parameter_files import is_parameter
from .int8 import as_int8_gemm
from .planes import mark_planar
from .unfolded import as_convolution

MIN_RUN = 16
"""With fewer channels than this, the taps along the last axis are read as one run."""
MAX_SEPARATE_GROUPS = 8
"""Up to this many groups of integers each get a matmul that can be narrowed."""


def lower_convolutions(program: Program) -> None:
    rewrite(program, as_convolution)
    mark_planar(program)
    rewrite(program, lambda new, op: _lower(new, op) if op.name == "conv" else None)


def is_depthwise(conv: Op) -> bool:
    return conv.operands[1].shape[-2:] == (1, conv.attrs["groups"])


def _lower(new: Rewriter, op: Op) -> Value | None:
    (x, weight), groups, windows = op.operands, op.attrs["groups"], windows_of(op)
    depth, features = (dims.evaluate(size, {}) for size in weight.shape[-2:])
    if op.attrs.get("planar"):
        # Its kernel reads the weight in order, and packs nothing.
        op.operands[1] = weight if weight.made_by("constant") else new.make("clone", [weight])
        return None
    if is_depthwise(op):
        return None
    if (int8 := as_int8_gemm(new, op)) is not None:
        return int8
    if depth == 1 and groups > 1 and features:
        # Several features for each channel: it is depthwise, once the channels are repeated.
        shape = (*x.shape, features // groups)
        repeated = new.make("broadcast", [new.reshape(x, (*x.shape, 1))], shape)
        operands = [new.reshape(repeated, (*x.shape[:-1], features)), weight]
        return new.make("conv", operands, op.result.shape, **op.attrs | {"groups": features})
    constant = weight.made_by("constant")
    is_known = constant and not is_parameter(constant.attrs["value"])
    packable = is_known and x.dtype.kind == "f" and depth and features
    if (groups == 1 and has_one_tap(op)) or not packable:
        return _as_matmul(new, op)
    last = windows[-1]
    if groups == 1 and depth < MIN_RUN and last.length > 1 and last.dilation == 1:
        return _merge_last_taps(new, op)
    return None


def _padded(new: Rewriter, x: Value, position: int, axis: Window) -> Value:
    if axis.stays_inside:
        return x
    return new.pad(x, position, axis.before, dims.maximum(axis.overhang, 0))


def _merge_last_taps(new: Rewriter, op: Op) -> Value:
    """Once the last axis is padded, its taps and their channels lie together in memory."""
    (x, weight), last = op.operands, windows_of(op)[-1]
    rank, channels = len(x.shape) - 2, dims.evaluate(x.shape[-1], {})
    padded = _padded(new, x, rank, last)
    flat = new.reshape(padded, (*x.shape[:rank], padded.shape[rank] * channels))
    shape = (*x.shape[:rank], last.windows, last.length * channels)
    runs = new.make("unfold", [flat], shape, axis=rank, step=last.step * channels, dilation=1)
    weight = new.reshape(weight, (*weight.shape[: rank - 1], 1, shape[-1], weight.shape[-1]))
    steps, before = (*op.attrs["steps"][:-1], 1), (*op.attrs["before"][:-1], 0)
    attrs = op.attrs | {"steps": steps, "before": before, "merged": last.length}
    return new.make("conv", [runs, weight], op.result.shape, **attrs)


def _as_matmul(new: Rewriter, op: Op) -> Value:
    """Each window is a row. Unless it has one tap, that takes a copy."""
    (x, weight), groups, windows = op.operands, op.attrs["groups"], windows_of(op)
    *lengths, depth, features = (dims.evaluate(size, {}) for size in weight.shape)
    places, summed, width = op.result.shape[:-1], math.prod(lengths) * depth, features // groups
    for position, axis in enumerate(windows, 1):
        x = _padded(new, x, position, axis)
    if set(lengths) == {1}:
        for position, axis in enumerate(windows, 1):
            x = new.piece(x, position, 0, axis.windows, axis.step)
    else:
        for position, axis in reversed(list(enumerate(windows, 1))):
            shape = (*x.shape[:position], axis.windows, axis.length, *x.shape[position + 1 :])
            x = new.make(
                "unfold", [x], shape, axis=position, step=axis.step, dilation=axis.dilation
            )
        last = len(x.shape) - 1
        x = new.transpose(x, (0, *range(1, last, 2), *range(2, last, 2), last))
    matrix, last = new.reshape(weight, (summed, features)), len(x.shape) - 1
    if groups == 1 or (groups <= MAX_SEPARATE_GROUPS and weight.made_by("constant")):
        parts = []
        for group in range(groups):
            rows = new.reshape(new.piece(x, last, group * depth, depth), (*places, summed))
            parts.append(new.make("matmul", [rows, new.piece(matrix, 1, group * width, width)]))
        return parts[0] if groups == 1 else new.make("concat", parts, axis=len(places))
    apart = new.reshape(x, (*x.shape[:-1], groups, depth))
    grouped = new.transpose(apart, (last, *range(last), last + 1))
    rows = new.reshape(grouped, (groups, dims.product(places), summed))
    matrices = new.transpose(new.reshape(matrix, (summed, groups, width)), (1, 0, 2))
    products = new.transpose(new.make("matmul", [rows, matrices]), (1, 0, 2))
    return new.reshape(products, op.result.shape)
