"""Sums of products of neighbouring narrow integers. Each operand is a register of 32-bit words."""

from ...codegen.assembly import Register, bits_of, type_text
from ...codegen.target import Target

BIAS = 128
"""What is taken off unsigned bytes for an instruction that multiplies only signed ones."""


def as_parts(vector: Register, kind: str) -> Register:
    """The same bits, as integers of another size."""
    count = vector.vector_width * bits_of(vector.kind) // bits_of(kind)
    return vector.code.emit(kind, count, f"bitcast {vector} to {type_text(kind, count)}")


def in_order(target: Target, total: Register) -> Register:
    """Keep `total` in its place among loads and other sums.

    Left alone, LLVM regroups integer sums, and on Arm loads early, until it runs out of registers.
    """
    if not target.is_arm and target.pair_product is None:
        return total
    barrier = f'call {total.type} asm sideeffect "", "={"w" if target.is_arm else "v"},0"({total})'
    return total.code.emit(total.kind, total.vector_width, barrier)


def _added(target: Target, total: Register | None, term: Register) -> Register:
    return in_order(target, term if total is None else total + term)


def _pairs(target: Target, left: Register, right: Register) -> Register:
    if (name := target.pair_product) is None:
        low = ((left << 16) >> 16) * ((right << 16) >> 16)
        return low + (left >> 16) * (right >> 16)
    halves = (as_parts(each, "i16") for each in (left, right))
    return left.code.call(name, "i32", *halves, vector_width=left.vector_width)


def add_pairs(target: Target, left: Register, right: Register, total: Register) -> Register:
    """Add two products of int16 to each int32."""
    if not target.is_arm:
        return _added(target, total, _pairs(target, left, right))
    for shift in (0, 16):
        halves = ((each >> shift).convert("trunc", "i16") for each in (left, right))
        term = total.code.call("llvm.aarch64.neon.smull.v4i32", "i32", *halves, vector_width=4)
        total = _added(target, total, term)
    return total


def add_quads(
    target: Target, unsigned: Register, signed: Register, total: Register | None
) -> Register:
    """Add four products of bytes to each int32.

    A target without a `quad_product` needs each two neighbouring products to sum within int16.
    """
    if (name := target.quad_product) is None:
        halves = _byte_pairs(target, unsigned, signed)
        return _added(target, total, widened_sums(target, halves))
    start = signed.like(0) if total is None else total
    return signed.code.call(name, "i32", start, unsigned, signed, vector_width=signed.vector_width)


def add_on_arm(
    target: Target, instruction: str, left: Register, right: Register, total: Register | None
) -> Register:
    """Add products of bytes to each int32: four with "sdot", and eight with "smmla" or "usmmla"."""
    start, name = right.like(0) if total is None else total, f"llvm.aarch64.neon.{instruction}"
    operands = (as_parts(each, "i8") for each in (left, right))
    summed = right.code.call(f"{name}.v4i32.v16i8", "i32", start, *operands, vector_width=4)
    return in_order(target, summed)


def less_bias(unsigned: Register) -> Register:
    """Each byte less `BIAS`, which makes it a signed one."""
    return unsigned ^ BIAS * 0x01010101


def _byte_pairs(target: Target, unsigned: Register, signed: Register) -> Register:
    if (name := target.byte_pair_product) is None:
        left, right = as_parts(unsigned, "i16"), as_parts(signed, "i16")
        return (left & 255) * ((right << 8) >> 8) + left.binary("lshr", 8) * (right >> 8)
    parts = (as_parts(each, "i8") for each in (unsigned, signed))
    return signed.code.call(name, "i16", *parts, vector_width=2 * signed.vector_width)


def quads_in_16_bits(
    target: Target, unsigned: Register, signed: Register, total: Register | None
) -> Register:
    """Add two products of bytes to each int16, which must not overflow."""
    return _added(target, total, _byte_pairs(target, unsigned, signed))


def widened_sums(target: Target, halves: Register, factors: Register | int = 0x10001) -> Register:
    """The sums of neighbouring int16 in int32, each first multiplied by its half of `factors`."""
    words = as_parts(halves, "i32")
    return _pairs(target, *words.code.match(words, factors))
