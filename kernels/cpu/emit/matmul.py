"""Matmul kernels. They multiply into a lane's scratch memory, and run the epilogue from there."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ....scheduler.ir import dims
from ....scheduler.ir.dims import Dim
from ....scheduler.ir.indexing import (
    Index,
    contiguous_axes,
    delinearize,
    find,
    iteration_space,
    linearize,
    long_axes,
    through_views,
    variables,
)
from ....scheduler.ir.program import Function
from ...codegen.arithmetic import kind_of
from ...codegen.assembly import Code, Register
from ...codegen.elements import Elements
from ...codegen.launch_args import PASSING_BYTES, SCRATCH_BYTES, Argument
from ...codegen.scopes import Guard
from ...codegen.target import Target
from ..passes.distribute import MAX_BYTE_DEPTH, MAX_COLUMNS, MAX_ROWS, ROW_TILE
from .loops import block_range, workgroup_ids
from .tiles import strip_for

DEPTH_BLOCK = 256
"""How many lines of a right operand that is not a weight are packed at a time."""
WEIGHT_BLOCK = 128 << 10
"""The most bytes of a weight in one pass of the tiles. As many again are on their way, and both
must stay in the second level of the cache."""

# Where things are in scratch memory, sized for 8-byte elements. It begins with a spare cache line.
ROWS = 64
_SQUARE = ROWS + 8 * MAX_ROWS
_STRIP = _SQUARE + 8 * 16 * 16
SUMS = _STRIP + 8 * 48 * DEPTH_BLOCK
assert SUMS % 64 == 0 and SUMS + 8 * MAX_ROWS * MAX_COLUMNS <= SCRATCH_BYTES - 2 * PASSING_BYTES
# A packed matmul is never part of a chain, so it can use the chain's places.
_WIDENED = SCRATCH_BYTES - 2 * PASSING_BYTES
assert 2 * ROW_TILE * 2 * MAX_BYTE_DEPTH <= 2 * PASSING_BYTES


@contextmanager
def each_launch(
    launches: Register, starts: Register, first: Register, stop: Register
) -> Iterator[tuple[Register, Register, Register, Register]]:
    """Each launch with units in a block: its range of them, and the place there of its unit 0."""
    code = launches.code
    number = code.variable(0)
    with code.repeat() as leave_if:
        slot = number.get()
        start = starts[slot]
        leave_if(start >= stop)
        low, high = first.max(start) - start, stop.min(starts[slot + 1]) - start
        with code.when(low < high):
            yield launches[slot], low, high, start - first
        number.set(slot + 1)


class Matmul:
    def __init__(
        self,
        code: Code,
        executable: Function,
        target: Target,
        arguments: Register,
        scratch: Register,
    ) -> None:
        op = find(executable.body, "matmul")
        assert op is not None
        self._code, self._executable, self._target = code, executable, target
        self._arguments, self._scratch = arguments, scratch
        self._left, self._right = op.operands
        self._result, self._is_packed = op.result, bool(op.attrs.get("packed"))
        self._size = op.result.dtype.itemsize
        self.strip = strip_for(executable.attrs["panel"], self._right.dtype, target)
        self._width = self.strip.width
        self._pitch: int = executable.attrs["block"][-1]
        self._leading, self._columns = op.result.shape[:-1], op.result.shape[-1]
        self._summed = self._left.shape[len(self._leading) :]

    def write_packed(
        self,
        elements_of: Callable[[Register], Elements],
        launches: Register,
        starts: Register,
        first: Register,
        stop: Register,
        column_group: Register,
    ) -> None:
        """Rows `first` to `stop`, perhaps of many launches, times one block of a weight."""
        depth = self._right.shape[0]
        assert isinstance(depth, int) and isinstance(self._columns, int)

        with each_launch(launches, starts, first, stop) as (launch, low, high, place):
            self._list_rows(elements_of(launch), low, high, place)
        if self.strip.dtype != self._right.dtype:
            self._widen_rows(stop - first, depth)
        left = column_group * self._pitch
        right = (left + self._pitch).min(self._columns)
        self._multiply_by_weight(elements_of(launches[0]), stop - first, left, right)
        with each_launch(launches, starts, first, stop) as (launch, low, high, place):
            self._finish(elements_of(launch), low, high, place, left, right)

    def _multiply_by_weight(
        self, elements: Elements, count: Register, left: Register, right: Register
    ) -> None:
        """The left operand is read in runs, which are as far apart in one row as in any other."""
        code, size = self._code, self._size
        lines = dims.evaluate(self._right.shape[0], {}) * self.strip.dtype.itemsize // size
        most = WEIGHT_BLOCK // self.strip.line_bytes
        outer = self._summed[: len(self._summed) - contiguous_axes(self._left, len(self._summed))]
        length, runs = lines // max(dims.evaluate(dims.product(outer), {}), 1), 1
        if outer and length * dims.evaluate(outer[-1], {}) <= most:
            outer, runs = outer[:-1], dims.evaluate(outer[-1], {})  # The tiles go along this axis.
        gap = elements.number(self._distance((*[0] * len(outer), 1)) if runs > 1 else 0)
        pieces = max(-(-length // most), 1)
        piece, sheets = max(-(-length // (8 * pieces)) * 8, 1), dims.product(outer)
        with (
            code.loop(left, right, self._width) as column,
            elements.loop(0, elements.number(sheets), sheets) as sheet,
        ):
            skip = elements.number(self._distance(delinearize(sheet, outer)))
            before = elements.number(sheet * (runs * length))
            with code.loop(0, max(length, 1), piece) as start:
                offset = column * lines + (before + start) * self._width
                strip = self._arguments[Argument.PACKED] + offset * size
                depth = (-start + length).min(piece)
                reading = (skip + start) * size, runs, gap * size, strip, depth
                self._multiply(count, reading, before + start, column, left, right)

    def _widen_rows(self, count: Register, depth: int) -> None:
        """Replace each listed row of bytes by a copy in 16 bits."""
        code, listed, vector_width = (
            self._code,
            self._scratch + ROWS,
            self._target.vector_bytes // 2,
        )
        whole = depth - depth % vector_width
        with code.loop(0, count) as slot:
            row, copy = listed[slot], self._scratch + _WIDENED + slot * (2 * depth)
            for start, stop, step in ((0, whole, vector_width), (whole, depth, 4)):
                with code.loop(start, stop, step) as k:
                    (copy + k * 2).store((row + k).load("i8", step).convert("zext", "i16"))
            listed[slot] = copy

    def _distance(self, summed: Index) -> Dim:
        """How many elements into a row of the left operand an index of its first summed axes is."""
        rank, origin = len(self._leading), (0,) * len(self._left.shape)
        base, start = through_views(self._left, origin)
        _, at = through_views(self._left, (*origin[:rank], *summed, *origin[rank + len(summed) :]))
        return linearize(at, base.shape) - linearize(start, base.shape)

    def write_batched(self, elements: Elements, unit: Register) -> None:
        executable = self._executable
        *batch, height = self._leading
        ids = workgroup_ids(elements, executable, unit)
        rows = block_range(elements, executable, 1, ids[1], height)
        columns = block_range(elements, executable, 2, ids[2], self._columns)
        count = dims.product(batch)
        with elements.loop(*block_range(elements, executable, 0, ids[0], count), count) as matrix:
            self.write_block(elements, delinearize(matrix, batch), *rows, *columns)

    def write_block(
        self,
        elements: Elements,
        batch: Index,
        top: Register,
        bottom: Register,
        left: Register,
        right: Register,
    ) -> None:
        """One block of one product whose right operand is not a weight."""
        code, depth = self._code, elements.number(self._left.shape[-1])
        self._list_rows(elements, top, bottom, -top, batch)
        with (
            code.loop(left, right, self._width) as column,
            code.loop(0, depth.max(1), DEPTH_BLOCK) as start,
            elements.nested(),
        ):
            stop = (start + DEPTH_BLOCK).min(depth)
            self._pack(elements, batch, start, stop, column, (column + self._width).min(right))
            reading = start * self._size, 1, 0, self._scratch + _STRIP, stop - start
            self._multiply(bottom - top, reading, start, column, left, right)
        with code.when(top < bottom), elements.nested():
            self._finish(elements, top, bottom, -top, left, right, batch)

    @contextmanager
    def _each_row(
        self, elements: Elements, low: Register, high: Register, place: Register, batch: Index
    ) -> Iterator[tuple[Index, Register]]:
        """The index of each row, and its place in the block."""
        shape = self._leading[len(batch) :]
        with elements.loop(low, high, dims.product(shape)) as row:
            yield (*batch, *delinearize(row, shape)), elements.number(row) + place

    def _list_rows(
        self, elements: Elements, low: Register, high: Register, place: Register, batch: Index = ()
    ) -> None:
        with self._each_row(elements, low, high, place, batch) as (row, slot):
            (self._scratch + ROWS)[slot] = elements.address(
                self._left, (*row, *[0] * len(self._summed))
            )

    def _multiply(
        self,
        count: Register,
        reading: tuple[Register | int, ...],
        done: Register,
        column: Register,
        left: Register,
        right: Register,
    ) -> None:
        """Add more lines to the sums of one strip, of which `done` are in already.

        `reading` is the `skip, runs, gap, strip, depth` of `write_multiply`.
        """
        size, scratch = self._size, self._scratch
        sums = scratch + SUMS + (column - left) * size
        results = (right - column).min(self._width), sums, self._pitch * size, done
        operands = scratch + ROWS, count, *reading
        self._code.call(self.strip.symbol, "i64", *operands, *results, int(self._is_packed))

    def _finish(
        self,
        elements: Elements,
        low: Register,
        high: Register,
        place: Register,
        left: Register,
        right: Register,
        batch: Index = (),
    ) -> None:
        """Run the epilogue on some rows of the block, and store them."""
        result = self._result
        origin = self._scratch + SUMS + (place * self._pitch - left) * self._size

        def product(index: Index) -> Register:
            row = linearize(index[len(batch) : -1], self._leading[len(batch) :])
            return elements.load(origin, row * self._pitch + index[-1], result.dtype)

        elements.sources[result] = product
        # With one element to a block no loop variable holds the epilogue here, so a guard does.
        lone = set(result.shape[len(batch) :]) == {1}
        guard = (elements.bind(self._code.constant(0)),) * lone
        with self._each_row(elements, low, high, place, batch) as (row, _):
            self._finish_row(elements, row, left, right, guard)

    def _finish_row(
        self, elements: Elements, row: Index, left: Register, right: Register, guard: Guard = ()
    ) -> None:
        body, vector_width = self._executable.body, elements.vector_width
        space, order = iteration_space(body)
        whole = dims.divide_exactly(self._columns, vector_width) is not None
        for column in elements.vector_loop(left, right, self._columns, vector_width, whole):
            positions = (at for at, _ in long_axes((*row, column), self._result.shape))
            index = tuple(0 if size == 1 else next(positions) for size in space.shape)
            value = elements.element(space, index, guard)
            elements.write(body.ops[-1], tuple(index[axis] for axis in order), value)

    def _pack(
        self,
        elements: Elements,
        batch: Index,
        start: Register,
        stop: Register,
        left: Register,
        right: Register,
    ) -> None:
        """Copy lines `start` to `stop` of some columns of the right operand into the strip."""
        code, operand, size = self._code, self._right, self._size
        depth, batch = operand.shape[-2], batch[: len(operand.shape) - 2]
        vector_width, kind = self._target.vector_bytes // size, kind_of(operand.dtype)
        strip = self._scratch + _STRIP

        def read(k: Dim, column: Dim) -> Register:
            return elements.element(operand, (*batch, k, column)).widen(vector_width)

        def place(k: Register, column: Register) -> Register:
            return strip + ((k - start) * self._width + column - left) * size

        if not self._is_transposed():
            whole = dims.divide_exactly(self._columns, vector_width) is not None
            with elements.loop(start, stop, depth) as k:
                for column in elements.vector_loop(left, right, self._columns, vector_width, whole):
                    place(elements.number(k), elements.number(column, True)).store(read(k, column))
            return

        square, line = self._scratch + _SQUARE, vector_width * size
        whole = dims.divide_exactly(depth, vector_width) is not None
        with code.loop(left, right, vector_width) as first, elements.nested():
            for k in elements.vector_loop(start, stop, depth, vector_width, whole):
                with code.loop(0, vector_width) as offset, elements.nested():
                    column = elements.bind((first + offset).min(right - 1), self._columns)
                    (square + offset * line).store(read(k, column))
                vectors = _transpose(
                    [(square + n * line).load(kind, vector_width) for n in range(vector_width)]
                )
                for number, vector in enumerate(vectors):
                    place(elements.number(k, True) + number, first).store(vector)

    def _is_transposed(self) -> bool:
        """Whether the right operand lies in memory column by column."""
        index = variables("i", self._right.shape)
        base, at = through_views(self._right, index)
        k = dims.as_symbol(index[-2])
        return k is not None and dims.stride_in(linearize(at, base.shape), k) == 1


def _transpose(vectors: list[Register]) -> list[Register]:
    """Interleaving the two halves of a square log2(n) times transposes it."""
    count = len(vectors)
    half = count // 2
    orders = [[s + n // 2 + count * (n % 2) for n in range(count)] for s in (0, half)]
    for _ in range(count.bit_length() - 1):
        vectors = [vectors[n].shuffle(vectors[n + half], o) for n in range(half) for o in orders]
    return vectors
