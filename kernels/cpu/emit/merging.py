"""A merge sort of signed integers, which takes a vector at each step through a bitonic network."""

from collections.abc import Sequence

from ...codegen.assembly import Code, Register
from ...codegen.target import Target

Records = list[Register]
"""A vector of records. Those of 128 bits are two vectors: their high halves, and their low ones."""


def _shuffle(first: Records, second: Records, order: Sequence[int]) -> Records:
    return [a.shuffle(b, order) for a, b in zip(first, second, strict=True)]


def _in_order(first: Records, second: Records) -> tuple[Records, Records]:
    """The lower of each two records, and the higher."""
    if len(first) == 1:
        return [first[0].min(second[0])], [first[0].max(second[0])]
    ahead = (first[0] < second[0]) | (
        first[0].equals(second[0]) & first[1].binary("icmp ult", second[1])
    )
    pairs = list(zip(first, second, strict=True))
    return [ahead.select(a, b) for a, b in pairs], [ahead.select(b, a) for a, b in pairs]


class Merger:
    """Defines the functions for records of `size` bytes, and calls them. Counts are of records."""

    def __init__(self, code: Code, size: int, target: Target, longest: int | None) -> None:
        self._code, self.size, self.kind = code, size, f"i{8 * size}"
        self.width = 2 * target.vector_bytes // size
        while longest is not None and self.width >= max(2 * longest, 4):
            self.width //= 2
        self.highest = code.constant(2 ** (8 * size - 1) - 1, self.kind)
        """What runs are padded with."""
        for name, count, write in (("merge", 6, self._merge), ("sort", 3, self._sort)):
            with code.function(f"{name}{size}", count, inline=False) as parameters:
                write(*parameters)

    def sort(self, records: Register, spare: Register, count: Register) -> Register:
        """Sort, with as much room at `spare`, and give the one of the two that holds the result."""
        return self._code.call(f"sort{self.size}", "i64", records, spare, count)

    def merge(
        self, runs: list[tuple[Register, Register]], skip: Register, count: Register, out: Register
    ) -> None:
        """Of the merge of two runs, each a start and a count, write `count` after the first `skip`.

        It reads and writes whole vectors, so each run needs a vector's room after it.
        """
        code, size, ((a, in_a), (b, in_b)) = self._code, self.size, runs
        low, high = code.variable((skip - in_b).max(0)), code.variable(skip.min(in_a))
        with code.repeat() as leave_if:
            leave_if(low.get() >= high.get())
            middle = (low.get() + high.get()) // 2
            first, second = a + middle * size, b + (skip - 1 - middle) * size
            more = first.load(self.kind) < second.load(self.kind)
            low.set(more.select(middle + 1, low.get()))
            high.set(more.select(high.get(), middle))
        ranges = (
            a + low.get() * size,
            a + in_a * size,
            b + (skip - low.get()) * size,
            b + in_b * size,
        )
        code.call(f"merge{size}", "i64", *ranges, out, out + count * size)

    def _load(self, start: Register, end: Register) -> Records:
        """The vector at `start`, with the highest record in place of those from `end` on."""
        code, width = self._code, self.width
        left = ((end - start).min(width * self.size) // self.size).convert("trunc", "i32")
        inside = code.iota(width, "i32") < left
        if self.size < 16:
            return [inside.select(start.load(self.kind, width), self.highest)]
        words = start.load("i64", 2 * width)
        halves = (words.shuffle(words, range(first, 2 * width, 2)) for first in (1, 0))
        return [inside.select(half, top) for half, top in zip(halves, (2**63 - 1, -1), strict=True)]

    def _store(self, target: Register, records: Records) -> None:
        order = [n // 2 + n % 2 * self.width for n in range(2 * self.width)]
        target.store(records[0] if len(records) == 1 else records[1].shuffle(records[0], order))

    def _exchange(self, records: Records, flip: int) -> Records:
        """Put in order each two elements whose positions differ in the bits of `flip`."""
        count = self.width
        others = _shuffle(records, records, [n ^ flip for n in range(count)])
        order = [n if n < n ^ flip else n + count for n in range(count)]
        return _shuffle(*_in_order(records, others), order)

    def _clean(self, records: Records, length: int) -> Records:
        """Sort each `length` elements, which rise and then fall, or the reverse."""
        while length := length // 2:
            records = self._exchange(records, length)
        return records

    def _merge(self, *addresses: Register) -> None:
        code, (a, a_end, b, b_end, out, out_end) = self._code, addresses
        step = self.width * self.size
        held = list(map(code.variable, self._load(a, a_end)))
        left, right = code.variable((a + step).min(a_end)), code.variable(b)
        with code.loop(out, out_end, step) as target:
            a, b = left.get(), right.get()
            lower = a.load(self.kind) < b.load(self.kind)
            from_a = (a < a_end) & ((b >= b_end) | lower)
            start, end = from_a.select(a, b), from_a.select(a_end, b_end)
            taken, following = self._load(start, end), (start + step).min(end)
            left.set(from_a.select(following, a))
            right.set(from_a.select(b, following))
            taken = _shuffle(taken, taken, range(self.width)[::-1])
            low, high = _in_order([each.get() for each in held], taken)
            self._store(target, self._clean(low, self.width))
            for variable, value in zip(held, self._clean(high, self.width), strict=True):
                variable.set(value)

    def _sort(self, records: Register, spare: Register, count: Register) -> None:
        code, step = self._code, self.width * self.size
        used = count * self.size
        with code.loop(0, used, step) as offset:
            vector = self._load(records + offset, records + used)
            for span in (2 << shift for shift in range(self.width.bit_length() - 1)):
                vector = self._clean(self._exchange(vector, span - 1), span // 2)
            self._store(records + offset, vector)
        source, target, run = code.variable(records), code.variable(spare), code.variable(step)
        with code.repeat() as leave_if:
            base, other, length = source.get(), target.get(), run.get()
            leave_if(length >= used)
            with code.loop(0, used, length * 2) as start:
                middle, stop = (start + length).min(used), (start + length * 2).min(used)
                runs = base + start, base + middle, base + middle, base + stop
                code.call(f"merge{self.size}", "i64", *runs, other + start, other + stop)
            source.set(other)
            target.set(base)
            run.set(length * 2)
        code.give(source.get())
