"""Finds the launches of a workgroup of attention that read a block of keys from the same memory.

Forks of a stream do, for the prefix that they have in common. Their queries then go through the
block as the rows of one GEMM, which reads and transposes it once for all.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum

from ...codegen.assembly import Register
from ..gemm.arguments import RUN_WORDS
from ..gemm.driver import Range, Segment
from ..passes.attention import SHARING_LAUNCHES
from .scratch import ROWS


class _Reader(IntEnum):
    """The words of a record for one launch."""

    LAUNCH = 0
    QUERIES = 1
    MOST_QUERIES = 2
    """How many a workgroup has room for."""
    IDENTITY = 3
    """`_IDENTITY_WORDS` words, which are equal only for the same block."""


_IDENTITY_WORDS = 9
_RECORD_WORDS = _Reader.IDENTITY + _IDENTITY_WORDS
_TABLE = ROWS + 8 * 5 * RUN_WORDS
"""After the tables of rows that attention has."""
assert SHARING_LAUNCHES * _RECORD_WORDS <= RUN_WORDS and SHARING_LAUNCHES < 64


class BlockReaders:
    """A set of them is a word with a bit for each."""

    def __init__(self, scratch: Register) -> None:
        self._code, self._table = scratch.code, scratch + _TABLE
        self._count, self._waiting = self._code.variable(0), self._code.variable(0)

    def add(self, launch: Register) -> Register:
        """Gives its record. A launch that is added alone needs no more than this."""
        number = self._count.get()
        self._count.set(number + 1)
        self._waiting.set(self._waiting.get() | number.like(1) << number)
        self._record(number)[_Reader.LAUNCH] = launch
        return self._record(number)

    def add_reader(
        self,
        launch: Register,
        queries: Register,
        most_queries: Register,
        matrix: Register,
        block: Range,
        operands: Sequence[Sequence[Segment]],
    ) -> None:
        """`operands` are the keys and the values of the `matrix`."""
        record = self.add(launch)
        record[_Reader.QUERIES], record[_Reader.MOST_QUERIES] = queries, most_queries
        places = (word for each in operands for word in _place_of(block, each, record))
        for number, word in enumerate((matrix, *block, *places)):
            record[_Reader.IDENTITY + number] = word

    @contextmanager
    def each_set(self) -> Iterator[tuple[Register, Register]]:
        """A launch, and the set of those that share its block. It is the first of them."""
        code = self._code
        with code.repeat() as leave_if:
            leave_if((waiting := self._waiting.get()).equals(0))
            first = self._record(code.call("llvm.cttz.i64", "i64", waiting, code.constant(1, "i1")))
            members = code.variable(waiting & -waiting)
            queries = code.variable(first[_Reader.QUERIES])
            with code.each_bit(waiting & (waiting - 1)) as number:
                other = self._record(number)
                ours, theirs = (
                    r.word(_Reader.IDENTITY).load("i64", _IDENTITY_WORDS) for r in (first, other)
                )
                total = queries.get() + other[_Reader.QUERIES]
                fits = total <= first[_Reader.MOST_QUERIES]
                with code.when(ours.differs(theirs).bits().equals(0) & fits):
                    members.set(members.get() | number.like(1) << number)
                    queries.set(total)
            self._waiting.set(waiting ^ members.get())
            yield first[_Reader.LAUNCH], members.get()

    @contextmanager
    def each_launch(self, members: Register) -> Iterator[Register]:
        with self._code.each_bit(members) as number:
            yield self._record(number)[_Reader.LAUNCH]

    def _record(self, number: Register) -> Register:
        return self._table.word(number * _RECORD_WORDS)


def _place_of(block: Range, segments: Sequence[Segment], unique: Register) -> list[Register]:
    """Where the block's lines begin, their pitch and their size. A block that is in several
    segments is said to begin at a `unique` address.
    """
    (start, stop), place = block, [unique, unique, segments[0].nbytes]
    for first, pitch, length, _ in segments:
        is_within = (start >= 0) & (stop <= length)
        place[0] = is_within.select(first + start * pitch, place[0])
        place[1] = is_within.select(pitch, place[1])
        start, stop = start - length, stop - length
    return place
