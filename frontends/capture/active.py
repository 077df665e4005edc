"""Whether a capture is under way, for code that should not have to import the rest to ask."""

from contextvars import ContextVar
from typing import Any

latest_capture: ContextVar[Any] = ContextVar("timelane_capture", default=None)
"""A `Capture`, or None. A task that began during one still sees it after it has ended."""


def is_capturing() -> bool:
    capture = latest_capture.get()
    return capture is not None and bool(capture.scopes)
