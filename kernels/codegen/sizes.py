"""Rounding of counts that are not negative."""

from typing import Any, TypeVar

Count = TypeVar("Count", bound=Any)
"""An int, or a register that holds one."""


def ceildiv(count: Count, divisor: Count | int) -> Count:
    quotient: Count = (count + (divisor - 1)) // divisor
    return quotient


def round_up(count: Count, multiple: Count | int) -> Count:
    rounded: Count = ceildiv(count, multiple) * multiple
    return rounded


def even_block(total: int, most: int, multiple: int = 1) -> int:
    """The size, rounded up to a `multiple`, of the fewest equal blocks of up to `most`."""
    total = max(total, 1)
    return round_up(ceildiv(total, ceildiv(total, max(most, 1))), multiple)
