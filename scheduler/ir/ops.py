"""The table of tensor operations: their shape rules, NumPy meanings, attributes and traits."""

import enum
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from . import dims
from .attention import TERM_DEFAULTS, attention_operands, heads_per_key, run_attention
from .dims import Expr, Shape, Symbol
from .elementwise import ELEMENTWISE, REDUCERS, Elementwise, identity
from .encodings import (
    BITS,
    BLOCKS,
    HALVES,
    RECORD_TAIL,
    row_block,
    run_block_matmul,
    run_quantize_rows,
    widened,
)
from .places import positions, scatter_into, window
from .program import BFLOAT16, BOOL, BYTE, INDEX, Array, DType, Op, TensorType, map_attrs
from .trees import run_descend
from .windows import run_conv, run_pool

Attrs = Mapping[str, Any]
Types = Sequence[TensorType]
Rule = Callable[[Types, Attrs, TensorType], TensorType]
Reference = Callable[[Sequence[Array], Attrs, TensorType], Any]

INT32 = np.dtype(np.int32)
MAX_POOL = 1024
"""The most taps in the window of a pool. A reduction serves for larger ones."""


class Invalid(Exception):
    """The IR breaks a rule."""


class Trait(enum.Flag):
    """What passes may assume of an operation."""

    NONE = 0
    POINTWISE = enum.auto()
    """An element depends only on the operands' elements at the same index."""
    VIEW = enum.auto()
    """Each element is an element of the one operand."""
    SOURCE = enum.auto()
    """It makes a tensor out of no other, for almost nothing."""
    IN_PLACE = enum.auto()
    """Its result is its first operand, with some elements replaced by those of the second."""
    UNDOABLE = enum.auto()
    """It writes state. Its third operand holds the elements that it replaces."""
    ALONG_AXIS = enum.auto()
    """An element depends on the whole line through it along `axis`, or else the last axis."""
    CONTRACTION = enum.auto()
    """It combines many elements for each result. A kernel holds one, and what follows pointwise."""
    INTERNAL = enum.auto()
    """Only passes make it, so a saved program cannot hold it."""


@dataclass(frozen=True)
class TensorOp:
    rule: Rule
    """The result's type. Where that is a free choice, the rule checks the declared one."""
    reference: Reference
    """The result, given attributes and a result type whose sizes are numbers."""
    attributes: tuple[str, ...] = ()
    traits: Trait = Trait.NONE
    promises: tuple[str, ...] = ()
    """Attributes that one pass sets for a later one, and that a saved program cannot have."""


def check(condition: object, message: str) -> None:
    if not condition:
        raise Invalid(message)


def is_dim(value: object) -> bool:
    return isinstance(value, int | Expr) and not isinstance(value, bool)


def _elementwise(entry: Elementwise) -> TensorOp:
    def rule(types: Types, attrs: Attrs, declared: TensorType) -> TensorType:
        check(len(types) == entry.arity, f"takes {entry.arity} operands")
        check(len(set(types)) == 1, "needs operands of one type")
        check(types[0].dtype.kind in entry.kinds, f"does not take {types[0].dtype}")
        return TensorType(types[0].shape, BOOL) if entry.predicate else types[0]

    return TensorOp(
        rule, lambda arrays, attrs, result: entry.reference(*arrays), (), Trait.POINTWISE
    )


def _constant(types: Types, attrs: Attrs, declared: TensorType) -> TensorType:
    check(not types and isinstance(attrs["value"], np.ndarray), "takes only an array, `value`")
    return TensorType(attrs["value"].shape, attrs["value"].dtype)


def _splat(types: Types, attrs: Attrs, declared: TensorType) -> TensorType:
    scalar = _constant(types, attrs, declared)
    check(scalar.shape == (), "needs a scalar value")
    return TensorType(declared.shape, scalar.dtype)


def _empty(types: Types, attrs: Attrs, declared: TensorType) -> TensorType:
    check(not types, "takes no operands")
    return declared


def _size(types: Types, attrs: Attrs, declared: TensorType) -> TensorType:
    check(not types and is_dim(attrs["value"]), "takes only a size, `value`")
    return TensorType((), INDEX)


def _iota(types: Types, attrs: Attrs, declared: TensorType) -> TensorType:
    check(not types and len(declared.shape) == 1, "makes one axis out of nothing")
    return TensorType(declared.shape, INDEX)


