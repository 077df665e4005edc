"""Starting threads, putting them to sleep, and seeing whether they sleep."""

import contextlib
import math
import sys
import threading
import time
from collections.abc import Callable
from contextvars import Context
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from ...errors import Overloaded
from ..internals import start_without_waiting

INTERRUPT_SECONDS = 0.1
"""Windows does not end a wait for Ctrl-C, so there a thread wakes this often to look for one."""


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    """Start a thread that does not hold up exit, or raise `Overloaded`."""
    # Free-threaded Python would give it a copy of this thread's context variables, for good.
    empty: dict[str, Any] = {"context": Context()} if sys.version_info >= (3, 14) else {}
    thread = threading.Thread(target=target, name=f"timelane-{name}", daemon=True, **empty)
    try:
        start_without_waiting(thread)
    except (RuntimeError, MemoryError) as error:
        raise Overloaded(f"the system refused to start a thread: {error}") from None
    return thread


def wait_for_bell(bell: SimpleQueue[None], timeout: float | None) -> None:
    """Sleep until something is put in `bell`, the time is up, or Ctrl-C raises."""
    if sys.platform == "win32" and threading.current_thread() is threading.main_thread():
        deadline = time.perf_counter() + (math.inf if timeout is None else timeout)
        while (timeout := max(deadline - time.perf_counter(), 0)) > INTERRUPT_SECONDS:
            with contextlib.suppress(Empty):
                return bell.get(timeout=INTERRUPT_SECONDS)
    with contextlib.suppress(Empty):
        bell.get(timeout=timeout)


def is_asleep(thread: threading.Thread | None) -> bool | None:
    """Whether it is blocked in the operating system. Only Linux says; elsewhere this is None."""
    if thread is None:
        return False
    try:
        status = Path(f"/proc/self/task/{thread.native_id}/stat").read_bytes()
    except OSError:
        return None
    return status.rpartition(b")")[2].split()[0] == b"S"
