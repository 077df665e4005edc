"""Kernels that go along one axis in order: running totals, and sorting."""

from collections.abc import Callable

from ....scheduler.ir import dims
from ....scheduler.ir.dims import Dim
from ....scheduler.ir.elementwise import identity
from ....scheduler.ir.indexing import Index, delinearize, linearize
from ....scheduler.ir.program import INDEX, Function, Op
from ...codegen.arithmetic import apply, kind_of
from ...codegen.assembly import Register
from ...codegen.elements import Elements
from .loops import block_range

Line = Callable[[Dim], Index]
"""From a position along the axis to the index of that element."""


def write_along_axis(elements: Elements, executable: Function, unit: Register) -> None:
    store = executable.body.ops[-1]
    op = store.operands[1].op
    assert op is not None
    shape, axis = op.result.shape, op.attrs["axis"]
    others = (*shape[:axis], *shape[axis + 1 :])
    rows = dims.product(others)
    with elements.loop(*block_range(elements, executable, 0, unit, rows), rows) as row:
        at = delinearize(row, others)
        LOWERINGS[op.name](elements, op, store, lambda position: (*at[:axis], position, *at[axis:]))


def _accumulate(elements: Elements, op: Op, store: Op, line: Line) -> None:
    combine, dtype, length = op.attrs["combine"], op.result.dtype, op.result.shape[op.attrs["axis"]]
    code = elements.code
    total = code.variable(code.constant(identity(combine, dtype).item(), kind_of(dtype)))
    with elements.loop(0, elements.number(length), length) as position:
        total.set(
            apply(combine, dtype, [total.get(), elements.element(op.operands[0], line(position))])
        )
        elements.write(store, line(position), total.get())


def _argsort(elements: Elements, op: Op, store: Op, line: Line) -> None:
    """Heapsort in the output. Ties go by position, which makes it stable; NaN goes last."""
    code, (source,) = elements.code, op.operands
    length = op.result.shape[op.attrs["axis"]]
    count, base = elements.number(length), elements.bases[store.operands[0]]

    def offset(position: Register) -> Dim:
        return linearize(line(elements.bind(position, length)), op.result.shape)

    def get(position: Register) -> Register:
        return elements.load(base, offset(position), INDEX)

    def put(position: Register, value: Register) -> None:
        elements.store(base, offset(position), INDEX, value)

    def precedes(left: Register, right: Register) -> Register:
        a, b = (elements.element(source, line(elements.bind(at, length))) for at in (left, right))
        less, more = (
            apply("less", source.dtype, [x, y]) | (x.equals(x) & y.differs(y))
            for x, y in ((a, b), (b, a))
        )
        return less | (~more & (left < right))

    with code.loop(0, count) as position, elements.nested():
        put(position, position)
    # The first steps build the heap; each later one moves its top to the end.
    with code.loop(0, count // 2 + count - 1) as step, elements.nested():
        building = step < count // 2
        size = building.select(count, count // 2 + count - 1 - step)
        hole = code.variable(building.select(count // 2 - 1 - step, 0))
        moving = get(building.select(hole.get(), size))
        with code.when(~building), elements.nested():
            put(size, get(code.constant(0)))
        with code.repeat() as leave_if, elements.nested():
            left = hole.get() * 2 + 1
            leave_if(left >= size)
            right = (left + 1).min(size - 1)
            child = precedes(get(left), get(right)).select(right, left)
            leave_if(~precedes(moving, get(child)))
            put(hole.get(), get(child))
            hole.set(child)
        put(hole.get(), moving)


LOWERINGS = {"accumulate": _accumulate, "argsort": _argsort}
