"""What every kind of kernel has."""

from collections.abc import Sequence

from ....scheduler.ir import dims
from ....scheduler.ir.dims import Dim
from ....scheduler.ir.indexing import Index, iteration_space, long_axes
from ....scheduler.ir.program import Block, Op, Value
from ..wgsl.elements import Elements

ELEMENT_WORK = 32
"""Moving one element through memory takes about as long as so many of a matmul's operations."""


class Kernel:
    """Plans one executable as it is made, and then writes its body.

    The body runs once for each thread. It can use `workgroup`, which counts within its launch.
    """

    threads = 128
    phases: Sequence[Dim]
    """The items of one launch, for each run of the kernel. An item is a workgroup, unless rows are
    shared."""
    workspace: Dim = 0
    """The bytes of its last binding, in which one phase leaves results for the next."""
    shared_rows = 0
    """If a workgroup takes so many rows from any launches, its items are rows."""
    column_tiles = 1
    """How many workgroups each such set of rows has."""
    atomic: Sequence[Value] = ()
    """The bindings on which it uses atomic operations."""
    half_weight: Value | None = None
    """The binding, if any, that it wants as `halved` makes it."""

    def __init__(self, body: Block) -> None:
        self.body, self.store = body, body.ops[-1]
        sizes = (each.tensor.size for each in (self.store.operands[1], *self._reduced()))
        self.work = dims.total(sizes) * ELEMENT_WORK
        """An estimate of its time, in floating-point operations of a matmul."""

    def _reduced(self) -> list[Value]:
        return [op.operands[0] for op in self.body.ops if op.name == "reduce"]

    def write(self, elements: Elements, workgroup: Dim) -> None:
        raise NotImplementedError

    def own_item(self, elements: Elements, workgroup: Dim, count: Dim) -> tuple[Dim, list[str]]:
        """Which of `count` things the thread takes, and the conditions for there to be one."""
        shader, item = elements.shader, workgroup * self.threads + elements.thread
        shader.extents.add(count + self.threads)
        number = shader.number(item)
        return shader.bind(number, count), [f"{number} < {shader.number(count)}"]

    def write_epilogue(self, elements: Elements, contraction: Op, index: Index, value: str) -> None:
        """Store what follows from the element of a contraction's result at `index`."""
        space, order = iteration_space(self.body)
        positions = (position for position, _ in long_axes(index, contraction.result.shape))
        aligned = [0 if size == 1 else next(positions) for size in space.shape]
        with elements.shader.when():  # What depends on the value must not move above it.
            elements.given[contraction.result] = elements.shader.let(value)
            elements.write(self.store, tuple(aligned[axis] for axis in order))


def is_at_most(size: Dim, bound: int) -> bool:
    return dims.nonnegative(bound - size)
