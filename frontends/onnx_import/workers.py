"""The processes that run fallback operators.

The reference evaluator may loop for ever, or stay for minutes in one NumPy call. A thread cannot be
stopped there, but a process can be killed.
"""

import os
import pickle
import sys
import threading
import time
import weakref
from pathlib import Path
from typing import Any

from ...errors import Cancelled, ExecutionError, OutOfMemory
from ...support.platform import usable_cpus
from ...support.platform.processes import start_child, was_killed

PATIENCE_SECONDS = 1.0
"""There is at most a worker for each CPU, unless none has started or finished for this long."""

_READY = b"\nready\n"
_PROGRAM = f"""
import sys
sys.path[:] = sys.argv[1:]
from {__package__}.evaluator import serve
serve({_READY!r})
"""


class NoInterpreter(Exception):
    """Python is embedded or frozen, or this process may not start it."""


class Worker:
    def __init__(self) -> None:
        if not Path(sys.executable or "").name.lower().startswith("python"):
            raise NoInterpreter
        replies, theirs = os.pipe()
        self._replies = os.fdopen(replies, "rb")
        with os.fdopen(theirs, "wb") as log:
            try:
                command = [sys.executable, "-c", _PROGRAM, *map(str, sys.path)]
                self._process = start_child(command, log)
            except OSError:
                self._replies.close()
                raise NoInterpreter from None
        if not any(line == _READY[1:] for line in self._replies):
            self.close()
            raise NoInterpreter

    def ask(self, operator: str, *request: Any) -> Any:
        assert self._process.stdin is not None
        # With no buffer, a fork in the middle leaves the child nothing to flush.
        unsent = memoryview(pickle.dumps((operator, *request), pickle.HIGHEST_PROTOCOL))
        try:
            while unsent:
                unsent = unsent[os.write(self._process.stdin.fileno(), unsent) :]
            return pickle.load(self._replies)
        except (OSError, EOFError, pickle.UnpicklingError):
            status = self._process.wait()
        if was_killed(status):
            raise OutOfMemory(f"the process that ran {operator} was killed, probably for memory")
        raise ExecutionError(f"the process that ran {operator} ended with status {status}")

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def kill(self) -> None:
        """Safe from any thread."""
        self._process.kill()

    def close(self) -> None:
        with self._process, self._replies:
            self.kill()


class Workers:
    """All fallbacks share one of these. Its processes end when the last of those is collected."""

    def __init__(self) -> None:
        self._idle: list[Worker] = []
        self._busy, self._cpus = 0, usable_cpus()
        self._last_change = time.monotonic()
        self._changed = threading.Condition()
        weakref.finalize(self, _close_all, self._idle, os.getpid())

    def take(self, stopped: threading.Event) -> Worker:
        """A worker that is starting is never given up, or short timeouts would never get one."""
        with self._changed:
            while not self._idle and self._busy >= self._cpus and not stopped.is_set():
                remaining = self._last_change + PATIENCE_SECONDS - time.monotonic()
                if remaining <= 0:
                    break
                self._changed.wait(remaining)
            if stopped.is_set():
                raise Cancelled("the call has ended")
            self._busy += 1
            self._last_change = time.monotonic()
            worker = self._idle.pop() if self._idle else None
        try:
            if worker is not None and worker.is_alive():
                return worker
            if worker is not None:
                worker.close()
            return Worker()
        except BaseException:
            self.give_back(None, is_usable=False)
            raise

    def give_back(self, worker: Worker | None, is_usable: bool) -> None:
        with self._changed:
            self._busy -= 1
            self._last_change = time.monotonic()
            self._changed.notify_all()
            if worker is not None and is_usable and len(self._idle) < self._cpus:
                self._idle.append(worker)
                return
        if worker is not None:
            worker.close()


def _close_all(workers: list[Worker], owner: int) -> None:
    """The child of a fork must leave its parent's workers alone."""
    while workers and owner == os.getpid():
        workers.pop().close()


_shared: weakref.WeakValueDictionary[int, Workers] = weakref.WeakValueDictionary()


def shared_workers() -> Workers:
    return _shared.get(os.getpid()) or _shared.setdefault(os.getpid(), Workers())