def _cast(types: Types, attrs: Attrs, declared: TensorType) -> TensorType:
    (source,) = types
    return TensorType(source.shape, declared.dtype)


def _from_bfloat16(types: Types, attrs: Attrs, declared: TensorType) -> TensorType:
    (source,) = types
    check(source.dtype == BFLOAT16, "takes bf16")
    return TensorType(source.shape, np.dtype(np.float32))


def _where(types: Types, attrs: Attrs, declared: TensorType) -> TensorType:
    condition, left, right = types
    check(condition == TensorType(left.shape, BOOL) and left == right, "has mismatched operands")
    return left


def _broadcast(types: Types, attrs: Attrs, declared: TensorType) -> TensorType:
    (source,) = types
    for old, new in zip(source.shape, declared.shape, strict=True):
        check(old in (1, new) or Expr in (type(old), type(new)), f"cannot stretch {old} to {new}")
    return TensorType(declared.shape, source.dtype)


def _reshape(types: Types, attrs: Attrs, declared: TensorType) -> TensorType:
    (source,) = types
    change = source.size - declared.size
    check(isinstance(change, Expr) or change == 0, "changes the number of elements")
    return TensorType(declared.shape, source.dtype)


def _transpose(types: Types, attrs: Attrs, declared: TensorType) -> TensorType:
    (source,) = types
    check(sorted(attrs["axes"]) == list(range(len(source.shape))), "needs a permutation, `axes`")
    return TensorType(tuple(source.shape[axis] for axis in attrs["axes"]), source.dtype)


def check_window(whole: TensorType, part: TensorType, attrs: Attrs) -> None:
    """Check a strided box inside `whole`. `part` lacks the `dropped` axes, which have size 1."""
    check(whole.dtype == part.dtype, "changes the dtype")
    shape = list(part.shape)
    for axis in attrs.get("dropped", ()):
        shape.insert(axis, 1)
    for size, count, start, step in zip(
        whole.shape, shape, attrs["starts"], attrs["steps"], strict=True
    ):
        check(is_dim(start) and isinstance(step, int) and step, "has a bad start or step")
        if isinstance(count, int) and count > 0:
            for end in (start, start + (count - 1) * step):
                outside = dims.nonnegative(-1 - end) or dims.nonnegative(end - size)
                check(not outside or Expr in (type(end), type(size)), "is out of bounds")


def _slice(types: Types, attrs: Attrs, declared: TensorType) -> TensorType:
    (source,) = types
    check_window(source, declared, attrs)
    return declared


def _update(types: Types, attrs: Attrs, declared: TensorType) -> TensorType:
    target, patch = types
    check_window(target, patch, attrs)
    return target


def _run_update(arrays: Sequence[Array], attrs: Attrs, result: TensorType) -> Array:
    target = arrays[0].copy()
    window(target, arrays[1].shape, attrs)[...] = arrays[1]
    return target


def _undoable(rule: Rule) -> Rule:
    def checked(types: Types, attrs: Attrs, declared: TensorType) -> TensorType:
        target, patch, replaced, *indices = types
        check(replaced == patch, "needs the elements that it replaces")
        return rule([target, patch, *indices], attrs, declared)

    return checked


def _concat(types: Types, attrs: Attrs, declared: TensorType) -> TensorType:
    axis = attrs["axis"]
    check(0 <= axis < len(types[0].shape), "has no such axis")
    rest = {(each.shape[:axis], each.shape[axis + 1 :], each.dtype) for each in types}
    check(len(rest) == 1, "needs operands that differ along its axis only")
    before, after, dtype = rest.pop()
    return TensorType((*before, dims.total(each.shape[axis] for each in types), *after), dtype)


def _cache_write(types: Types, attrs: Attrs, declared: TensorType) -> TensorType:
    """For each item of a batch: its first `starts` rows of a cache, the new rows, and zeros.

    The result is as long as the cache, or as `total` if that is more.
    """
    past, rows, starts = types
    axis, shape = attrs["axis"], list(_concat([past, rows], attrs, declared).shape)
    check(axis > 0 and starts == TensorType(past.shape[:1], INDEX), "needs a start for each item")
    check(is_dim(attrs["total"]), "needs a size, `total`")
    shape[axis] = dims.maximum(attrs["total"], past.shape[axis])
    return TensorType(tuple(shape), past.dtype)


