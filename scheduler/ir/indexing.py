"""Which elements of its operands one element of a result is computed from."""

from collections.abc import Iterator, Sequence

from . import dims
from .attention import attention_operands
from .dims import Dim, Shape, Symbol
from .ops import CONTRACTIONS, VIEWS
from .program import Block, Op, Value

Index = tuple[Dim, ...]


def variables(prefix: str, shape: Shape) -> Index:
    """An index that ranges over `shape`. The names start with "#", which no size's name may."""
    return tuple(
        0 if size == 1 else dims.symbol(f"#{prefix}{axis}", size) for axis, size in enumerate(shape)
    )


def symbols_in(index: Sequence[Dim]) -> frozenset[Symbol]:
    return frozenset().union(*map(dims.symbols, index))


def linearize(index: Sequence[Dim], shape: Sequence[Dim]) -> Dim:
    offset: Dim = 0
    for position, size in zip(index, shape, strict=True):
        offset = offset * size + position
    return offset


def delinearize(offset: Dim, shape: Sequence[Dim]) -> Index:
    index: list[Dim] = [0] * len(shape)
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    for axis in reversed(axes[1:]):
        quotient = dims.floordiv(offset, shape[axis])
        index[axis], offset = offset - quotient * shape[axis], quotient
    if axes:
        index[axes[0]] = offset
    return tuple(index)


