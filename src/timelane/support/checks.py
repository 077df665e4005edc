"""Checks of the numbers and words that users pass as options."""

import numbers
import operator
import threading
from collections.abc import Sequence
from typing import Any

from ..errors import InputError

MAX_PRIORITY = 2**31


def whole_number(name: str, value: Any, lowest: int | None = 0, highest: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise InputError(f"{name} must be an integer, but got {value!r}") from None
    if lowest is not None and number < lowest:
        raise InputError(f"{name} must be at least {lowest}, but got {number}")
    if highest is not None and number > highest:
        raise InputError(f"{name} must be at most {highest}, but got {number}")
    return number


def check_priority(priority: int) -> int:
    if type(priority) is int and -MAX_PRIORITY <= priority <= MAX_PRIORITY:
        return priority
    return whole_number("priority", priority, -MAX_PRIORITY, MAX_PRIORITY)


def check_timeout(timeout: float | None) -> float | None:
    """`timeout` as seconds that every timer accepts. One that is already over polls."""
    if timeout is None:
        return None
    # Testing for the abstract class is slow, so the usual two come first.
    if not isinstance(timeout, (float, int, numbers.Real)) or timeout != timeout:
        raise InputError(f"timeout must be a number of seconds or None, but got {timeout!r}")
    if timeout >= threading.TIMEOUT_MAX:
        return None
    return float(timeout) if timeout > 0 else 0.0


def check_choice(name: str, given: object, choices: Sequence[str]) -> None:
    if not isinstance(given, str) or given not in choices:
        raise InputError(f"{name}= is one of {list(choices)}, but got {given!r}")