def _run_cache_write(arrays: Sequence[Array], attrs: Attrs, result: TensorType) -> Array:
    written = np.zeros(_shape(result), result.dtype)
    cache, past, rows = (np.moveaxis(each, attrs["axis"], 1) for each in (written, *arrays[:2]))
    for item, start in enumerate(arrays[2].tolist()):
        kept = past[item, : max(start, 0)]
        cache[item, : len(kept)] = kept
        places, room = start + np.arange(rows.shape[1]), np.empty(cache.shape[1], BOOL)
        cache[item][positions(room, [places], {"axes": (-1,)})] = rows[item]
    return written


def check_indexing(table: TensorType, part: TensorType, indices: Types, attrs: Attrs) -> None:
    """Each axis of `table` follows an axis of `part`, or (for -1) the next index operand."""
    check(table.dtype == part.dtype, "changes the dtype")
    check(attrs["axes"].count(-1) == len(indices) > 0, "needs one index operand for each -1")
    check(all(each == TensorType(part.shape, INDEX) for each in indices), "has mismatched indices")
    for size, axis in zip(table.shape, attrs["axes"], strict=True):
        check(axis == -1 or (axis >= 0 and part.shape[axis] == size), "has a mismatched axis")


def _gather(types: Types, attrs: Attrs, declared: TensorType) -> TensorType:
    result = TensorType(types[1].shape, types[0].dtype)
    check_indexing(types[0], result, types[1:], attrs)
    return result


def _scatter(types: Types, attrs: Attrs, declared: TensorType) -> TensorType:
    check_indexing(types[0], types[1], types[2:], attrs)
    check(attrs.get("combine") in (None, *REDUCERS), "has an unknown `combine`")
    return types[0]


def _check_combine(source: TensorType, attrs: Attrs) -> None:
    check(attrs["combine"] in REDUCERS, "has an unknown `combine`")
    check(source.dtype.kind in ELEMENTWISE[attrs["combine"]].kinds, f"cannot take {source.dtype}")


def _reduce(types: Types, attrs: Attrs, declared: TensorType) -> TensorType:
    """With `chunks`, each run of that many elements along an axis has a result of its own."""
    (source,) = types
    axes = attrs["axes"]
    _check_combine(source, attrs)
    check(list(axes) == [a for a in range(len(source.shape)) if a in axes], "has bad `axes`")
    shape = list(source.shape)
    for axis, chunk in zip(axes, attrs.get("chunks", [None] * len(axes)), strict=True):
        shape[axis] = 1 if chunk is None else dims.ceildiv(shape[axis], chunk)
    return TensorType(tuple(shape), source.dtype)


def _run_reduce(arrays: Sequence[Array], attrs: Attrs, result: TensorType) -> Any:
    (source,), ufunc = arrays, getattr(np, attrs["combine"])
    if "chunks" not in attrs:
        start = identity(attrs["combine"], result.dtype)
        return ufunc.reduce(source, attrs["axes"], result.dtype, keepdims=True, initial=start)
    for axis, chunk in reversed(list(zip(attrs["axes"], attrs["chunks"], strict=True))):
        source = ufunc.reduceat(source, np.arange(0, source.shape[axis], chunk), axis, result.dtype)
    return source


def _along_axis(types: Types, attrs: Attrs) -> TensorType:
    (source,) = types
    check(attrs["axis"] in range(len(source.shape)), "has no such axis")
    return source


def _accumulate(types: Types, attrs: Attrs, declared: TensorType) -> TensorType:
    _check_combine(types[0], attrs)
    return _along_axis(types, attrs)


def _sorted(types: Types, attrs: Attrs, dtype: DType) -> TensorType:
    """Only the first `keep` are made. A `descending` order is the usual one read from its end."""
    shape = list(_along_axis(types, attrs).shape)
    shape[attrs["axis"]] = attrs.get("keep", shape[attrs["axis"]])
    return TensorType(tuple(shape), dtype)


def _run_sort(sort: Callable[..., Array]) -> Reference:
    def run(arrays: Sequence[Array], attrs: Attrs, result: TensorType) -> Any:
        axis = attrs["axis"]
        ordered = sort(arrays[0], axis, kind="stable")
        if attrs.get("descending"):
            ordered = np.flip(ordered, axis)
        return ordered[(*[slice(None)] * axis, slice(attrs.get("keep")))]

    return run


