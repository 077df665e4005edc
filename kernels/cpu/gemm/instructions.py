"""The multiply-add instructions of microkernels. Narrow integers come as vectors of 32-bit words.

Each takes the target, a left operand, a right one and a total, and gives the new total.
"""

from ...codegen.assembly import Register, bits_of, type_text
from ...codegen.target import Target
from ..quantization import BIAS

_PMADDWD = {16: "sse2.pmadd.wd", 32: "avx2.pmadd.wd", 64: "avx512.pmaddw.d.512"}
_PMADDUBSW = {16: "ssse3.pmadd.ub.sw.128", 32: "avx2.pmadd.ub.sw", 64: "avx512.pmaddubs.w.512"}


def reinterpret(vector: Register, kind: str) -> Register:
    """The same bits, as integers of another size."""
    count = vector.vector_width * bits_of(vector.kind) // bits_of(kind)
    return vector.code.emit(kind, count, f"bitcast {vector} to {type_text(kind, count)}")


def less_bias(unsigned: Register) -> Register:
    """Each byte less `BIAS`, which makes it a signed one."""
    return unsigned ^ BIAS * 0x01010101


def in_order(target: Target, total: Register) -> Register:
    """Keep a whole register of sums in its place among loads and other sums.

    Left alone, LLVM regroups integer sums, and on Arm loads early, until it runs out of registers.
    """
    is_whole = total.vector_width * bits_of(total.kind) == 8 * target.vector_bytes
    if not (is_whole and (target.is_arm or target.has("pmadd"))):
        return total
    barrier = f'call {total.type} asm sideeffect "", "={"w" if target.is_arm else "v"},0"({total})'
    return total.code.emit(total.kind, total.vector_width, barrier)


def fma(target: Target, left: Register, right: Register, total: Register) -> Register:
    total = left.intrinsic("fmuladd", right, total)
    return in_order(target, total) if target.is_arm else total


def multiply_add(target: Target, left: Register, right: Register, total: Register) -> Register:
    return left * right + total


def pair_sums(target: Target, left: Register, right: Register | int = 0x10001) -> Register:
    """Two products of int16 for each int32. By default, the sum of both halves of each word."""
    left, right = left.code.match(reinterpret(left, "i32"), right)
    if not target.has("pmadd"):
        return ((left << 16) >> 16) * ((right << 16) >> 16) + (left >> 16) * (right >> 16)
    name = f"llvm.x86.{_PMADDWD[4 * left.vector_width]}"
    halves = (reinterpret(each, "i16") for each in (left, right))
    return left.code.call(name, "i32", *halves, vector_width=left.vector_width)


def sum_of_halves(left: Register, right: Register) -> Register:
    """Each word is two int16, whose sums must fit."""
    return reinterpret(reinterpret(left, "i16") + reinterpret(right, "i16"), "i32")


def pmaddwd(target: Target, left: Register, right: Register, total: Register) -> Register:
    return in_order(target, total + pair_sums(target, left, right))


def vpdpwssd(target: Target, left: Register, right: Register, total: Register) -> Register:
    name = f"llvm.x86.avx512.vpdpwssd.{8 * target.vector_bytes}"
    return total.code.call(name, "i32", total, left, right, vector_width=total.vector_width)


def smull(target: Target, left: Register, right: Register, total: Register) -> Register:
    """Arm's way to the same."""
    for shift in (0, 16):
        halves = ((each >> shift).convert("trunc", "i16") for each in (left, right))
        term = total.code.call("llvm.aarch64.neon.smull.v4i32", "i32", *halves, vector_width=4)
        total = in_order(target, total + term)
    return total


def _byte_pairs(target: Target, unsigned: Register, signed: Register) -> Register:
    """Two products of bytes for each int16. Their sum must fit."""
    if not target.has("pmadd"):
        left, right = reinterpret(unsigned, "i16"), reinterpret(signed, "i16")
        return (left & 255) * ((right << 8) >> 8) + left.binary("lshr", 8) * (right >> 8)
    name = f"llvm.x86.{_PMADDUBSW[target.vector_bytes]}"
    parts = (reinterpret(each, "i8") for each in (unsigned, signed))
    return signed.code.call(name, "i16", *parts, vector_width=2 * signed.vector_width)


def pmaddubsw(target: Target, unsigned: Register, signed: Register, total: Register) -> Register:
    """The words of `total` are pairs of int16, which must not overflow."""
    halves = reinterpret(total, "i16") + _byte_pairs(target, unsigned, signed)
    return reinterpret(in_order(target, halves), "i32")


def pmaddubsw_wide(
    target: Target, unsigned: Register, signed: Register, total: Register
) -> Register:
    """Four products of bytes for each int32. Each two neighbours must sum within int16."""
    return in_order(target, total + pair_sums(target, _byte_pairs(target, unsigned, signed)))


def vpdpbusd(target: Target, unsigned: Register, signed: Register, total: Register) -> Register:
    """Four products of bytes for each int32."""
    name = f"llvm.x86.avx512.vpdpbusd.{8 * target.vector_bytes}"
    return total.code.call(name, "i32", total, unsigned, signed, vector_width=total.vector_width)


def neon_int8(
    name: str, target: Target, left: Register, right: Register, total: Register
) -> Register:
    """Products of bytes for each int32: four with "sdot", and eight with "smmla" or "usmmla"."""
    operands = (reinterpret(each, "i8") for each in (left, right))
    callee = f"llvm.aarch64.neon.{name}.v4i32.v16i8"
    return in_order(target, total.code.call(callee, "i32", total, *operands, vector_width=4))


def bfmmla(target: Target, left: Register, right: Register, total: Register) -> Register:
    """Four products of bfloat16 for each word of `total`, which has the bits of a float32."""
    code, sums = total.code, total.convert("bitcast", "float")
    operands = (code.emit("bfloat", 8, f"bitcast {each} to <8 x bfloat>") for each in (left, right))
    sums = code.call("llvm.aarch64.neon.bfmmla", "float", sums, *operands, vector_width=4)
    return in_order(target, sums).convert("bitcast", "i32")
