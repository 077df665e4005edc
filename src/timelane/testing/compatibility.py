"""Checks that Python and the loop's libraries still work as `explore` takes them to."""

import asyncio
import functools
import importlib.metadata
import platform
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime

import time_machine

from ..errors import Error
from ..support import internals
from ..support.internals import asyncio_loop, asyncio_tasks, frames
from ..support.internals.patching import replace
from . import anyio_hooks
from .clocks import is_clock_faked


def _checks(library: str) -> Iterator[tuple[str, str, Callable[[], bool]]]:
    """A package, the part of it that `explore` relies on, and a test of that part."""
    yield "Python", "threads", internals.holds
    yield "Python", "futures", lambda: asyncio.run(asyncio_tasks.holds())
    yield "Python", "stacks of tasks and threads", frames.holds
    if not is_clock_faked():
        yield "time-machine", "travellers", _datetime_asks_the_traveller
    if library == "trio":
        import trio

        from ..support.internals import trio_run

        yield "trio", "scheduler and threads", lambda: trio.run(trio_run.holds)
    else:
        yield "Python", "asyncio tasks and executors", lambda: asyncio.run(asyncio_loop.holds())
        yield "anyio", "threads and cancel scopes", lambda: asyncio.run(anyio_hooks.holds())


@functools.cache
def check_compatibility(library: str) -> None:
    """Raise unless tests on "asyncio" or "trio" can be explored."""
    with ThreadPoolExecutor(1) as thread:  # The checks run event loops of their own.
        for package, part, holds in _checks(library):
            outcome = thread.submit(holds)
            if outcome.exception() is not None or not outcome.result():
                raise Error(
                    f"explore does not work with {package} {_version(package)}, whose {part} "
                    f"differ from those that it knows: use a newer Timelane or an older {package}"
                ) from outcome.exception()


def _datetime_asks_the_traveller() -> bool:
    moment = time.time()
    with ExitStack() as undo:
        traveller = undo.enter_context(time_machine.travel(moment - 1, tick=False))
        replace(undo, traveller, "time_ns", lambda: int(moment * 1e9))
        return abs(datetime.now(UTC).timestamp() - moment) < 0.001


def _version(package: str) -> str:
    return platform.python_version() if package == "Python" else importlib.metadata.version(package)