def _as_multiplied(weight: TensorType, attrs: Attrs) -> TensorType:
    """A packed weight of float32 may be stored in 16 bits."""
    is_narrow = attrs.get("packed") and weight.dtype in HALVES
    return TensorType(weight.shape, np.dtype(np.float32)) if is_narrow else weight


def _with_wide_weight(run: Reference) -> Reference:
    def widening(arrays: Sequence[Array], attrs: Attrs, result: TensorType) -> Any:
        left, weight, *rest = arrays
        return run(
            [left, widened(weight) if weight.dtype in HALVES else weight, *rest], attrs, result
        )

    return widening


def _matmul(types: Types, attrs: Attrs, declared: TensorType) -> TensorType:
    """int16 by int16 is summed in int32."""
    left, stored = types
    right = _as_multiplied(stored, attrs)
    check(left.dtype == right.dtype, "needs operands of one dtype")
    rows, depth = left.shape[:-1], left.shape[-1]
    check(rows and depth == right.shape[-2], "has mismatched operands")
    check(right.shape[:-2] in ((), rows[:-1]), "has mismatched batch axes")
    if left.dtype == np.int16:
        check(len(right.shape) == 2, "takes int16 only against one matrix")
        check(isinstance(depth, int) and depth % 2 == 0, "takes int16 only in pairs")
        return TensorType((*rows, right.shape[-1]), INT32)
    check(left.dtype.itemsize >= 4, "needs int16 or a dtype of at least 32 bits")
    return TensorType((*rows, right.shape[-1]), left.dtype)


def _run_matmul(arrays: Sequence[Array], attrs: Attrs, result: TensorType) -> Any:
    left, right = (array.astype(result.dtype, copy=False) for array in arrays)
    return left @ right


def _record_bytes(depth: int, block: int) -> int:
    return depth // block * (block + RECORD_TAIL)


def _quantize_rows(types: Types, attrs: Attrs, declared: TensorType) -> TensorType:
    (source,) = types
    block, depth = attrs["block"], source.shape[-1]
    check(source.dtype == np.float32 and len(source.shape) > 1, "takes rows of float32")
    check(type(block) is int and block in map(row_block, BLOCKS), "has a bad `block`")
    check(isinstance(depth, int) and depth > 0 and depth % block == 0, "needs whole blocks")
    return TensorType((*source.shape[:-1], _record_bytes(dims.evaluate(depth, {}), block)), BYTE)


def _block_matmul(types: Types, attrs: Attrs, declared: TensorType) -> TensorType:
    """Rows, of float32 or quantised, times a matrix in blocks. `encodings` describes both."""
    left, values, scales, *zeros = types
    bits = attrs["bits"]
    check(type(bits) is int and bits in BITS, "has a bad `bits`")
    check(all(type(n) is int and n > 0 for n in values.shape), "needs values of a fixed shape")
    columns, blocks, size = (dims.evaluate(n, {}) for n in values.shape)
    block = size * 8 // bits
    check(values.dtype == BYTE and block in BLOCKS, f"needs blocks of one of the sizes {BLOCKS}")
    check(_as_multiplied(scales, attrs).dtype == np.float32, "needs scales of float32")
    check([each.dtype for each in zeros] in ([], [BYTE], [np.float32]), "has bad zeros")
    check({each.shape for each in (scales, *zeros)} == {(columns, blocks)}, "has mismatched blocks")
    depth = blocks * block
    lengths = {np.dtype(np.float32): depth, BYTE: _record_bytes(depth, row_block(block))}
    check(len(left.shape) > 1 and left.shape[-1] == lengths.get(left.dtype), "has mismatched rows")
    return TensorType((*left.shape[:-1], columns), np.dtype(np.float32))


