"""Kernels that go along one axis: running totals and sorts."""

import numpy as np

from ....scheduler.ir import dims
from ....scheduler.ir.dims import Dim, ceildiv, maximum, minimum
from ....scheduler.ir.elementwise import identity
from ....scheduler.ir.indexing import Index, delinearize
from ....scheduler.ir.program import Block, Op
from ..launch_table import Header
from ..wgsl.elements import Elements
from ..wgsl.numbers import apply, literal, narrowed, type_of, wide
from ..wgsl.shader import Nesting
from .kernel import Kernel, is_at_most
from .loops import SHORT

RUN = 32
"""The elements that one thread scans, and those that a sort ranks before it starts to merge."""
_POSITION = np.dtype(np.int32)


class _Lines(Kernel):
    def __init__(self, body: Block, op: Op) -> None:
        super().__init__(body)
        self.op, (self.source,), self.axis = op, op.operands, op.attrs["axis"]
        shape = self.source.shape
        self.length, self._others = shape[self.axis], (*shape[: self.axis], *shape[self.axis + 1 :])
        self.lines = dims.product(self._others)

    def index(self, line: Dim, position: Dim) -> Index:
        others = delinearize(line, self._others)
        return (*others[: self.axis], position, *others[self.axis :])


class Scan(_Lines):
    """A thread takes a whole line if the lines are short or lie side by side. Otherwise the first
    phase totals each block of a line, and in the second a team starts from those totals.
    """

    threads = 64

    def __init__(self, body: Block, op: Op) -> None:
        super().__init__(body, op)
        self._combine, self._dtype = op.attrs["combine"], wide(op.result.dtype)
        columns = dims.product(self.source.shape[self.axis + 1 :])
        # A block's product may overflow where the running one does not.
        in_turn = self._combine == "multiply" and self._dtype.kind == "f"
        self._is_serial = in_turn or is_at_most(self.length, RUN) or not is_at_most(columns, SHORT)
        if self._is_serial:
            self.phases = [ceildiv(self.lines, self.threads)]
        else:
            self._blocks = ceildiv(self.length, self.threads * RUN)
            count = self.lines * self._blocks
            self.phases = [count * minimum(maximum(self._blocks - 1, 0), 1), count]
            self.workspace = count * self._dtype.itemsize

    def write(self, elements: Elements, workgroup: Dim) -> None:
        shader, dtype = elements.shader, self._dtype
        if self._is_serial:
            line, conditions = self.own_item(elements, workgroup, self.lines)
            with shader.when(*conditions):
                total = shader.var(literal(identity(self._combine, dtype), dtype))
                self._scan(elements, total, line, 0, self.length)
            return
        line, block = delinearize(workgroup, (self.lines, self._blocks))
        first = (block * self.threads + elements.thread) * RUN
        stop, totals = minimum(first + RUN, self.length), self.body.arguments[-1]

        def term(step: Dim) -> str:
            return elements.element(self.source, self.index(line, first + step))

        def earlier_block(number: Dim) -> str:
            return elements.memory.load(totals, line * self._blocks + number, dtype)

        own = elements.fold(self._combine, dtype, stop - first, term)
        elements.is_team = True
        total = elements.fold(
            self._combine, dtype, block * shader.bind(f"word({Header.PHASE})"), earlier_block
        )
        partials = elements.publish(own, dtype)
        with shader.loop(elements.thread) as other:
            self._take(elements, total, f"{partials}[{shader.number(other)}]")
        with shader.when(f"word({Header.PHASE}) == 1"):
            self._scan(elements, total, line, first, stop)
        with shader.when(f"word({Header.PHASE}) == 0", f"lane == {self.threads - 1}"):
            self._take(elements, total, own)
            elements.memory.store(totals, workgroup, dtype, total)

    def _take(self, elements: Elements, total: str, value: str) -> None:
        elements.shader.add(f"{total} = {apply(self._combine, self._dtype, [total, value])};")

    def _scan(self, elements: Elements, total: str, line: Dim, start: Dim, stop: Dim) -> None:
        with elements.shader.loop(stop, start, limit=self.length) as position:
            index = self.index(line, position)
            self._take(elements, total, elements.element(self.source, index))
            result = elements.shader.let(narrowed(total, self.source.dtype))
            elements.write(self.store, index, result)


