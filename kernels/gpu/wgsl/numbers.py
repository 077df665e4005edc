"""Elements as WGSL expressions: their types, literals, casts and operations.

WGSL has no type of under 32 bits that every adapter can use. So a narrow element is held in a wide
type, and is wrapped or rounded after each operation.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ....scheduler.ir.elementwise import ELEMENTWISE
from ....scheduler.ir.encodings import widened
from ....scheduler.ir.program import BFLOAT16, BOOL, DType

FLOAT16 = np.dtype(np.float16)
_PREDICATES = {name for name, entry in ELEMENTWISE.items() if entry.predicate}


def wide(dtype: DType) -> DType:
    """The dtype in which an element is held. A bfloat16 is held as a float32."""
    if dtype == BFLOAT16:
        return np.dtype(np.float32)
    return dtype if dtype == BOOL else np.dtype(f"{dtype.kind}{max(dtype.itemsize, 4)}")


def type_of(dtype: DType) -> str:
    held = wide(dtype)
    return "bool" if held == BOOL else f"{held.kind}{8 * held.itemsize}"


def literal(value: Any, dtype: DType) -> str:
    kind, given = type_of(dtype), np.asarray(value)
    number = widened(given) if given.dtype == BFLOAT16 else given.astype(wide(dtype))
    if kind == "bool":
        return "true" if number else "false"
    if kind in ("i32", "u32") or (kind[0] == "f" and np.isfinite(number) and number != 0):
        return f"{kind}({number.item()!r})"
    bits = f"{number.view(f'u{number.itemsize}').item()}{'lu' if number.itemsize == 8 else 'u'}"
    return f"from_bits_{kind}({bits})" if kind[0] == "f" else f"bitcast<{kind}>({bits})"


def narrowed(value: str, dtype: DType) -> str:
    """A value of the wide type, as the nearest or the wrapped one of `dtype`."""
    if dtype == FLOAT16:
        return f"from_half_f32(to_half_f32({value}))"
    if dtype.kind in "iu" and dtype.itemsize < 4:
        return f"extractBits({value}, 0u, {8 * dtype.itemsize}u)"
    return value


def apply(name: str, dtype: DType, operands: Sequence[str]) -> str:
    if name == "clone":
        return operands[0]
    if name == "nextafter" and dtype == FLOAT16:
        name = "next_half"
    call = f"{name}_{type_of(dtype)}({', '.join(operands)})"
    return call if name in _PREDICATES else narrowed(call, dtype)


def cast(value: str, source: DType, target: DType) -> str:
    old, new = type_of(source), type_of(target)
    if target == BOOL:
        return apply("not_equal", source, [value, literal(0, source)])
    if source == BOOL:
        return f"select({literal(0, target)}, {literal(1, target)}, {value})"
    if new[0] == "f":
        return narrowed(f"{new}({value})", target)
    width = new[1:]
    if old[0] != "f":  # The source's sign decides how it is extended.
        resize = "widened_i32" if (old, width) == ("i32", "64") else f"{old[0]}{width}"
        return narrowed(f"bitcast<{new}>({resize}({value}))", target)
    signed = f"bitcast<{new}>(i{width}({value}))"
    return narrowed(f"select({new}({value}), {signed}, {value} < 0.0)", target)


def from_words(words: Sequence[str], shift: str, dtype: DType) -> str:
    """An element from the words that hold it. A narrow one begins at bit `shift`."""
    kind = type_of(dtype)
    if dtype.itemsize == 8:
        return f"bitcast<{kind}>(u64({words[0]}) | (u64({words[1]}) << 32u))"
    if dtype.itemsize == 4:
        return f"bitcast<{kind}>({words[0]})"
    word = f"bitcast<i32>({words[0]})" if kind == "i32" else words[0]
    field = f"extractBits({word}, {shift}, {8 * dtype.itemsize}u)"
    forms = {
        BOOL: f"({field} != 0u)",
        FLOAT16: f"from_half_f32({field})",
        BFLOAT16: f"bitcast<f32>({field} << 16u)",
    }
    return forms.get(dtype, field)


def to_words(value: str, dtype: DType) -> list[str]:
    """The inverse of `from_words`. A narrow element is in the lowest bits."""
    if dtype.itemsize == 8:
        return [f"u32(bitcast<u64>({value}) >> {shift}u)" for shift in (0, 32)]
    forms = {
        BOOL: f"u32({value})",
        FLOAT16: f"to_half_f32({value})",
        BFLOAT16: f"(bitcast<u32>({value}) >> 16u)",
    }
    return [forms.get(dtype, f"bitcast<u32>({value})")]