def _attention(types: Types, attrs: Attrs, declared: TensorType) -> TensorType:
    """The module `attention` says what it means."""
    query, keys, values, terms = attention_operands(types, attrs)
    *batch, heads, tokens, width = query.shape
    check(query.dtype in (np.float32, np.float64), "needs queries of float32 or float64")
    check(len(values) == 1 or "key_segments" in attrs, "takes one tensor of values")
    length, columns = dims.total(each.shape[-2] for each in keys), values[0].shape[-1]
    for segments, last in ((keys, width), (values, columns)):
        stored = segments[0].dtype
        check(stored in (query.dtype, np.float16), "has keys or values of another dtype")
        check(
            dims.total(each.shape[-2] for each in segments) == length, "needs a value for each key"
        )
        for each in segments:
            fits = each == TensorType((*batch, *each.shape[-3:-1], last), stored)
            check(
                fits and heads_per_key(heads, each.shape[-3]) is not None, "has mismatched operands"
            )
    check(list(terms) == list(attrs.get("terms", ())), "has bad `terms`")
    for name, term in terms.items():
        shape = (*batch, heads, tokens, 1 if name == "sinks" else length)
        wanted = TensorType(shape, BOOL if name == "mask" else query.dtype)
        check(name in TERM_DEFAULTS and term == wanted, f"has a bad `{name}`")
    window, cap = attrs.get("window", 1), attrs.get("softcap", np.ones((), query.dtype))
    check(type(window) is int and 0 < window < 2**62, "has a bad `window`")
    check((cap.shape, cap.dtype) == ((), query.dtype), "has a bad `softcap`")
    check(attrs.get("zeros_for") in (None, "masked", "nan"), "has a bad `zeros_for`")
    return TensorType((*batch, heads, tokens, columns), query.dtype)


def _slide(source: TensorType, lengths: Sequence[Any], attrs: Attrs, declared: TensorType) -> Shape:
    """Check how windows slide over `source`, and give all sizes of the result but the last."""
    rank = len(source.shape) - 2
    check(rank >= 1 and len(declared.shape) == rank + 2, "needs axes to slide along")
    for numbers in (lengths, attrs["steps"], attrs["dilations"]):
        plain = all(type(number) is int and 0 < number < 2**31 for number in numbers)
        check(plain and len(numbers) == rank, "needs a length, step and dilation for each axis")
    fits = (isinstance(n, Expr) or (is_dim(n) and 0 <= n < 2**31) for n in attrs["before"])
    check(len(attrs["before"]) == rank and all(fits), "has a bad `before`")
    return (source.shape[0], *declared.shape[1:-1])


def _conv(types: Types, attrs: Attrs, declared: TensorType) -> TensorType:
    source, stored = types
    weight = _as_multiplied(stored, attrs)
    groups, (*lengths, depth, features) = attrs["groups"], weight.shape
    check(source.dtype == weight.dtype, "needs operands of one dtype")
    check(source.dtype.itemsize >= 4, "needs a dtype of at least 32 bits")
    check(all(type(n) is int for n in (groups, depth, features)), "needs a weight of fixed shape")
    check(groups >= 1 and features % groups == 0, "cannot cut its features into groups")
    check(source.shape[-1] == depth * groups, "has mismatched channels")
    return TensorType((*_slide(source, lengths, attrs, declared), features), source.dtype)


def _int8_gemm(types: Types, attrs: Attrs, declared: TensorType) -> TensorType:
    """`x - zero` times a weight: a matmul if that is a matrix, and otherwise a convolution."""
    x, weight, column_sums, zero = types
    check(x.dtype == BYTE and weight.dtype == np.int8, "takes uint8 and int8")
    check(column_sums == TensorType(weight.shape[-1:], INT32), "needs the sums of the columns")
    check(zero == TensorType((), BYTE), "needs one zero point")
    check(isinstance(x.shape[-1], int) and x.shape[-1] % 4 == 0, "takes uint8 only in fours")
    wide = [TensorType(each.shape, INT32) for each in (x, weight)]
    return (_matmul if len(weight.shape) == 2 else _conv)(wide, {**attrs, "groups": 1}, declared)


def _run_int8_gemm(arrays: Sequence[Array], attrs: Attrs, result: TensorType) -> Any:
    x, weight, _, zero = (array.astype(INT32) for array in arrays)
    run = _run_matmul if weight.ndim == 2 else run_conv
    return run([x - zero, weight], {**attrs, "groups": 1}, result)


def _descend(types: Types, attrs: Attrs, declared: TensorType) -> TensorType:
    """The slot that each row ends in, for each tree. `trees` describes the table."""
    rows, table = types
    (count, features), (slots, words), trees, bits = (
        rows.shape,
        table.shape,
        attrs["trees"],
        attrs["bits"],
    )
    check(rows.dtype in (np.float32, np.float64), "takes rows of float32 or float64")
    check(table.dtype == f"i{rows.dtype.itemsize}" and words == 2, "has a mismatched table")
    check(all(type(n) is int for n in (features, slots, trees, bits)), "needs fixed sizes")
    check(
        0 < trees <= dims.evaluate(slots, {}) < 2**31 and 0 <= bits < 31,
        "has a bad `trees` or `bits`",
    )
    return TensorType((count, trees), INT32)