def reshape_groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes, leaving out those of size 1, that hold the same elements."""
    left = [axis for axis, size in enumerate(old) if size != 1]
    right = [axis for axis, size in enumerate(new) if size != 1]
    groups = []
    while left and right:
        products = {dims.product(new[a] for a in right[:n]): n for n in range(len(right), 0, -1)}
        for count in range(1, len(left) + 1):
            if (other := products.get(dims.product(old[a] for a in left[:count]))) is not None:
                break
        else:
            break
        groups.append((left[:count], right[:other]))
        left, right = left[count:], right[other:]
    return [*groups, (left, right)] if left or right else groups


def merges_axes(op: Op) -> bool:
    """Whether `op` is a reshape whose index into its operand needs a division."""
    return op.name == "reshape" and any(
        len(old) > 1 for old, _ in reshape_groups(op.operands[0].shape, op.result.shape)
    )


def is_view(op: Op) -> bool:
    """Whether `op` can be folded into the addresses that its users read, at no cost."""
    return op.name in VIEWS and not merges_axes(op)


def window_index(op: Op, index: Index) -> Index:
    """The index into the whole, for an index into the box that a slice, load or store names."""
    inner = list(index)
    for axis in op.attrs.get("dropped", ()):
        inner.insert(axis, 0)
    spans = zip(op.attrs["starts"], op.attrs["steps"], inner, strict=True)
    return tuple(start + step * position for start, step, position in spans)


def view_index(op: Op, index: Index) -> Index:
    """The index into the operand of a view, or a load, for an index into its result."""
    old, new = op.operands[0].shape, op.result.shape
    if op.name in ("slice", "load"):
        return window_index(op, index)
    if op.name == "transpose":
        return tuple(index[op.attrs["axes"].index(axis)] for axis in range(len(index)))
    if op.name == "unfold":
        axis = op.attrs["axis"]
        position = index[axis] * op.attrs["step"] + index[axis + 1] * op.attrs["dilation"]
        return (*index[:axis], position, *index[axis + 2 :])
    if op.name == "broadcast":
        return tuple(
            position if size == wide or dims.one_together(size, wide) else position * _moves(size)
            for position, size, wide in zip(index, old, new, strict=True)
        )
    source: list[Dim] = [0] * len(old)
    for left, right in reshape_groups(old, new):
        offset = linearize([index[axis] for axis in right], [new[axis] for axis in right])
        for axis, position in zip(left, delinearize(offset, [old[a] for a in left]), strict=True):
            source[axis] = position
    return tuple(source)


def _moves(size: Dim) -> Dim:
    """0 for an axis of size 1, which is stretched, and 1 for a longer one."""
    return dims.minimum(size - 1, 1)


def through_views(value: Value, index: Index) -> tuple[Value, Index]:
    """The value under a chain of views, and the index into it."""
    while (op := value.op) is not None and (is_view(op) or op.name == "load"):
        value, index = op.operands[0], view_index(op, index)
    return value, index


def reduced_lengths(op: Op) -> dict[int, Dim]:
    """For each axis of a reduction, how many elements along it go into one result at most."""
    axes = op.attrs["axes"]
    whole = [op.operands[0].shape[axis] for axis in axes]
    return dict(zip(axes, op.attrs.get("chunks", whole), strict=True))


def operand_indices(op: Op, index: Index, prefix: str) -> Iterator[tuple[Value, Index]]:
    """Each operand, and where it is read. Variables for what `op` ranges over get `prefix`."""
    operands = op.operands
    if op.name in VIEWS or op.name == "load":
        yield operands[0], view_index(op, index)
    elif op.name == "concat":
        axis = op.attrs["axis"]
        start: Dim = 0
        for operand in operands:
            yield operand, (*index[:axis], index[axis] - start, *index[axis + 1 :])
            start = start + operand.shape[axis]
    elif op.name == "gather":
        # A position that is looked up varies with whatever the lookup varies with.
        chosen = iter(operands[1:])
        table = []
        for axis in op.attrs["axes"]:
            if axis >= 0:
                table.append(index[axis])
            else:
                lookup = dims.total(through_views(next(chosen), index)[1])
                table.append(dims.Apply("max", lookup, 0).dim)
        yield operands[0], tuple(table)
        yield from ((operand, index) for operand in operands[1:])
    elif op.name == "reduce":
        fresh = variables(prefix, operands[0].shape)
        source = list(index)
        for axis, length in reduced_lengths(op).items():
            source[axis] = index[axis] * length + fresh[axis]
        yield operands[0], tuple(source)
    elif op.name == "attention":
        given = attention_operands(operands, op.attrs)
        yield from ((each, variables(prefix, each.shape)) for each in given.matrices)
        for term in given.terms.values():
            yield term, (*index[:-1], *variables(prefix, term.shape[-1:]))
    elif op.name == "matmul":
        (inner,) = variables(prefix, operands[0].shape[-1:])
        yield operands[0], (*index[:-1], inner)
        yield operands[1], (*index[: len(operands[1].shape) - 2], inner, index[-1])
    elif op.name in ("conv", "pool"):
        yield operands[0], (index[0], *variables(prefix, operands[0].shape)[1:])
        for weight in operands[1:]:
            yield weight, (*variables(f"{prefix}w", weight.shape[:-1]), index[-1])
    elif op.name in CONTRACTIONS or op.name == "descend":
        for number, operand in enumerate(operands):
            yield operand, variables(f"{prefix}{number}_", operand.shape)
    else:
        yield from ((operand, index) for operand in operands)


def trace_indices(block: Block, roots: Sequence[Value], index: Index) -> dict[Value, list[Index]]:
    """Every index at which each value in `block` is needed, to compute `roots` at `index`."""
    needed: dict[Value, dict[Index, None]] = {root: {index: None} for root in roots}
    for number, op in reversed(list(enumerate(block.ops))):
        for result in op.results:
            for at in needed.get(result, ()):
                for operand, source in operand_indices(op, at, f"r{number}_"):
                    needed.setdefault(operand, {})[source] = None
    return {value: list(indices) for value, indices in needed.items()}


def iteration_space(body: Block) -> tuple[Value, list[int]]:
    """The value that a kernel computes element by element, and its axes in the order stored.

    A contraction makes its result in its own order, so a transpose after it folds into the store.
    """
    value = body.ops[-1].operands[1]
    order = list(range(len(value.shape)))
    if value.op is not None and value.op.name == "transpose" and find(body, *CONTRACTIONS):
        return value.op.operands[0], list(value.op.attrs["axes"])
    return value, order


def stride_of(view: Value, axis: int) -> Dim | None:
    """How many elements apart in memory the neighbours along an axis are, if that is regular."""
    index = variables("i", view.shape)
    base, at = through_views(view, index)
    name = dims.as_symbol(index[axis])
    return 1 if name is None else dims.stride_in(linearize(at, base.shape), name)


def find(body: Block, *names: str) -> Op | None:
    return next((op for op in body.ops if op.name in names), None)


def long_axes(index: Sequence[Dim], shape: Shape) -> list[tuple[Dim, Dim]]:
    return [(position, size) for position, size in zip(index, shape, strict=True) if size != 1]


def last_long_axis(shape: Shape) -> int | None:
    return max((axis for axis, size in enumerate(shape) if size != 1), default=None)


def is_horizontal(op: Op) -> bool:
    """Whether `op` reduces along its operand's innermost axis, which is where vectors lie."""
    return op.name == "reduce" and last_long_axis(op.operands[0].shape) in op.attrs["axes"]


def under_casts(value: Value) -> Value:
    """The value under a chain of views and casts."""
    while (cast := (value := under_views(value)).made_by("cast")) is not None:
        value = cast.operands[0]
    return value


def under_views(value: Value) -> Value:
    while value.op is not None and value.op.name in VIEWS:
        value = value.op.operands[0]
    return value
