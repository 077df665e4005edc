"""How the slow steps of compiling tell whoever waits for them what they are doing."""

from collections.abc import Callable
from contextvars import ContextVar

watcher: ContextVar[Callable[[str], None] | None] = ContextVar("timelane_watcher", default=None)
"""Is told of each step. It may raise, which abandons the work."""


def report(step: str) -> None:
    if (watch := watcher.get()) is not None:
        watch(step)
