"""Groups tensor operations into dispatch regions, each of which becomes one kernel.

The pass goes from the last operation to the first, and tracks the index at which each region needs
each value. An operation joins the region of its users if that computes each element about once.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ...ir.attention import attention_operands
from ...ir.elementwise import ELEMENTWISE
from ...ir.indexing import (
    Index,
    is_view,
    last_long_axis,
    long_axes,
    merges_axes,
    operand_indices,
    symbols_in,
    under_views,
    variables,
)
from ...ir.ops import ALONG_AXIS, CONTRACTIONS, IN_PLACE, POINTWISE, SOURCES, TENSOR_OPS, UNDOABLE
from ...ir.program import Block, Op, Program, Value, all_host_blocks, copy_op, inputs_of

MAX_MEMBERS = 96
MAX_REPEATS = 4
"""How many different elements of one value a kernel may compute for one element of its result."""
_SCATTERS = ("scatter", "state.scatter")

StoredAxis = Callable[[Op], int | None]


def fuse(program: Program, stored_axis: StoredAxis, enabled: bool = True) -> None:
    for block in all_host_blocks(program):
        _Fusion(block, stored_axis, enabled).run()


@dataclass(eq=False)
class _Region:
    root: Op
    position: int
    space: Value
    """The value that the kernel's loops range over."""
    members: list[Op] = field(default_factory=list)
    contraction: Op | None = None
    reduces: bool = False
    reduces_per_element: bool = False

    def __post_init__(self) -> None:
        self.index = variables("i", self.space.shape)
        self.outer = symbols_in(self.index[: last_long_axis(self.space.shape) or 0])
        self.every = symbols_in(self.index)


def _written_from(write: Op) -> list[Value]:
    """The patch of an in-place write, and its indices."""
    first_index = 3 if write.name in UNDOABLE else 2
    return [write.operands[1], *write.operands[first_index:]]


def _kept_for_undo(write: Op) -> list[Value]:
    """The elements that a write to state replaces, and its indices."""
    return write.operands[2:] if write.name in UNDOABLE else []


def _read_from_memory(op: Op) -> list[Value]:
    """The operands that `op` reads many times, or anywhere."""
    if op.name == "attention":
        return attention_operands(op.operands, op.attrs).matrices
    if op.name in CONTRACTIONS:
        return op.operands
    if op.name == "gather":
        # Indices that are repeated for each row or channel, as in a resize, are computed once.
        table, *lookups = op.operands
        sizes = {lookup: under_views(lookup).tensor.size for lookup in lookups}
        return [table, *(each for each, size in sizes.items() if size not in (1, each.tensor.size))]
    return op.operands if op.name in ALONG_AXIS else []


def _keeps_rows(transpose: Op, stored_axis: int | None) -> bool:
    """Whether the rows that a contraction makes end up as rows, and not element by element."""
    result = last_long_axis(transpose.result.shape)
    return result is None or transpose.attrs["axes"][result] == stored_axis


def _is_source(op: Op) -> bool:
    return op.name in SOURCES or (op.name == "constant" and op.result.tensor.size == 1)


