"""Kernels that loop over rows and columns: fused elementwise code and reductions."""

from ....scheduler.ir import dims
from ....scheduler.ir.indexing import (
    Index,
    is_horizontal,
    iteration_space,
    linearize,
    symbols_in,
    trace_indices,
    variables,
)
from ....scheduler.ir.program import Function, Op, Value
from ...codegen.assembly import Register
from ...codegen.elements import Elements
from ..passes.distribute import loop_index

READ_AHEAD = 2048
"""A CPU's own prefetcher stops at the end of each page."""
FEW_COLUMNS = 4
"""Up to this many go one by one, which is faster than a mostly empty vector's masks and gathers."""


def block_range(
    elements: Elements, executable: Function, axis: int, group: Register, extent: dims.Dim
) -> tuple[Register, Register]:
    """The part of `extent` that belongs to workgroup number `group` along an axis of the grid."""
    size = elements.number(executable.attrs["block"][axis])
    return group * size, ((group + 1) * size).min(elements.number(extent))


def workgroup_ids(elements: Elements, executable: Function, unit: Register) -> list[Register]:
    ids = []
    for count in reversed(executable.attrs["workgroups"][1:]):
        ids.append(unit % elements.number(count))
        unit = unit // elements.number(count)
    return [unit, *reversed(ids)]


def write_loops(elements: Elements, executable: Function, unit: Register) -> None:
    shape, split = iteration_space(executable.body)[0].shape, executable.attrs["split"]
    elements.read_ahead = READ_AHEAD
    row_group, column_group = workgroup_ids(elements, executable, unit)
    rows = block_range(elements, executable, 0, row_group, dims.product(shape[:split]))
    columns = block_range(elements, executable, 1, column_group, dims.product(shape[split:]))
    write_rows(elements, executable, *rows, columns)


def write_rows(
    elements: Elements,
    executable: Function,
    top: Register,
    bottom: Register,
    part: tuple[Register, Register] | None = None,
) -> None:
    """Compute some rows: all of their columns, or those in the range `part`."""
    body, split = executable.body, executable.attrs["split"]
    space, _ = iteration_space(body)
    shape, store = space.shape, body.ops[-1]
    rows, columns = dims.product(shape[:split]), dims.product(shape[split:])
    plan = _Plan(executable)
    few = isinstance(columns, int) and columns <= FEW_COLUMNS
    vector_width = elements.vector_width if plan.vectorises and not few else 0
    whole = vector_width > 0 and dims.divide_exactly(columns, vector_width) is not None
    first, stop = part or (elements.code.constant(0), elements.number(columns))

    with elements.loop(top, bottom, rows) as row:
        stash = plan.stash and _Stash(elements, store, *plan.stash)
        start = loop_index(shape, split, row, 0)
        for op, at in plan.per_row:
            elements.element(op.result, plan.instantiate(at, start))
        for column in elements.vector_loop(first, stop, columns, vector_width, whole):
            index = loop_index(shape, split, row, column)
            if stash:
                stash.only = index
            elements.write(store, index, elements.element(space, index))


class _Plan:
    """How the reductions of an executable relate to its loops."""

    def __init__(self, executable: Function) -> None:
        body, split = executable.body, executable.attrs["split"]
        store = body.ops[-1]
        space = store.operands[1]
        self._index = index = variables("i", space.shape)
        inner = symbols_in(index[split:])
        needed = trace_indices(body, store.operands[1:], index)
        uses = [(op, at) for op in body.ops if op.name == "reduce" for at in needed[op.result]]
        self.per_row = [(op, at) for op, at in uses if not inner & symbols_in(at)]
        # A reduction along memory wants the vectors for itself.
        self.vectorises = not any(is_horizontal(op) and inner & symbols_in(at) for op, at in uses)
        if store.name == "store.scatter" and split not in store.attrs["axes"]:
            self.vectorises = False

        self.stash: tuple[Op, Value] | None = None
        if store.name == "store" and store.operands[0].type == space.type:
            for op, at in self.per_row:
                (source,) = op.operands
                fits = source.type == space.type and op.attrs["axes"] == (split,)
                reused = index in needed[source] and at[:split] == index[:split]
                if fits and reused and source.op is not None and source.op.name != "load":
                    self.stash = (op, source)

    def instantiate(self, at: Index, index: Index) -> Index:
        """`at`, which is in terms of the plan's own variables, for the element at `index`."""
        values = {
            s: new for old, new in zip(self._index, index, strict=True) for s in dims.symbols(old)
        }
        return tuple(dims.substitute(dim, values) for dim in at)


class _Stash:
    """Parks what a reduction takes in, in the row of the output, for the last pass to read back."""

    def __init__(self, elements: Elements, store: Op, reduction: Op, value: Value) -> None:
        self.only: Index | None = None
        """The element that is about to be overwritten. No other is safe to read."""
        self._elements, self._value = elements, value
        self._base = elements.bases[store.operands[0]]
        elements.on_reduce[reduction] = self._park
        elements.sources[value] = self._fetch

    def _park(self, index: Index, element: Register) -> None:
        value = self._value
        self._elements.store(self._base, linearize(index, value.shape), value.dtype, element)

    def _fetch(self, index: Index) -> Register | None:
        if index != self.only:
            return None
        value = self._value
        return self._elements.load(self._base, linearize(index, value.shape), value.dtype)