def _pool(types: Types, attrs: Attrs, declared: TensorType) -> TensorType:
    (source,) = types
    _check_combine(source, attrs)
    leading = _slide(source, attrs["lengths"], attrs, declared)
    check(math.prod(attrs["lengths"]) <= MAX_POOL, f"has a window of more than {MAX_POOL} taps")
    check(source.dtype != BOOL, "does not take bool")
    return TensorType((*leading, source.shape[-1]), source.dtype)


def _unfold(types: Types, attrs: Attrs, declared: TensorType) -> TensorType:
    """Windows along one axis: element [i, k] is at `i * step + k * dilation` of the operand."""
    (source,) = types
    axis, step, dilation = attrs["axis"], attrs["step"], attrs["dilation"]
    check(axis in range(len(source.shape)), "has no such axis")
    check(all(isinstance(n, int) and n > 0 for n in (step, dilation)), "has a bad step or dilation")
    count, length = declared.shape[axis : axis + 2]
    room = source.shape[axis] - 1 - (count - 1) * step - (length - 1) * dilation
    check(isinstance(room, Expr) or room >= 0 or 0 in (count, length), "is out of bounds")
    return TensorType(
        (*source.shape[:axis], count, length, *source.shape[axis + 1 :]), source.dtype
    )


def _run_unfold(arrays: Sequence[Array], attrs: Attrs, result: TensorType) -> Any:
    axis = attrs["axis"]
    starts, offsets = map(np.arange, _shape(result)[axis : axis + 2])
    return arrays[0].take(starts[:, None] * attrs["step"] + offsets * attrs["dilation"], axis)


def _shape(result: TensorType) -> Any:
    return result.shape


_BOX = ("starts", "steps", "dropped")
_SLIDING = ("steps", "dilations", "before")

