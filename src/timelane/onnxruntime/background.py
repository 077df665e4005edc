"""Compiles a model on a thread of its own, so that a library's models compile side by side."""

import contextvars
import threading
from concurrent.futures import Future
from typing import Any

import timelane as tl

from ..support.platform.processes import at_fork, join_threads, joined_at_fork
from ..support.progress import PYTHON_FALLBACKS, SCHEDULING, watcher

at_fork(before=join_threads)


class BackgroundLoad:
    def __init__(self, source: str | bytes, settings: dict[str, Any], only_native: bool) -> None:
        """With `only_native`, a model is refused if some of its nodes would run in Python."""
        self._only_native, self._is_abandoned = only_native, False
        self._checked = threading.Event()
        self._outcome: Future[tl.Module] = Future()
        context = contextvars.copy_context()
        thread = threading.Thread(
            target=context.run, args=(self._load, source, settings), name="timelane-session"
        )
        thread.start()

    def wait_until_checked(self) -> None:
        """Raises if the model is refused. Its files are not read after this."""
        try:
            self._checked.wait()
        except BaseException:
            self.abandon()
            raise
        if self._outcome.done():
            self._outcome.result()

    def module(self) -> tl.Module:
        return self._outcome.result()

    def abandon(self) -> None:
        self._is_abandoned = True

    def _load(self, source: str | bytes, settings: dict[str, Any]) -> None:
        joined_at_fork.add(threading.current_thread())
        watcher.set(self._watch)
        try:
            self._outcome.set_result(tl.compile(source, **settings))
        except BaseException as error:
            self._outcome.set_exception(error)
        finally:
            self._checked.set()
            joined_at_fork.discard(threading.current_thread())

    def _watch(self, step: str) -> None:
        if self._is_abandoned:
            raise tl.Cancelled("the session was given up while its model was loading")
        if step == SCHEDULING:
            self._checked.set()
        if self._only_native and step.startswith(PYTHON_FALLBACKS):
            raise tl.CompileError(step)
