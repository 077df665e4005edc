"""Has the consumer make its results durable, and only then records their items as done."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from inspect import isawaitable
from typing import Any

from ..queues.timeline.critical_section import run_locked
from .blame import raisable
from .checkpoint import Checkpoint, Entry
from .run import Run
from .store import Record
from .work import Delay, LoopTask

COMMIT_SECONDS = 1.0
RECORD_SECONDS = 0.01
"""The same, where there is nothing to commit."""

Commit = Callable[[], object]


class Committer:
    """Consumers get no result while a commit is due or under way. Use it under the lock, but for
    `attend` and `limit_repeats`.

    After a commit that did not return, what was stored may be gone. So that is the last one.
    """

    def __init__(self, run: Run, checkpoint: Checkpoint, commit: Commit | None) -> None:
        self.checkpoint = checkpoint
        self.is_busy = False
        self._run, self._commit = run, commit
        self._done: list[Record] = []
        self._has_news = self._is_time = self._has_seen_end = self._is_over = False
        self._task: LoopTask | None = None
        self._awaited: tuple[list[Record], BaseException | None] | None = None
        """An async commit that has ended, for a consumer to record or to raise."""

    def start_timer(self) -> None:
        self._is_time = False
        Delay(self._run, RECORD_SECONDS if self._commit is None else COMMIT_SECONDS, self._expire)

    def _expire(self) -> None:
        self._is_time = True
        self._run.results.notify()

    def add(self, entry: Entry, has_failed: bool) -> None:
        """The consumer is through with all that came of an item."""
        waiting = self.checkpoint.unwritten if self._commit is None else self._done
        waiting.append(self.checkpoint.record_of(entry, has_failed))
        self._has_news = True
        if self._is_time:
            self._run.results.notify()

    def limit_repeats(self, room: int) -> None:
        """Before an item is let in. What needs no commit counts as in the window until written."""
        if len(self.checkpoint.unwritten) >= room:
            self.checkpoint.flush()

    def is_due(self) -> bool:
        """Whether a consumer should call `attend`."""
        if self.is_busy or self._is_over or self.checkpoint.is_refused:
            return False
        if self._run.stopped:
            return self._has_news or not self._has_seen_end or self._awaited is not None
        return (self._has_news and self._is_time) or self._awaited is not None

    def is_settled(self) -> bool:
        return not self.is_busy and not self.is_due()

    def is_free(self) -> bool:
        return not self.is_busy

    def attend(self) -> None:
        """In a consumer's thread or task: commit and record, or begin or end an async commit."""
        try:
            if (claimed := run_locked(self._claim)) is None:
                return
            done, needs_commit = claimed
            if needs_commit and self._commit and isawaitable(outcome := self._commit()):
                self._run.waker()
                run_locked(self._spawn, done, outcome)
                return
            self.checkpoint.unwritten.extend(done)
            self.checkpoint.flush()
            run_locked(self._release)
        except BaseException as error:
            run_locked(self.give_up)
            raise raisable(error, "commit=")  # noqa: B904 (it has its cause already)

    def _claim(self) -> tuple[list[Record], bool] | None:
        """The items to record, and whether their commit is still to be made."""
        if not self.is_due():
            return None
        self.is_busy = True
        if self._awaited is not None:
            (done, error), self._awaited = self._awaited, None
            if error is not None:
                raise error
            return done, False
        done, self._done, self._has_news = self._done, [], False
        self._has_seen_end = self._run.stopped
        return done, True

    def _spawn(self, done: list[Record], outcome: Awaitable[object]) -> None:
        """It gets a task of its own, as a consumer may cancel a wait and then go on."""

        async def commit() -> None:
            await outcome

        self._task = LoopTask(self._run, commit, partial(self._has_awaited, done), outlasts=True)

    def _has_awaited(self, done: list[Record], _: Any, error: BaseException | None) -> None:
        self._awaited, self._task, self.is_busy = (done, error), None, False
        self._run.results.notify()

    def _release(self) -> None:
        self.is_busy = False
        self.start_timer()
        self._run.results.notify()

    def give_up(self) -> None:
        """End the run, and commit nothing more."""
        self._is_over, self.is_busy = True, False
        if self._task is not None:
            self._task.cancel()
        self._run.stop()
        self._run.results.notify()