TENSOR_OPS: dict[str, TensorOp] = {
    **{name: _elementwise(entry) for name, entry in ELEMENTWISE.items()},
    "clone": replace(_elementwise(ELEMENTWISE["clone"]), promises=("transfer",)),
    "constant": TensorOp(_constant, lambda a, at, r: at["value"], ("value",)),
    "splat": TensorOp(
        _splat, lambda a, at, r: np.broadcast_to(at["value"], _shape(r)), ("value",), Trait.SOURCE
    ),
    "empty": TensorOp(_empty, lambda a, at, r: np.zeros(_shape(r), r.dtype), (), Trait.SOURCE),
    "size": TensorOp(_size, lambda a, at, r: at["value"], ("value",), Trait.SOURCE),
    "iota": TensorOp(_iota, lambda a, at, r: np.arange(*_shape(r)), (), Trait.SOURCE),
    "cast": TensorOp(_cast, lambda a, at, r: a[0].astype(r.dtype), (), Trait.POINTWISE),
    "from_bfloat16": TensorOp(_from_bfloat16, lambda a, at, r: widened(a[0]), (), Trait.POINTWISE),
    "where": TensorOp(_where, lambda a, at, r: np.where(*a), (), Trait.POINTWISE),
    "broadcast": TensorOp(
        _broadcast, lambda a, at, r: np.broadcast_to(a[0], _shape(r)), (), Trait.VIEW
    ),
    "reshape": TensorOp(_reshape, lambda a, at, r: a[0].reshape(_shape(r)), (), Trait.VIEW),
    "transpose": TensorOp(
        _transpose, lambda a, at, r: a[0].transpose(at["axes"]), ("axes",), Trait.VIEW
    ),
    "slice": TensorOp(_slice, lambda a, at, r: window(a[0], r.shape, at), _BOX, Trait.VIEW),
    "unfold": TensorOp(_unfold, _run_unfold, ("axis", "step", "dilation"), Trait.VIEW),
    "concat": TensorOp(_concat, lambda a, at, r: np.concatenate(a, at["axis"]), ("axis",)),
    "cache.write": TensorOp(_cache_write, _run_cache_write, ("axis", "total")),
    "gather": TensorOp(_gather, lambda a, at, r: a[0][positions(a[0], a[1:], at)], ("axes",)),
    "update": TensorOp(_update, _run_update, _BOX, Trait.IN_PLACE),
    "scatter": TensorOp(
        _scatter,
        lambda a, at, r: scatter_into(a[0].copy(), a[1], a[2:], at),
        ("axes", "combine"),
        Trait.IN_PLACE,
    ),
    "state.update": TensorOp(
        _undoable(_update), _run_update, _BOX, Trait.IN_PLACE | Trait.UNDOABLE | Trait.INTERNAL
    ),
    "state.scatter": TensorOp(
        _undoable(_scatter),
        lambda a, at, r: scatter_into(a[0].copy(), a[1], a[3:], at),
        ("axes", "combine"),
        Trait.IN_PLACE | Trait.UNDOABLE | Trait.INTERNAL,
    ),
    "reduce": TensorOp(_reduce, _run_reduce, ("axes", "combine"), promises=("chunks", "alone")),
    "accumulate": TensorOp(
        _accumulate,
        lambda a, at, r: getattr(np, at["combine"]).accumulate(a[0], at["axis"], r.dtype),
        ("axis", "combine"),
        Trait.ALONG_AXIS,
    ),
    "argsort": TensorOp(
        lambda types, attrs, declared: _sorted(types, attrs, INDEX),
        _run_sort(np.argsort),
        ("axis",),
        Trait.ALONG_AXIS,
        ("keep", "descending"),
    ),
    "sort": TensorOp(
        lambda types, attrs, declared: _sorted(types, attrs, types[0].dtype),
        _run_sort(np.sort),
        ("axis",),
        Trait.ALONG_AXIS,
        ("keep", "descending"),
    ),
    "quantize_rows": TensorOp(_quantize_rows, run_quantize_rows, ("block",), Trait.ALONG_AXIS),
    "matmul": TensorOp(
        _matmul,
        _with_wide_weight(_run_matmul),
        (),
        Trait.CONTRACTION,
        ("packed", "quantized", "rough"),
    ),
    "block_matmul": TensorOp(
        _block_matmul, run_block_matmul, ("bits",), Trait.CONTRACTION, ("packed",)
    ),
    "conv": TensorOp(
        _conv,
        _with_wide_weight(run_conv),
        (*_SLIDING, "groups"),
        Trait.CONTRACTION,
        ("packed", "merged", "planar", "quantized", "rough"),
    ),
    "pool": TensorOp(
        _pool, run_pool, (*_SLIDING, "lengths", "combine"), Trait.CONTRACTION, ("planar",)
    ),
    "int8_gemm": TensorOp(
        _int8_gemm, _run_int8_gemm, _SLIDING, Trait.CONTRACTION | Trait.INTERNAL, ("packed",)
    ),
    "descend": TensorOp(_descend, run_descend, ("trees", "bits"), Trait.ALONG_AXIS),
    "attention": TensorOp(
        _attention,
        run_attention,
        ("terms", "causal", "window", "softcap", "zeros_for"),
        Trait.CONTRACTION,
        ("key_segments", "quantized"),
    ),
}


def ops_with(trait: Trait) -> frozenset[str]:
    return frozenset(name for name, entry in TENSOR_OPS.items() if trait in entry.traits)


POINTWISE = ops_with(Trait.POINTWISE)
VIEWS = ops_with(Trait.VIEW)
SOURCES = ops_with(Trait.SOURCE)
IN_PLACE = ops_with(Trait.IN_PLACE)
UNDOABLE = ops_with(Trait.UNDOABLE)
ALONG_AXIS = ops_with(Trait.ALONG_AXIS)
CONTRACTIONS = ops_with(Trait.CONTRACTION)


def concrete(type: TensorType, sizes: Mapping[Symbol, int]) -> TensorType:
    return TensorType(tuple(dims.evaluate(dim, sizes) for dim in type.shape), type.dtype)


def concrete_attrs(op: Op, sizes: Mapping[Symbol, int]) -> Attrs:
    return map_attrs(op.attrs, lambda dim: dims.evaluate(dim, sizes))


def run_reference(op: Op, arrays: Sequence[Array], sizes: Mapping[Symbol, int]) -> Array:
    """What `op` computes, by NumPy. The result may be a view of an operand."""
    result = concrete(op.result.tensor, sizes)
    entry = TENSOR_OPS["slice" if op.name == "load" else op.name]
    with np.errstate(all="ignore"):
        return np.asarray(entry.reference(arrays, concrete_attrs(op, sizes), result), result.dtype)
