"""Shares out work that mostly does without the GIL, such as compiling and packing weights."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import TypeVar

from .platform import usable_cpus
from .progress import report

T = TypeVar("T")

MAX_THREADS = usable_cpus()


def on_every_core(step: str, action: Callable[[T], None], items: Iterable[T]) -> None:
    """No thread outlives this, however it ends."""
    waiting, errors, threads = deque(items), list[BaseException](), list[threading.Thread]()

    def work(number: int) -> None:
        while True:
            try:
                item = waiting.popleft()
            except IndexError:
                return
            if number == 0:
                report(f"{step}, {len(waiting) + 1} to go")
            action(item)

    def help_out(number: int) -> None:
        try:
            work(number)
        except BaseException as error:
            errors.append(error)
            waiting.clear()

    try:
        with contextlib.suppress(RuntimeError):  # With fewer threads it only takes longer.
            for number in range(1, min(MAX_THREADS, len(waiting))):
                thread = threading.Thread(None, help_out, "timelane-compile", [number])
                thread.start()
                threads.append(thread)
        work(0)
    finally:
        waiting.clear()
        for thread in threads:
            thread.join()
    if errors:
        raise errors.pop()