class _Fusion:
    def __init__(self, block: Block, stored_axis: StoredAxis, enabled: bool) -> None:
        self._block = block
        self._stored_axis = stored_axis
        self._enabled = enabled
        self._needs: dict[Value, dict[_Region, dict[Index, None]]] = {}
        self._stored: set[Value] = set()
        self._guarded: set[Value] = set()
        self._narrowed: set[Value] = set()
        self._overwritten: dict[Value, int] = {}
        self._epilogue = _epilogue_candidates(block)

    def run(self) -> None:
        kept: list[Op | _Region] = []
        for position, op in reversed(list(enumerate(self._block.ops))):
            if (item := self._place(op, position)) is not None:
                kept.append(item)
        self._block.ops = [_dispatch(i) if isinstance(i, _Region) else i for i in reversed(kept)]

    def _place(self, op: Op, position: int) -> Op | _Region | None:
        """What stays in the block for `op`: itself, a region that it ends, or nothing."""
        if op.name not in TENSOR_OPS or merges_axes(op):
            self._stored.update(inputs_of(op))
            return op
        needs = self._needs.pop(op.result, {})
        stored = op.result in self._stored
        if _is_source(op) or is_view(op):
            for region, indices in needs.items():
                if op.operands and len(region.members) >= 2 * MAX_MEMBERS:
                    stored = True
                else:
                    self._join(op, position, region, indices)
            if not stored:
                return None
        elif not stored and len(needs) == 1:
            ((region, indices),) = needs.items()
            if self._may_join(op, position, region, indices):
                self._join(op, position, region, indices)
                return None
        if op.name in ("constant", "reshape"):
            self._stored.update(op.operands)
            return op
        return self._open(op, position)

    def _open(self, op: Op, position: int) -> _Region:
        if op.name in IN_PLACE:
            region = _Region(op, position, op.operands[1])
            self._stored.update((op.operands[0], *_kept_for_undo(op)))
            self._overwritten[under_views(op.operands[0])] = position
            for operand in _written_from(op):
                self._need(operand, region, region.index)
        elif (
            op.name == "transpose"
            and op.operands[0] in self._epilogue
            and _keeps_rows(op, self._stored_axis(self._epilogue[op.operands[0]]))
        ):
            region = _Region(op, position, op.operands[0], [op])
            self._need(op.operands[0], region, region.index)
        else:
            region = _Region(op, position, op.result)
            self._join(op, position, region, {region.index: None})
        return region

    def _need(self, value: Value, region: _Region, index: Index) -> None:
        self._needs.setdefault(value, {}).setdefault(region, {})[index] = None

    def _join(self, op: Op, position: int, region: _Region, indices: dict[Index, None]) -> None:
        region.members.append(op)
        for index in indices:
            for operand, at in operand_indices(op, index, f"r{position}_"):
                self._need(operand, region, at)
            if op.name == "reduce":
                region.reduces = True
                region.reduces_per_element |= region.every <= symbols_in(index)
        if op.name in CONTRACTIONS:
            region.contraction = op
        if op.name == "concat" or (op.result in self._guarded and op is not region.root):
            self._guarded.update(op.operands)
        if op.name in ("slice", "unfold") or (
            op.result in self._narrowed and op is not region.root
        ):
            self._narrowed.update(op.operands)
        for operand in _read_from_memory(op):
            while operand.op is not None and is_view(operand.op):
                operand = operand.op.operands[0]
            if operand.op is not None and not _is_source(operand.op):
                self._stored.add(operand)

    def _may_join(self, op: Op, position: int, region: _Region, indices: dict[Index, None]) -> bool:
        if not self._enabled or len(region.members) >= MAX_MEMBERS or len(indices) > MAX_REPEATS:
            return False
        if op.attrs.get("transfer") or "chunks" in op.attrs:
            return False
        for operand in op.operands:
            # Moving a read past an in-place write would force a copy of the whole tensor.
            if position < self._overwritten.get(under_views(operand), -1) <= region.position:
                return False
        if op.name == "reduce" or op.name in CONTRACTIONS:
            if len(indices) > 1 or op.result in self._guarded or region.contraction is not None:
                return False
            if region.root.name in _SCATTERS:  # Its order is not that of rows.
                return False
            (index,) = indices
            if op.name == "reduce":
                loops = {name for name in symbols_in(index) if name.limit is not None}
                # One that ends a split reduction is too long to repeat in each workgroup.
                least = region.every if op.attrs.get("alone") else region.outer
                return least <= loops <= region.every
            aligned = long_axes(index, op.result.shape) == long_axes(
                region.index, region.space.shape
            )
            return aligned and not region.reduces
        if op.name not in POINTWISE and op.name not in ("gather", "concat"):
            return False
        if op.name == "gather" and op.result in self._narrowed:
            return False  # Every index must be checked, not only those whose rows are used.
        if region.reduces and len(indices) > 1 and op.result in self._epilogue:
            return False  # It is cheaper once, after its contraction, than in each pass over a row.
        repeated = not all(region.outer <= symbols_in(index) for index in indices)
        if op.result in self._epilogue and (repeated or op.result in self._guarded):
            return False  # Its contraction cannot follow it here, and has the operands in cache.
        loops_around = region.every if region.reduces_per_element else region.outer
        cheap = op.name not in ELEMENTWISE or ELEMENTWISE[op.name].cost == 1
        return cheap or all(loops_around <= symbols_in(index) for index in indices)


def _epilogue_candidates(block: Block) -> dict[Value, Op]:
    """The results of contractions, and what follows pointwise before any reduction, with which."""
    reduced = {op.operands[0] for op in block.ops if op.name == "reduce"}
    found: dict[Value, Op] = {}
    for op in block.ops:
        followed = [found[v] for v in op.operands if v in found and v not in reduced]
        if op.name in CONTRACTIONS:
            found[op.result] = op
        elif op.name in POINTWISE and followed:
            found[op.result] = followed[0]
    return found


def _whole(value: Value) -> dict[str, Any]:
    return {"starts": (0,) * len(value.shape), "steps": (1,) * len(value.shape)}


def _dispatch(region: _Region) -> Op:
    root, body = region.root, Block()
    operands: list[Value] = []
    inside: dict[Value, Value] = {}

    def bind(value: Value) -> Value:
        operands.append(value)
        body.arguments.append(Value(value.type))
        return body.arguments[-1]

    def read(value: Value) -> Value:
        if value in inside:
            return inside[value]
        body.ops.append(Op("load", [bind(value)], [value.type], _whole(value)))
        return body.ops[-1].result

    for member in reversed(region.members):
        sources = [read(operand) for operand in member.operands]
        copy = copy_op(member, inside)
        copy.operands = sources
        if copy.name == "constant":
            copy.name, copy.attrs = "splat", {"value": copy.attrs["value"].reshape(())}
        body.ops.append(copy)

    attrs: dict[str, Any] = {}
    if root.name in IN_PLACE:
        sources = [read(operand) for operand in _written_from(root)]
        name = "store.scatter" if root.name in _SCATTERS else "store"
        store = Op(name, [bind(root.operands[0]), *sources], (), root.attrs, location=root.location)
        target = len(operands) - 1
        for value in _kept_for_undo(root):
            bind(value)
        access = ("readwrite" if slot == target else "read" for slot in range(len(operands)))
        attrs.update(tied=(target,), access=tuple(access))
        if root.name in UNDOABLE:
            slots = tuple(range(target, len(operands)))
            attrs.update(undo=tuple(root.attrs.items()), undo_operands=slots)
    else:
        body.arguments.append(Value(root.result.type))
        store = Op("store", [body.arguments[-1], inside[root.result]], (), _whole(root.result))
        attrs.update(tied=(-1,), access=(*["read"] * len(operands), "write"))
    if root.attrs.get("transfer"):
        attrs["transfer"] = True
    body.ops.append(store)
    return Op("dispatch", operands, (), attrs, [body], root.location).adopt(root.results)


def clone_dispatch(value: Value, location: str) -> Op:
    clone = Op("clone", [value], [value.type], location=location)
    return _dispatch(_Region(clone, 0, value, [clone]))
