"""Turning squares of elements round in registers, for operands that lie column by column."""

from collections.abc import Callable
from typing import NamedTuple

from ....scheduler.ir import dims
from ....scheduler.ir.dims import Dim
from ...codegen.assembly import Register, bits_of
from ...codegen.scopes import Scopes
from .scratch import SQUARE


class Span(NamedTuple):
    """A part of an axis of `size` elements."""

    start: Register
    stop: Register
    size: Dim


def copy_transposed(
    scopes: Scopes,
    read: Callable[[Dim, Dim], Register],
    rows: Span,
    columns: Span,
    side: int,
    place: Callable[[Register, Register], Register],
    whole: bool = False,
) -> None:
    """Store at `place(row, column)` vectors along the rows, though `read` has them along columns.

    It writes whole squares of `side` elements each way, which start where the spans do. `whole`
    promises that the rows fill them.
    """
    code, square = scopes.code, scopes.scratch + SQUARE
    whole |= dims.divide_exactly(rows.size, side) is not None
    with code.loop(columns.start, columns.stop, side) as first, scopes.nested():
        for row in scopes.vector_loop(*rows, side, whole):

            def column(offset: Register | int, row: Dim = row) -> Register:
                position = scopes.bind((first + offset).min(columns.stop - 1), columns.size)
                return read(row, position).widen(side)

            vector = scopes.vector_of(dims.symbols(row))
            if vector is not None and vector.mask is None:
                vectors = [column(offset) for offset in range(side)]
            else:  # Masked loads take more code, and come only at the edge.
                with code.loop(0, side) as offset, scopes.nested():
                    loaded = column(offset)
                    (square + offset * (8 * side)).store(loaded)
                vectors = [(square + n * 8 * side).load(loaded.kind, side) for n in range(side)]
            for number, turned in enumerate(_transpose(vectors)):
                place(scopes.number(row, first_only=True) + number, first).store(turned)


def _transpose(vectors: list[Register]) -> list[Register]:
    count, half = len(vectors), len(vectors) // 2
    if count * bits_of(vectors[0].kind) <= 128:
        # Interleaving two short vectors is one instruction on every CPU.
        orders = [[at + n // 2 + n % 2 * count for n in range(count)] for at in (0, half)]
        for _ in range(count.bit_length() - 1):
            pairs = zip(vectors[:half], vectors[half:], strict=True)
            vectors = [first.shuffle(second, order) for first, second in pairs for order in orders]
        return vectors
    # Swap the two blocks off the diagonal, and then do the same within ever smaller blocks.
    for size in (count >> shift for shift in range(1, count.bit_length())):
        upper = [n + count - size if n & size else n for n in range(count)]
        lower = [n + count if n & size else n + size for n in range(count)]
        vectors = [
            vectors[n & ~size].shuffle(vectors[n | size], lower if n & size else upper)
            for n in range(count)
        ]
    return vectors