class Sort(_Lines):
    """A stable merge sort of positions, with a thread for each element.

    In the first phase an element counts those of its run that come before it. In each later one it
    finds its place in the neighbouring run by bisection. The phase whose run is the whole line
    writes the result.
    """

    def __init__(self, body: Block, op: Op) -> None:
        super().__init__(body, op)
        count, runs = self.source.tensor.size, (RUN << n for n in range(26))
        merges = [minimum(maximum(self.length - run, 0), 1) for run in runs]
        self.phases = [ceildiv(count, self.threads) * n for n in (1, *filter(None, merges))]
        self.workspace = 2 * count * _POSITION.itemsize * merges[0]

    def write(self, elements: Elements, workgroup: Dim) -> None:
        shader, count = elements.shader, self.source.tensor.size
        item, conditions = self.own_item(elements, workgroup, count)
        line, place = delinearize(item, (self.lines, self.length))
        phase, spare = f"word({Header.PHASE})", self.body.arguments[-1]
        before = f"sorts_before_{type_of(self.source.dtype)}"

        def key(position: Dim) -> str:
            return elements.element(self.source, self.index(line, position))

        def slot(half: str, at: Dim) -> Dim:
            return dims.total([shader.bind(f"({half}) & 1") * count, line * self.length, at])

        def earlier(at: Dim) -> Dim:
            return shader.bind(elements.memory.load(spare, slot(f"{phase} + 1", at), _POSITION))

        with shader.when(*conditions):
            here, length = shader.number(place), shader.number(self.length)
            position, rank = shader.var(here), shader.var(f"{here} & {-RUN}")
            with shader.when(f"{phase} == 0"):
                own, first = key(place), shader.bind(rank)
                with shader.loop(minimum(first + RUN, self.length), first) as other:
                    is_earlier = f"{shader.number(other)} < {here}"
                    orders = f"{before}({key(other)}, {own}), !{before}({own}, {key(other)})"
                    shader.add(f"{rank} += i32(select({orders}, {is_earlier}));")
            if self.workspace != 0:
                with shader.when(f"{phase} > 0"):
                    origin, run = earlier(place), shader.let(f"{RUN}i << u32({phase} - 1)")
                    own, is_second = key(origin), shader.let(f"({here} & {run}) != 0")
                    start = shader.let(f"({here} ^ {run}) & -{run}")
                    low, high = shader.var(start), shader.var(f"min({start} + {run}, {length})")
                    with shader.block(f"while {low} < {high}", Nesting.LOOP):
                        middle = shader.let(f"{low} + (({high} - {low}) >> 1u)")
                        theirs = key(earlier(shader.bind(middle)))
                        orders = f"{before}({theirs}, {own}), !{before}({own}, {theirs})"
                        moves = f"{{ {low} = {middle} + 1; }} else {{ {high} = {middle}; }}"
                        shader.add(f"if select({orders}, {is_second}) {moves}")
                    shader.add(f"{position} = {shader.number(origin)};")
                    shader.add(f"{rank} = ({here} & ~{run}) + {low} - {start};")
            is_last = shader.let(f"(({length} - 1) >> u32({phase})) < {RUN}")
            with shader.when(is_last):
                is_sort = self.op.name == "sort"
                result = (
                    key(shader.bind(position))
                    if is_sort
                    else shader.let(f"widened_i32({position})")
                )
                elements.write(self.store, self.index(line, shader.bind(rank)), result)
            if self.workspace != 0:
                with shader.when(f"!{is_last}"):
                    at = slot(phase, shader.bind(rank))
                    elements.memory.store(spare, at, _POSITION, position)
