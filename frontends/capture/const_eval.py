"""What can be known on the host about the contents of small tensors, such as shapes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...scheduler.ir import dims
from ...scheduler.ir.dims import Dim, Expr
from ...scheduler.ir.ops import TENSOR_OPS, VIEWS, run_reference
from ...scheduler.ir.places import OutOfRange
from ...scheduler.ir.program import Array, Handle, Op, Value
from .builder import add_op, current, refuse
from .shaping import piece, retype

MAX_ELEMENTS = 256

_ARITHMETIC: dict[str, Callable[..., Dim | None]] = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "negative": lambda a: -a,
    "absolute": lambda a: dims.maximum(a, -a),
    "maximum": dims.maximum,
    "minimum": dims.minimum,
    "floor_divide": lambda a, b: dims.floordiv(a, b) if dims.nonnegative(b) and b != 0 else None,
    "remainder": lambda a, b: dims.mod(a, b) if dims.nonnegative(b) and b != 0 else None,
    "fmod": lambda a, b: (
        dims.mod(a, b) if dims.nonnegative(a) and dims.nonnegative(b - 1) else None
    ),
    "equal": lambda a, b: True if a == b else False if _apart(a, b) else None,
    "not_equal": lambda a, b: False if a == b else True if _apart(a, b) else None,
    "less": lambda a, b: _decide(b - a - 1),
    "less_equal": lambda a, b: _decide(b - a),
    "where": lambda condition, a, b: a if condition else b,
    "cast": lambda a: a,
    "clone": lambda a: a,
}


def _apart(left: Dim, right: Dim) -> bool:
    return dims.nonnegative(left - right - 1) or dims.nonnegative(right - left - 1)


def _decide(value: Dim) -> bool | None:
    return True if dims.nonnegative(value) else False if dims.nonnegative(-1 - value) else None


def _is_small(value: Value) -> bool:
    fixed = all(isinstance(size, int) for size in value.shape)
    return fixed and dims.evaluate(value.tensor.size, {}) <= MAX_ELEMENTS


def _is_index(value: Value) -> bool:
    """Whether its arithmetic can be done on unbounded integers."""
    return value.dtype.kind == "i" and value.dtype.itemsize >= 4


def contents(value: Value) -> Array | None:
    """The elements of `value`, if known: numbers, or an array of objects if some are symbolic."""
    found = current().known
    stack = [value]
    while stack:
        top = stack[-1]
        if top in found:
            stack.pop()
            continue
        op = top.op if top.op is not None and top.op.name in TENSOR_OPS else None
        if (
            op is not None
            and op.name != "constant"
            and not all(map(_is_small, (top, *op.operands)))
        ):
            op = None
        operands = op.operands if op is not None else []
        if missing := [operand for operand in operands if operand not in found]:
            stack += missing
            continue
        found[stack.pop()] = None if op is None else _apply(op, [found[v] for v in operands])
    return found[value]


def _ask(value: Value, depth: int = 8) -> Array:
    """Like `contents`, but what only the device will know becomes symbols, which a call waits for.

    It reads as little as it can: `position + 1` is the symbol for `position`, plus 1.
    """
    scopes = current().scopes
    if (known := contents(value)) is not None:
        return known
    for scope in scopes:
        if value in scope.asked:
            return scope.asked[value]
    op, result = value.op, None
    simple = op is not None and op.name in (*VIEWS, "concat", "add", "subtract", "cast", "clone")
    if (
        op is not None
        and simple
        and depth
        and all(_is_small(v) and _is_index(v) for v in op.operands)
    ):
        result = _apply(op, [_ask(operand, depth - 1) for operand in op.operands])
    if result is None:
        count = dims.evaluate(value.tensor.size, {})
        flat = retype(value, (count,))
        parts = [_bind(value if count == 1 else piece(flat, 0, at, 1)) for at in range(count)]
        result = _objects(parts, value.shape)
    scopes[-1].asked[value] = result
    return result


def _bind(element: Value) -> Dim:
    if element.dtype.kind != "i":
        return host_count(element)
    item, namer = add_op("item", [element], [Handle.SCALAR]), current().namer
    above, below = namer.fresh("value"), namer.fresh("deficit")
    add_op("bind", item.results, binds=(above, below))
    return above - below


def host_count(count: Value) -> Dim:
    """A symbol for an integer that is not negative, which the host waits for."""
    item, name = add_op("item", [count], [Handle.SCALAR]), current().namer.fresh("count")
    add_op("bind", item.results, binds=(name,))
    return name


def _objects(items: Sequence[Any], shape: Any) -> Array:
    array = np.empty(len(items), object)
    array[:] = items
    return array.reshape(shape)


def _apply(op: Op, operands: Sequence[Array | None]) -> Array | None:
    arrays = [array for array in operands if array is not None]
    type = op.result.tensor
    if len(arrays) < len(operands) or op.name == "empty":
        return None
    if op.name == "size":
        return _settle(_objects([op.attrs["value"]], ()), op)
    if any(isinstance(start, Expr) for start in op.attrs.get("starts", ())):
        return None
    try:
        if all(array.dtype != object for array in arrays):
            return run_reference(op, arrays, {})
        numeric = [array.dtype != object for array in arrays]
        if op.name in (*VIEWS, "concat") or (op.name == "gather" and all(numeric[1:])):
            count = 1 if op.name == "gather" else len(arrays)
            arrays[:count] = [array.astype(object) for array in arrays[:count]]
            moved = TENSOR_OPS[op.name].reference(arrays, op.attrs, type)
            return _settle(moved if isinstance(moved, np.ndarray) else _objects([moved], ()), op)
    except OutOfRange:
        return None
    if op.name == "reduce" and op.attrs["combine"] in ("add", "multiply"):
        reduce = getattr(np, op.attrs["combine"]).reduce
        return _settle(np.asarray(reduce(arrays[0], op.attrs["axes"], keepdims=True), object), op)
    if op.name not in _ARITHMETIC or not (_is_index(op.result) or type.dtype.kind == "b"):
        return None
    if op.name == "cast" and type.dtype.kind == "b":
        return None
    columns = [array.ravel().tolist() for array in arrays]
    results = [_ARITHMETIC[op.name](*items) for items in zip(*columns, strict=True)]
    return (
        None
        if any(item is None for item in results)
        else _settle(_objects(results, type.shape), op)
    )


def _settle(array: Array, op: Op) -> Array | None:
    """`array` as plain numbers, if it has no symbols left."""
    if any(isinstance(item, Expr) for item in array.flat):
        return array
    try:
        return array.astype(op.result.dtype)
    except OverflowError:
        return None


def sizes_in(value: Value) -> list[Dim]:
    """The elements of a small integer tensor, as sizes."""
    if value.dtype.kind not in "iu" or not _is_small(value):
        raise refuse(f"sizes must be a fixed, small number of integers, but got {value.type}")
    return list(_ask(value).ravel().tolist())
