"""Operators that make tensors, or rearrange them."""

import itertools
import math
from typing import Any

import numpy as np

from ....scheduler.ir import dims
from ....scheduler.ir.dims import Dim
from ...capture.builder import require
from ...capture.shaping import piece
from ...capture.tracer import Tracer, as_dim, as_size, lift
from ...numpy_api.arranging import arange, full
from ...numpy_api.registry import axis_of
from ..node import Node, count_up, dtype_of, known, operator, sizes_in, weights_of
from ..quantized import transposed_levels
from ..sizes import checked_sizes, named
from ..values import Dequantized


@operator("Constant")
def constant(node: Node) -> Any:
    ((name, value),) = node.attributes.items()
    if isinstance(value, np.ndarray):
        return value
    return np.array(value, np.float32 if "float" in name else np.int64 if "int" in name else object)


@operator("ConstantOfShape")
def constant_of_shape(node: Node, shape: Any) -> Any:
    return full(checked_sizes(shape), node.get("value", np.float32(0)).reshape(()))


@operator("EyeLike")
def eye_like(node: Node, x: Any) -> Any:
    rows, columns = map(count_up, x.shape)
    dtype = dtype_of(node["dtype"]) if node.get("dtype") else x.dtype
    return (rows[:, None] + node["k"] == columns).astype(dtype)


