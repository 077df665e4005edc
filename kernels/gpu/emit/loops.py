"""Kernels of elementwise code, reductions, gathers, concats, pools and depthwise convolutions.

A result is seen as rows and columns. A row goes to one thread, or to a *team*, which is a whole
workgroup: its threads share the row's reductions, and then its columns.
"""

from ....scheduler.ir import dims
from ....scheduler.ir.dims import Dim, ceildiv, maximum, minimum
from ....scheduler.ir.indexing import (
    delinearize,
    iteration_space,
    last_long_axis,
    reduced_lengths,
    symbols_in,
    trace_indices,
    variables,
)
from ....scheduler.ir.ops import CONTRACTIONS
from ....scheduler.ir.program import Block, Op
from ..wgsl.elements import Elements
from .kernel import Kernel, is_at_most

SHORT = 32
"""Fewer terms or columns than this would leave most of a team idle."""
MIN_COLUMNS = 4096
"""Teams that share a row each repeat its reductions, so each takes at least so many columns."""
LIGHT_ROWS = 4
"""A thread takes this many rows that have no loop, to repay finding its launch."""


class Loops(Kernel):
    def __init__(self, body: Block) -> None:
        super().__init__(body)
        space, self._order = iteration_space(body)
        index = variables("i", space.shape)
        needed = trace_indices(body, [space], index)
        reductions = [op for op in body.ops if op.name == "reduce" and op.result in needed]
        of_rows = [op for op in reductions if symbols_in(needed[op.result][0]) != symbols_in(index)]
        split = (last_long_axis(space.shape) or 0) if of_rows else len(index)
        self._outer, self._inner = space.shape[:split], space.shape[split:]
        self._rows, self._columns = dims.product(self._outer), dims.product(self._inner)
        if of_rows:
            lengths = [self._columns, *map(_length, of_rows)]
            self._is_team = not all(is_at_most(each, SHORT) for each in lengths)
        else:
            self._is_team = any(map(_suits_a_team, reductions))
        if self._is_team:
            self._block = maximum(dims.total(map(_length, of_rows)), MIN_COLUMNS)
            self._blocks = ceildiv(self._columns, self._block) if of_rows else 1
            self.phases = [self._rows * self._blocks]
        else:
            is_light = not any(op.name in ("reduce", "descend", *CONTRACTIONS) for op in body.ops)
            self._block = self.threads * (LIGHT_ROWS if is_light else 1)
            self.phases = [ceildiv(self._rows, self._block) * minimum(self._columns, 1)]

    def write(self, elements: Elements, workgroup: Dim) -> None:
        shader, elements.is_team = elements.shader, self._is_team

        def share(count: Dim, first: Dim) -> tuple[Dim, Dim, int, Dim]:
            stop = minimum(first + self._block, count)
            return stop, first + elements.thread, self.threads, count

        if self._is_team:
            row, block = delinearize(workgroup, (self._rows, self._blocks))
            with shader.loop(*share(self._columns, block * self._block)) as column:
                self._write_element(elements, row, column)
        else:
            with shader.loop(*share(self._rows, workgroup * self._block)) as row:
                if self._columns == 1:
                    self._write_element(elements, row, 0)
                else:
                    with shader.loop(self._columns) as column:
                        self._write_element(elements, row, column)

    def _write_element(self, elements: Elements, row: Dim, column: Dim) -> None:
        index = (*delinearize(row, self._outer), *delinearize(column, self._inner))
        elements.write(self.store, tuple(index[axis] for axis in self._order))


def _length(reduction: Op) -> Dim:
    return dims.product(reduced_lengths(reduction).values())


def _suits_a_team(reduction: Op) -> bool:
    """Down the columns of a wide matrix, threads with a column each read memory in order."""
    axes, shape = reduction.attrs["axes"], reduction.operands[0].shape
    columns = dims.product(shape[max(axes, default=0) + 1 :])
    return not is_at_most(_length(reduction), SHORT) and is_at_most(columns, SHORT)
