"""Loads, stores and transposes of vectors.

A `mask` is which of the elements exist, or None for all. A load gives the elements of `nothing` for
those that do not.
"""

from collections.abc import Sequence

from .assembly import Register, bits_of
from .sizes import ceildiv

PAGE = 4096


def _size(vector: Register) -> int:
    return bits_of(vector.kind) // 8


def _enabled(like: Register, mask: Register | None) -> Register:
    return like.code.constant(1, "i1", like.vector_width) if mask is None else mask


def _masked_load(name: str, address: Register, nothing: Register, mask: Register) -> Register:
    pointer = address.pointer()
    callee, width = f"llvm.masked.{name}.{nothing.suffix}.{pointer.suffix}", nothing.vector_width
    return address.code.call(callee, nothing.kind, pointer, mask, nothing, vector_width=width)


def _masked_store(name: str, address: Register, value: Register, mask: Register) -> None:
    pointer = address.pointer()
    callee = f"llvm.masked.{name}.{value.suffix}.{pointer.suffix}"
    address.code.call(callee, "void", value, pointer, mask)


def gather(addresses: Register, nothing: Register, mask: Register | None) -> Register:
    return _masked_load("gather", addresses, nothing, _enabled(nothing, mask))


def scatter(addresses: Register, value: Register, mask: Register | None) -> None:
    _masked_store("scatter", addresses, value, _enabled(value, mask))


def store_run(address: Register, value: Register, mask: Register | None) -> None:
    if mask is None:
        address.store(value)
    else:
        _masked_store("store", address, value, mask)


def store_first(address: Register, value: Register, count: Register) -> None:
    """Fewer elements than it has, as halves, quarters and so on.

    Short of AVX-512, a masked store takes dozens of cycles on AMD's CPUs, and others have none.
    """
    while half := value.vector_width // 2:
        low, high = (value.shuffle(value, range(at, at + half)) for at in (0, half))
        with address.code.when(is_taken := (count & half).differs(0)):
            address.store(low)
        value, address = is_taken.select(high, low), address + (count & half) * _size(value)


def store_in_turn(address: Register, vectors: Sequence[Register]) -> None:
    """The first element of each vector, then the second of each, and so on."""
    count, width = len(vectors), vectors[0].vector_width
    for start in range(0, count * width, width):
        places = [(n % count, n // count) for n in range(start, start + width)]
        (address + start * _size(vectors[0])).store(_pick(vectors, places))


def load_one_by_one(first: Register, step: Register, nothing: Register) -> Register:
    """For elements `step` bytes apart, of a size that no CPU can gather."""
    code, result = first.code, nothing
    for number in range(nothing.vector_width):
        instruction = f"insertelement {result}, {first.load(result.kind)}, i32 {number}"
        result, first = code.emit(result.kind, result.vector_width, instruction), first + step
    return result


def load_strided(
    first: Register, stride: int, nothing: Register, mask: Register | None
) -> Register:
    """Picks from whole vectors, which lie between the lowest element and the highest."""
    if stride == 1:
        return _load_run(first, nothing, mask)
    width = nothing.vector_width
    low, high = sorted((0, stride * (width - 1)))
    starts = [min(start, high + 1 - width) for start in range(low, high + 1, width)]
    vectors = []
    for start in starts:
        order = [width if at % stride else at // stride for at in range(start, start + width)]
        own = None if mask is None else mask.shuffle(mask.like(0), order)
        vectors.append(_load_run(first + start * _size(nothing), nothing, own))
    sources = [((n * stride - low) // width, n * stride) for n in range(width)]
    return _pick(vectors, [(number, at - starts[number]) for number, at in sources])


def _pick(vectors: Sequence[Register], places: Sequence[tuple[int, int]]) -> Register:
    """Each place is the number of one of `vectors`, and a position in that."""
    width = len(places)
    result = vectors[0].shuffle(vectors[0], [position for _, position in places])
    for number, vector in enumerate(vectors[1:], 1):
        order = [width + at if source == number else n for n, (source, at) in enumerate(places)]
        result = result.shuffle(vector, order)
    return result


def transpose_within(vectors: Sequence[Register]) -> list[Register]:
    """Transpose each square of as many elements as there are vectors, of up to 128 bits a side.

    Interleaving within 128 bits is one instruction on every CPU.
    """
    side, half, width = len(vectors), len(vectors) // 2, vectors[0].vector_width
    orders = [
        [n - n % side + start + n % side // 2 + n % 2 * width for n in range(width)]
        for start in (0, half)
    ]
    for _ in range(side.bit_length() - 1):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [first.shuffle(second, order) for first, second in pairs for order in orders]
    return list(vectors)


def transpose(vectors: Sequence[Register]) -> list[Register]:
    """Of a square of any size."""
    count = len(vectors)
    if count * _size(vectors[0]) <= 16:
        return transpose_within(vectors)
    # Swap the two blocks off the diagonal, and then do the same within ever smaller blocks.
    for size in (count >> shift for shift in range(1, count.bit_length())):
        upper = [n + count - size if n & size else n for n in range(count)]
        lower = [n + count if n & size else n + size for n in range(count)]
        vectors = [
            vectors[n & ~size].shuffle(vectors[n | size], lower if n & size else upper)
            for n in range(count)
        ]
    return list(vectors)


def _load_run(address: Register, nothing: Register, mask: Register | None) -> Register:
    if mask is None:
        return address.load(nothing.kind, nothing.vector_width)
    return _masked_load("load", _within_one_page(address, mask, _size(nothing)), nothing, mask)


def _within_one_page(address: Register, enabled: Register, size: int) -> Register:
    """The address of the vector at `address`, or of a copy of it if it lies across two pages.

    A masked load never faults. But one that reaches into a page which is not mapped, even with only
    elements that are masked off, takes hundreds of cycles on most CPUs.
    """
    code, count = address.code, enabled.vector_width
    name = f"copy_enabled_{size}"
    if not code.defines(name):
        with (
            code.function(name, 3, cold=True) as (target, source, bits),
            code.each_bit(bits) as bit,
        ):
            (target + bit * size).store((source + bit * size).load(f"i{8 * size}"))
    chosen, copy = code.variable(address), code.words(ceildiv(count * size, 8))
    with code.when((address & (PAGE - 1)) > PAGE - count * size):
        for first in range(0, count, 64):
            part = enabled.shuffle(enabled, range(first, min(first + 64, count)))
            code.call(name, "i64", copy + first * size, address + first * size, part.bits())
        chosen.set(copy)
    return chosen.get()