@operator("Range")
def range_(node: Node, *inputs: Any) -> Any:
    dtype = inputs[0].dtype
    start, limit, delta = (each.reshape(()) for each in inputs)
    if dtype.kind == "f":
        count = np.ceil((limit.astype(np.float64) - start) / delta).astype(np.int64)
    elif (step := known(delta)) is not None:
        if not step:
            raise ValueError("its delta is 0")
        return arange(start, limit, int(step)).astype(dtype)
    else:
        count = -((start.astype(np.int64) - limit) // delta)
    positions = count_up(as_size(named(dims.maximum(as_dim(count), 0), "")))
    return (start + positions.astype(start.dtype) * delta).astype(dtype)


@operator("Shape")
def shape(node: Node, x: Any) -> Any:
    sizes = x.shape[node.get("start") : node.get("end")]
    return lift(list(sizes) if sizes else np.zeros(0, np.int64))


@operator("Size")
def size(node: Node, x: Any) -> Any:
    return lift(x.size)


@operator("Reshape")
def reshape(node: Node, x: Any, shape: Any) -> Any:
    sizes, old = list(sizes_in(shape)), x.value.shape
    # A size that was read from a tensor may turn out to be 0 or -1, which are not sizes.
    read = [
        at
        for at, size in enumerate(sizes)
        if not isinstance(size, int) and not dims.nonnegative(size)
    ]
    if not node.get("allowzero"):
        sizes = [old[axis] if size == 0 else size for axis, size in enumerate(sizes)]
    problem = "the new shape has a size below -1, or two of -1"
    missing: dict[int, Dim] = {}
    for axis in read:
        given = sizes[axis]
        missing[axis] = dims.minimum(dims.maximum(-given, 0), 1)
        if not node.get("allowzero") and axis < len(old):
            given += old[axis] * (1 - dims.minimum(dims.maximum(given, -given), 1))
        require(given + 1, ">=", problem)
        sizes[axis] = named(given + 2 * missing[axis], problem)
    require(1 - sizes.count(-1) - dims.total(missing.values()), ">=", problem)
    if -1 not in sizes:
        rest = dims.floordiv(x.value.tensor.size, dims.product(sizes))
        for axis, is_missing in missing.items():
            sizes[axis] = named(sizes[axis] + is_missing * (rest - 1), problem)
    return x.reshape([as_size(size) for size in sizes])


@operator("Flatten")
def flatten(node: Node, x: Any) -> Any:
    axis = node["axis"]
    if abs(axis) > x.ndim:
        raise ValueError(f"it has no axis {axis}")
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Unsqueeze")
def unsqueeze(node: Node, x: Any, axes: Any = None) -> Any:
    return np.expand_dims(x, node.integers("axes", axes) or ())


@operator("Squeeze")
def squeeze(node: Node, x: Any, axes: Any = None) -> Any:
    chosen = node.integers("axes", axes)
    return np.squeeze(x, None if chosen is None else tuple(chosen))


@operator("Transpose")
def transpose(node: Node, x: Any) -> Any:
    result = np.transpose(x, node.get("perm"))
    if not isinstance(x, Dequantized) or weights_of(x.source.levels) is None:
        return result
    axes = [axis % x.ndim for axis in node.get("perm", range(x.ndim)[::-1])]
    return Dequantized(result, transposed_levels(x.source, axes))


@operator("Expand")
def expand(node: Node, x: Any, shape: Any) -> Any:
    return np.broadcast_arrays(x, full(checked_sizes(shape), False))[0]


@operator("Tile")
def tile(node: Node, x: Any, repeats: Any) -> Any:
    return np.tile(x, checked_sizes(repeats))


@operator("Concat")
def concat(node: Node, *pieces: Any) -> Any:
    return np.concatenate(pieces, node["axis"])


def cut(x: Any, axis: int, lengths: list[Dim]) -> list[Any]:
    at = axis_of(axis, x.ndim)
    lengths = [named(length, "a part cannot have a negative length") for length in lengths]
    total, size = dims.total(lengths), x.value.shape[at]
    require(
        total - size, "==", "cannot split ", size, " elements into parts that add up to ", total
    )
    starts = itertools.accumulate(lengths, initial=0)
    return [Tracer(piece(x.value, at, a, n)) for a, n in zip(starts, lengths, strict=False)]


@operator("Split")
def split(node: Node, x: Any, lengths: Any = None) -> Any:
    node.expect("num_outputs", node.outputs)
    if lengths is not None or node.get("split"):
        return cut(x, node["axis"], node.sizes("split", lengths))
    size, count = x.value.shape[node["axis"]], node.outputs
    each = dims.ceildiv(size, count)
    return cut(x, node["axis"], [*[each] * (count - 1), size - each * (count - 1)])


def pad_axis(
    x: Any, axis: int, before: Dim, after: Dim, mode: str = "constant", value: Any = 0
) -> Any:
    """A negative width takes elements away."""
    problem, size = "it would take away more elements than there are", x.value.shape[axis]
    front, back = (dims.maximum(-width, 0) for width in (before, after))
    widths = [(0, 0)] * x.ndim
    widths[axis] = as_size(dims.maximum(before, 0)), as_size(dims.maximum(after, 0))

    def crop(x: Any, length: Dim) -> Any:
        return (
            x if front == back == 0 else Tracer(piece(x.value, axis, front, named(length, problem)))
        )

    if mode == "constant":
        return crop(np.pad(x, widths, constant_values=value), before + size + after)
    return np.pad(crop(x, size - front - back), widths, mode)  # type: ignore[call-overload]


@operator("Pad")
def pad(node: Node, x: Any, pads: Any = None, value: Any = None, axes: Any = None) -> Any:
    widths, chosen = node.sizes("pads", pads), node.integers("axes", axes) or range(x.ndim)
    filling = node.get("value", 0) if value is None or value.size == 0 else value.reshape(())
    count = len(chosen)
    for axis, before, after in zip(chosen, widths[:count], widths[count:], strict=True):
        x = pad_axis(x, axis_of(axis, x.ndim), before, after, node["mode"], filling)
    return x


@operator("Trilu")
def trilu(node: Node, x: Any, k: Any = None) -> Any:
    return (np.triu if node["upper"] else np.tril)(x, 0 if k is None else k.reshape(()))


@operator("DepthToSpace")
def depth_to_space(node: Node, x: Any) -> Any:
    (batch, channels, height, width), side = x.shape, node["blocksize"]
    depth = channels // side**2
    if node.get("mode", "DCR") == "DCR":
        blocks = x.reshape(batch, side, side, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(batch, depth, side, side, height, width).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, depth, height * side, width * side)


@operator("SpaceToDepth")
def space_to_depth(node: Node, x: Any) -> Any:
    (batch, channels, height, width), side = x.shape, node["blocksize"]
    blocks = x.reshape(batch, channels, height // side, side, width // side, side)
    order = (0, 3, 5, 1, 2, 4) if node.get("mode", "DCR") == "DCR" else (0, 1, 3, 5, 2, 4)
    return blocks.transpose(order).reshape(batch, channels * side**2, height // side, width // side)
