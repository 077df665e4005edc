"""The two products of attention for a few queries, as when a decoder takes one token.

Packing keys and values would cost more than multiplying them, so they are read where they lie.
"""

from typing import NamedTuple

from ....scheduler.ir import dims
from ....scheduler.ir.indexing import Index, stride_of, through_casts, under_casts
from ....scheduler.ir.program import DType, Value
from ...codegen.arithmetic import kind_of
from ...codegen.assembly import Register
from ...codegen.elements import Elements
from ...codegen.scopes import CACHE_LINE
from .kernel import Range

FEW_QUERIES = 8
MAX_VECTORS = 16
"""How many registers one query, or its result, may fill."""
KEYS_AHEAD = 32
PAGE_AHEAD = 64
"""One line is fetched so many keys further still, to have the address of its page translated."""


def lies_in_rows(matrix: Value, axis: int, vector_width: int) -> bool:
    """Whether the rows that `axis` counts are evenly spaced, and each is some whole vectors."""
    size = matrix.shape[-3 - axis]
    if not isinstance(size, int) or size % vector_width or size > MAX_VECTORS * vector_width:
        return False
    along, across = (stride_of(matrix, each, through_casts) for each in (-3 - axis, axis))
    is_stored = under_casts(matrix).made_by("load") is not None
    return size > 0 and is_stored and along == 1 and across is not None


class Rows(NamedTuple):
    """The keys or the values of one head, each of `length` elements."""

    first: Register
    pitch: Register
    total: Register
    length: int
    dtype: DType

    @classmethod
    def of(cls, elements: Elements, matrix: Value, batch: Index, axis: int) -> "Rows":
        """`axis` is the one that counts them, -1 or -2."""
        binding, at = through_casts(matrix, (*batch[: len(matrix.shape) - 2], 0, 0))
        pitch = stride_of(matrix, axis, through_casts)
        assert pitch is not None
        return cls(
            elements.address(binding, at),
            elements.number(pitch * binding.dtype.itemsize),
            elements.number(matrix.shape[axis]),
            dims.evaluate(matrix.shape[-3 - axis], {}),
            binding.dtype,
        )

    def vectors(self, number: Register, width: int) -> list[Register]:
        places = (self.at(number) + n * self.dtype.itemsize for n in range(0, self.length, width))
        return [each.load(kind_of(self.dtype), width).convert("fpext", "float") for each in places]

    def at(self, number: Register) -> Register:
        return self.first + number * self.pitch

    def fetch(self, start: Register, count: Register | int) -> None:
        code = self.first.code
        self.at((self.total - 1).min(start + PAGE_AHEAD)).prefetch()
        with code.loop(start, self.total.min(start + count)) as number:
            for line in range(0, self.length * self.dtype.itemsize, CACHE_LINE):
                (self.at(number) + line).prefetch()


def _turn_to_fetch(height: Register, width: int) -> Register:
    """How many rows each query fetches ahead. All at once would stall until most had come."""
    return (height + (width - 1)) // height.max(1)


def write_scores(
    keys: Rows, block: Range, queries: Register, scores: Register, height: Register, width: int
) -> None:
    """`queries` and `scores` are tables with the address of each of `height` rows."""
    code, offsets = height.code, range(0, 4 * keys.length, 4 * width)
    each = _turn_to_fetch(height, width)
    with code.loop(*block, width) as first:
        numbers = [(first + number).min(block[1] - 1) for number in range(width)]
        with code.loop(0, height) as row:
            keys.fetch(first + KEYS_AHEAD + row * each, each)
            query = [(queries[row] + offset).load("float", width) for offset in offsets]
            products = []
            for number in numbers:
                key = keys.vectors(number, width)
                total = query[0] * key[0]
                for left, right in zip(query[1:], key[1:], strict=True):
                    total = left.intrinsic("fmuladd", right, total)
                products.append(total)
            (scores[row] + (first - block[0]) * 4).store(_sums_of(products))


def _sums_of(vectors: list[Register]) -> Register:
    """A vector with the sum of each of these. There are as many as each has elements."""
    both = range(2 * len(vectors))
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [a.shuffle(b, both[::2]) + a.shuffle(b, both[1::2]) for a, b in pairs]
    return vectors[0]


def write_mixing(
    values: Rows,
    block: Range,
    shares: Register,
    results: Register,
    pitch: int,
    height: Register,
    width: int,
) -> None:
    """Add to each row of `results` the values of `block`, times the row that `shares` lists."""
    code, offsets = height.code, range(0, 4 * values.length, 4 * width)
    each = _turn_to_fetch(height, width)
    with code.loop(*block, width) as first, code.loop(0, height) as row:
        values.fetch(first + KEYS_AHEAD + row * each, each)
        totals = [code.variable(code.constant(0, "float", width)) for _ in offsets]
        with code.loop(first, (first + width).min(block[1])) as key:
            share = (shares[row] + (key - block[0]) * 4).load("float")
            for total, value in zip(totals, values.vectors(key, width), strict=True):
                total.set(value.intrinsic("fmuladd", share, total.get()))
        for total, offset in zip(totals, offsets, strict=True):
            place = results + row * pitch + offset
            place.store(total.get() + first.equals(0).select(0.0, place.load("float", width)))
