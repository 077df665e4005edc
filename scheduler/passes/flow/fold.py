"""Folds constants, simplifies chains of views, and merges operations that repeat."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from ....support.parameter_files import is_parameter
from ...ir import dims
from ...ir.dims import Dim, Shape
from ...ir.encodings import stored_half
from ...ir.indexing import reshape_groups, under_views, window_index
from ...ir.ops import CONTRACTIONS, POINTWISE, TENSOR_OPS, VIEWS, Attrs, run_reference
from ...ir.places import OutOfRange
from ...ir.program import (
    CONTROL,
    INDEX,
    Array,
    Block,
    Function,
    Op,
    Program,
    TensorType,
    Value,
    resolve,
    symbols_of,
)
from ...ir.rewriting import may_fold

MAX_GROWTH = 1024
"""A fold may make a constant larger than its operands only up to this many elements."""
MAX_SPREAD = 1 << 20
"""Nor may it go through more elements than this of a splat or a broadcast."""
MAX_PRODUCTS = 1 << 34


def fold(program: Program) -> None:
    for function in program.routines():
        fold_function(function)


def fold_function(function: Function) -> None:
    _Folder().block(function.body)


def scalar_of(value: Value) -> Array | None:
    """The element that `value` repeats, if it is known to hold only one."""
    op = value.made_by("splat", "constant")
    if op is None or op.attrs["value"].size != 1:
        return None
    scalar: Array = op.attrs["value"].reshape(())
    return scalar


def _identity(attr: Any) -> Hashable:
    if not isinstance(attr, np.ndarray):
        return (isinstance(attr, bool), attr)
    if is_parameter(attr):
        return attr.dtype, attr.shape, attr.strides, attr.ctypes.data
    return (attr.dtype, attr.shape, attr.tobytes()) if attr.size <= MAX_GROWTH else id(attr)


class _Folder:
    def __init__(self) -> None:
        self._replacements: dict[Value, Value] = {}
        self._known: ChainMap[Hashable, Op] = ChainMap()
        self._ops: list[Op] = []
        self._location = ""

    def block(self, block: Block) -> None:
        outer, self._ops = self._ops, []
        self._known = self._known.new_child()
        for op in block.ops:
            op.operands = [resolve(operand, self._replacements) for operand in op.operands]
            if op.name in TENSOR_OPS:
                self._location = op.location
                if (result := self._add(op)) is not op.result:
                    self._replacements[op.result] = result
            elif op.name != "require" or self._is_news(op):
                for region in op.regions if op.name in CONTROL else ():
                    self.block(region)
                self._ops.append(op)
        block.ops, self._ops = self._ops, outer
        self._known = self._known.parents

    def _is_news(self, op: Op) -> bool:
        value, relation = op.attrs["value"], op.attrs["relation"]
        if value == 0 or (relation == ">=" and dims.nonnegative(value)):
            return False
        return self._known.setdefault((value, relation), op) is op

    def make(self, name: str, operands: list[Value], type: TensorType, **attrs: Any) -> Value:
        return self._add(Op(name, operands, [type], attrs, location=self._location))

    def _add(self, op: Op) -> Value:
        for rule in (_fold_constants, _widen_last, _REWRITES.get(op.name), _sink_transposes):
            if rule is not None and (result := rule(self, op)) is not None:
                return result
        attrs = tuple((key, _identity(attr)) for key, attr in op.attrs.items())
        known = self._known.setdefault((op.name, *op.operands, op.result.type, attrs), op)
        if known is op:
            self._ops.append(op)
        return known.result


def _under_broadcast(value: Value) -> Value:
    """A broadcast of a constant stays a view, so as to take no memory, until it meets another."""
    op = value.made_by("broadcast")
    return value if op is None or symbols_of([op]) else op.operands[0]


def _evaluate(op: Op) -> Array:
    return run_reference(op, [_evaluate(v.op) for v in op.operands if v.op is not None], {})


def _fold_constants(folder: _Folder, op: Op) -> Value | None:
    type = op.result.tensor
    bases = [_under_broadcast(operand).made_by("constant", "splat") for operand in op.operands]
    if not bases or None in bases:
        return None
    scalars = [scalar_of(operand) for operand in op.operands]
    uniform = [scalar for scalar in scalars if scalar is not None]
    if len(uniform) == len(scalars):
        if op.name in VIEWS:
            return folder.make("splat", [], type, value=uniform[0])
        if op.name in POINTWISE:
            element = Op(op.name, (), [TensorType((), type.dtype)])
            return folder.make("splat", [], type, value=run_reference(element, uniform, {}))
    if op.name == "broadcast" or symbols_of([op]):
        return None
    if any(is_parameter(base.attrs["value"]) for base in bases if base is not None):
        return _view_of_parameter(folder, op)
    stored = sum(base.attrs["value"].size for base in bases if base is not None)
    assert isinstance(type.size, int)
    read = [dims.evaluate(operand.tensor.size, {}) for operand in op.operands]
    if type.size > max(stored, MAX_GROWTH) or max(read) > max(stored, MAX_SPREAD):
        return None
    if op.name in CONTRACTIONS and read[0] * dims.evaluate(type.shape[-1], {}) > MAX_PRODUCTS:
        return None
    try:
        return folder.make("constant", [], type, value=_evaluate(op))
    except OutOfRange:
        return None  # It raises if and when it runs.


def _view_of_parameter(folder: _Folder, op: Op) -> Value | None:
    if op.name not in VIEWS or (constant := op.operands[0].made_by("constant")) is None:
        return None
    view = _evaluate(op)
    is_folded = may_fold(constant.attrs["value"], view)
    return folder.make("constant", [], op.result.tensor, value=view) if is_folded else None


def _widen_last(folder: _Folder, op: Op) -> Value | None:
    """Pick from a weight of 16 bits before it is widened, so that no call widens all of it."""
    if op.name not in ("gather", "reshape", "slice", "transpose"):
        return None
    wide, *indices = op.operands
    if wide.op is None or (half := stored_half(wide)) is None:
        return None
    type = TensorType(op.result.shape, half.dtype)
    picked = folder.make(op.name, [half, *indices], type, **op.attrs)
    return folder.make(wide.op.name, [picked], op.result.tensor)


def _unchanged(folder: _Folder, op: Op) -> Value | None:
    return op.operands[0] if op.operands[0].type == op.result.type else None


def _reshape(folder: _Folder, op: Op) -> Value | None:
    if (inner := op.operands[0].made_by("reshape")) is not None:
        return folder.make("reshape", inner.operands, op.result.tensor)
    return _unchanged(folder, op) or _reshape_under_transpose(folder, op)


def _reshape_under_transpose(folder: _Folder, op: Op) -> Value | None:
    """If the axes that it merges are neighbours in memory too, the transpose can sink further."""
    if (inner := op.operands[0].made_by("transpose")) is None:
        return None
    (source,), shape, axes = inner.operands, op.result.shape, inner.attrs["axes"]
    long = [axis for axis, size in enumerate(source.shape) if size != 1]
    ranks: dict[int, int] = {}
    for old, new in reshape_groups(inner.result.shape, shape):
        places = [long.index(axes[axis]) for axis in old]
        if not places or not new or places != list(range(places[0], places[0] + len(places))):
            return None
        ranks.update(dict.fromkeys(new, places[0]))
    # Axes of size 1 stay where they are.
    moved = iter(sorted(ranks, key=ranks.__getitem__))
    order = [next(moved) if axis in ranks else axis for axis in range(len(shape))]
    plain = folder.make(
        "reshape", [source], TensorType(tuple(shape[a] for a in order), source.dtype)
    )
    back = tuple(map(order.index, range(len(shape))))
    return folder.make("transpose", [plain], op.result.tensor, axes=back)


def _transpose(folder: _Folder, op: Op) -> Value | None:
    axes = op.attrs["axes"]
    if (inner := op.operands[0].made_by("transpose")) is not None:
        combined = tuple(inner.attrs["axes"][axis] for axis in axes)
        return folder.make("transpose", inner.operands, op.result.tensor, axes=combined)
    return op.operands[0] if list(axes) == sorted(axes) else None


def _under_transpose(folder: _Folder, view: Op) -> Value | None:
    """A slice or a broadcast of a transpose as a transpose of one, which can sink further."""
    inner = view.operands[0].made_by("transpose")
    if inner is None or "dropped" in view.attrs:
        return None
    axes = inner.attrs["axes"]

    def restored(items: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(items[axes.index(axis)] for axis in range(len(axes)))

    type = TensorType(restored(view.result.shape), view.result.dtype)
    attrs = {key: restored(attr) for key, attr in view.attrs.items()}
    plain = folder.make(view.name, inner.operands, type, **attrs)
    return folder.make("transpose", [plain], view.result.tensor, axes=axes)


def _broadcast(folder: _Folder, op: Op) -> Value | None:
    return _unchanged(folder, op) or _under_transpose(folder, op)


def _is_spread(value: Value) -> bool:
    """Whether `value` repeats a smaller tensor, so that its layout hardly matters."""
    source = value.made_by("transpose")
    op = (value if source is None else source.operands[0]).made_by("broadcast", "splat")
    if op is None or op.name == "splat":
        return op is not None
    # Between sizes that are not known to be equal there is a broadcast too, which repeats nothing.
    sizes = zip(op.operands[0].shape, op.result.shape, strict=True)
    return any(old == 1 and new != 1 for old, new in sizes)


def _sink_transposes(folder: _Folder, op: Op) -> Value | None:
    """Compute in the layout that the operands have in memory, and transpose the result."""
    if op.name not in POINTWISE and op.name != "concat":
        return None
    sources = [operand.made_by("transpose") for operand in op.operands if not _is_spread(operand)]
    orders = {None if source is None else source.attrs["axes"] for source in sources}
    if len(orders) != 1 or (axes := orders.pop()) is None:
        return None
    back = tuple(axes.index(axis) for axis in range(len(axes)))

    def restored(value: Value) -> TensorType:
        return TensorType(tuple(value.shape[axis] for axis in back), value.dtype)

    operands = [folder.make("transpose", [v], restored(v), axes=back) for v in op.operands]
    attrs = {"axis": axes[op.attrs["axis"]]} if op.name == "concat" else op.attrs
    inner = folder.make(op.name, operands, restored(op.result), **attrs)
    return folder.make("transpose", [inner], op.result.tensor, axes=axes)


def _reduce(folder: _Folder, op: Op) -> Value | None:
    """Reduce in the layout that the operand has in memory, and transpose the result."""
    if (inner := op.operands[0].made_by("transpose")) is None:
        return None
    order, (source,) = inner.attrs["axes"], inner.operands
    axes = tuple(sorted(order[axis] for axis in op.attrs["axes"]))
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(source.shape))
    type = TensorType(shape, source.dtype)
    reduced = folder.make("reduce", [source], type, axes=axes, combine=op.attrs["combine"])
    return folder.make("transpose", [reduced], op.result.tensor, axes=order)


def nested_window(outer: Op, inner: Op) -> dict[str, Any]:
    """The attributes of one box that names the same elements as `inner` does within `outer`."""
    kept = [a for a in range(len(outer.attrs["steps"])) if a not in outer.attrs.get("dropped", ())]
    steps = list(outer.attrs["steps"])
    for axis, step in zip(kept, inner.attrs["steps"], strict=True):
        steps[axis] *= step
    attrs: dict[str, Any] = {"starts": window_index(outer, inner.attrs["starts"])}
    attrs["steps"] = tuple(steps)
    dropped = (*outer.attrs.get("dropped", ()), *(kept[a] for a in inner.attrs.get("dropped", ())))
    return attrs | ({"dropped": tuple(sorted(dropped))} if dropped else {})


def _is_whole(op: Op, part: Value) -> bool:
    plain = set(op.attrs["starts"]) <= {0} and set(op.attrs["steps"]) <= {1}
    return plain and part.type == op.operands[0].type


def _same_window(left: Attrs, right: Attrs) -> bool:
    return all(left.get(key) == right.get(key) for key in ("starts", "steps", "dropped"))


def _cuts_out(view: Op, update: Op) -> bool:
    """Whether the slice `view` is just what `update` replaces."""
    target, window = update.operands[0], update.attrs
    if (outer := target.made_by("slice")) is not None:  # Then `view` has been folded through it.
        target, window = outer.operands[0], nested_window(outer, update)
    alike = view.operands[0] is target and view.result.type == update.operands[1].type
    return alike and _same_window(view.attrs, window)


def _is_ordering(value: Value) -> bool:
    return under_views(value).made_by("sort", "argsort") is not None


def _slice(folder: _Folder, op: Op) -> Value | None:
    source = op.operands[0]
    if (outer := source.made_by("slice")) is not None:
        return folder.make("slice", outer.operands, op.result.tensor, **nested_window(outer, op))
    if (pointwise := source.made_by(*POINTWISE)) and any(map(_is_ordering, pointwise.operands)):
        # With the slice next to the sort, a backend can see that only a few elements are wanted.
        parts = [
            folder.make("slice", [each], TensorType(op.result.shape, each.dtype), **op.attrs)
            for each in pointwise.operands
        ]
        return folder.make(pointwise.name, parts, op.result.tensor, **pointwise.attrs)
    update = source.made_by("update")
    if (
        update
        and _same_window(update.attrs, op.attrs)
        and update.operands[1].type == op.result.type
    ):
        return update.operands[1]
    return source if _is_whole(op, op.result) else _under_transpose(folder, op)


def _update(folder: _Folder, op: Op) -> Value | None:
    target, patch = op.operands
    if _is_whole(op, patch):
        return patch
    earlier = target.made_by("update")
    if (
        earlier is not None
        and _same_window(earlier.attrs, op.attrs)
        and earlier.operands[1].type == patch.type
    ):
        return folder.make("update", [earlier.operands[0], patch], target.tensor, **op.attrs)
    # A write through a view: the view is cut out, updated, and put back where it came from.
    inner = patch.made_by("update", "scatter")
    view = inner.operands[0].made_by("slice") if inner is not None else None
    if inner is None or view is None or not _cuts_out(view, op):
        return None
    if inner.name == "scatter":
        return _scatter_through(folder, op, inner)
    attrs = nested_window(op, inner)
    return folder.make("update", [target, inner.operands[1]], target.tensor, **attrs)


def _scatter_through(folder: _Folder, update: Op, scatter: Op) -> Value | None:
    """One scatter into the whole, in place of one into a window that is cut out and put back."""
    target, (window, patch, *lookups) = update.operands[0], scatter.operands
    type = TensorType(patch.shape, INDEX)

    def spread(value: Value, shape: Shape) -> Value:
        return folder.make(
            "broadcast", [folder.make("reshape", [value], TensorType(shape, INDEX))], type
        )

    def number(size: Dim) -> Value:
        if isinstance(size, int):
            return folder.make("splat", [], type, value=np.array(size, INDEX))
        return spread(
            folder.make("size", [], TensorType((), INDEX), value=size), (1,) * len(patch.shape)
        )

    dropped = update.attrs.get("dropped", ())
    kept = iter(zip(window.shape, scatter.attrs["axes"], strict=True))
    indices, axes = [], []
    spans = zip(target.shape, update.attrs["starts"], update.attrs["steps"], strict=True)
    for position, (size, start, step) in enumerate(spans):
        count, axis = (None, -1) if position in dropped else next(kept)
        whole = (start, count, step) == (0, size, 1)
        axes.append(axis if whole else -1)
        if count is None:
            indices.append(number(start))
        elif axis < 0 and not whole:
            return None  # The index has to be checked against the window's own bounds.
        elif axis < 0:
            indices.append(lookups.pop(0))
        elif not whole:
            counting = folder.make("iota", [], TensorType((count,), INDEX))
            laid = spread(
                counting, tuple(count if a == axis else 1 for a in range(len(patch.shape)))
            )
            strided = folder.make("multiply", [laid, number(step)], type)
            indices.append(folder.make("add", [strided, number(start)], type))
    attrs = scatter.attrs | {"axes": tuple(axes)}
    return folder.make("scatter", [target, patch, *indices], target.tensor, **attrs)


def _power(folder: _Folder, op: Op) -> Value | None:
    base, type = op.operands[0], op.result.tensor
    exponent = scalar_of(op.operands[1])
    if exponent is None or exponent.item() not in (1, 2, 3, 4):
        return None
    result = base
    for _ in range(int(exponent) - 1):
        result = folder.make("multiply", [result, base], type)
    return result


def _concat(folder: _Folder, op: Op) -> Value | None:
    pieces = [piece for piece in op.operands if piece.shape[op.attrs["axis"]] != 0]
    if len(pieces) <= 1:
        return (pieces or op.operands)[0]
    if len(pieces) < len(op.operands):
        return folder.make("concat", pieces, op.result.tensor, **op.attrs)
    return None


_REWRITES: dict[str, Callable[[_Folder, Op], Value | None]] = {
    "broadcast": _broadcast,
    "cast": _unchanged,
    "reshape": _reshape,
    "transpose": _transpose,
    "slice": _slice,
    "update": _update,
    "power": _power,
    "reduce": _reduce,
    "concat": _concat,
}
