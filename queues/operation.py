"""The life of a submitted operation: it waits, runs, and signals."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Sequence
from types import CodeType
from typing import TYPE_CHECKING, Any, ClassVar

from ..errors import InputError
from .fence import REACHED, Fence, failed_through, fence_of
from .observers import AUDIENCE
from .timeline.base import Point, Timeline
from .timeline.callbacks import LOCK, Callback, Notice, deliver
from .timeline.semaphore import Semaphore

if TYPE_CHECKING:
    from .device import DeviceCore

Site = tuple[CodeType, int] | None
"""Code and an offset in it. Finding the line takes long, so that waits until someone asks."""

WAITING, RUNNING, PARKED, RETIRED = "waiting", "running", "parked", "retired"


def caller_site(depth: int = 2) -> Site:
    """The place of whoever called the function that calls this."""
    try:
        frame = sys._getframe(depth)
    except ValueError:
        return None
    return frame.f_code, frame.f_lasti


def describe_site(site: Site) -> str:
    if site is None:
        return "<native code>"
    code, offset = site
    lines = (line for start, stop, line in code.co_lines() if start <= offset < stop)
    return f"{code.co_filename}:{next(lines, None) or code.co_firstlineno}"


class Operation(Timeline):
    """Work that starts when its waits are met. With no body, as here, it is a barrier.

    It is its own timeline, at 1 once it has succeeded. It *settles* when it succeeds or fails, and
    *retires* when its body can touch nothing any more. Cancelling settles it at once, which may be
    long before it retires. It occupies nothing while WAITING for its fence, or PARKED for something
    else; while RUNNING it counts as work that the device can finish by itself.
    """

    __slots__ = (
        "device",
        "site",
        "owner",
        "priority",
        "state",
        "result",
        "wait",
        "_signals",
        "_listener",
        "_watchers",
        "_unmet",
        "_inherited",
        "_traceback",
    )

    kind: ClassVar[str] = "barrier"

    def __init__(self, device: DeviceCore, site: Site, owner: Operation | None = None) -> None:
        """`owner` is the call that this is part of; an operation without one is the user's own."""
        self._value = 0
        self._error = None
        self.device = device
        self.site = site
        self.owner = owner
        self.priority: int = 0 if owner is None else owner.priority
        self.state = WAITING
        self.result: Any = None
        self.wait = REACHED
        self._signals: Sequence[tuple[Semaphore, int]] = ()
        self._listener: Callback | None = None
        """The first task that awaits the result. Usually nothing else watches."""
        self._watchers: dict[Callback, None] | None = None
        self._unmet = 0
        self._inherited: BaseException | None = None

    @property
    def fence(self) -> Fence:
        return fence_of((self, 1))

    @property
    def settled(self) -> bool:
        return self._value == 1 or self._error is not None

    def submit(
        self, wait: Fence = REACHED, signal: Fence | None = None, also_waits: Fence = REACHED
    ) -> None:
        """Hand the operation to its device, or raise and change nothing.

        `also_waits` is a fence that the body will wait for by itself.
        """
        device = self.device
        with LOCK:
            if signal is not None:
                self._signals = check_signal(signal, Fence.join(wait, also_waits))
            wait = self.admit(wait)
            if signal is not None:
                for semaphore, value in self._signals:
                    semaphore._promise(value, self)
            self.wait = wait
            if AUDIENCE.observers:
                for observer in AUDIENCE.observers:
                    observer.submitted(self)
            ready = wait is REACHED or not self._must_wait()
            if ready:
                self.state = RUNNING
                device._running += 1
        if ready:
            self._begin()
        elif signal is not None and device._budget.waiting:
            device._review()  # Held memory may now be seen to depend on a request in line.

    def _must_wait(self) -> bool:
        for timeline, value in self.wait._points:
            if timeline._value >= value:
                continue
            if timeline._error is None:
                self._unmet += 1
                timeline._watch(value, self._met)
            elif self._inherited is None:
                self._inherited = timeline._error
        return self._unmet > 0

    def admit(self, wait: Fence) -> Fence:
        """Raise if the operation is refused, or else say what it waits for. The lock is held."""
        self.device._admit(self)
        return wait

    def part_retired(self, notices: list[Notice]) -> None:
        """An operation that this one owns has retired. The lock is held."""

    def _met(self, error: BaseException | None) -> None:
        with LOCK:
            if self.state is not WAITING or self._error is not None:
                return
            if self._inherited is None:
                self._inherited = error
            self._unmet -= 1
            if self._unmet:
                return
            self.state = RUNNING
            self.device._running += 1
        self._begin()

    def _begin(self) -> None:
        if AUDIENCE.observers:
            for observer in AUDIENCE.observers:
                observer.ready(self)
        if self._inherited is not None:
            self.retire(self._inherited)
            return
        try:
            self.start()
        except BaseException as error:
            self.retire(error)
            if not isinstance(error, Exception):
                raise

    def start(self) -> None:
        """Set the body going, without blocking. It must lead to `retire`."""
        self.retire()

    def stop(self) -> None:
        """Ask a running body to end early. The operation has already failed."""

    def release(self) -> None:
        """Let go of everything the body needed. Called on every path, before signalling."""

    def rescue(self) -> None:
        """Get on without an event loop that has stopped. A closing device calls this."""

    def park(self) -> None:
        """Stop counting as running. Hold the lock, and afterwards deliver `device._rest`."""
        self.state = PARKED

    def unpark(self) -> bool:
        """Count as running again, unless cancelled meanwhile. Hold the lock."""
        if self.state is not PARKED or self._error is not None:
            return False
        self.state = RUNNING
        self.device._running += 1
        return True

    def retire(self, error: BaseException | None = None) -> None:
        """The body has ended, or will never start."""
        with LOCK:
            state, self.state = self.state, RETIRED
            if state is RETIRED:
                return
            if state is WAITING:
                for timeline, value in self.wait._points:
                    timeline._unwatch(value, self._met)
        self.release()
        device = self.device
        notices: list[Notice] = []
        with LOCK:
            self._settle(error, notices)
            device._forget(self)
            self.wait = REACHED
            if self.owner is not None:
                self.owner.part_retired(notices)
        deliver(notices, device._rest if state is RUNNING else device._review)

    def retire_after_fork(self) -> None:
        """Retire, even if a thread that the child does not have had begun to."""
        if self.state is RETIRED:
            self.state = PARKED
        self.retire()

    def cancel(self, error: BaseException) -> bool:
        """Fail with `error` at once and stop the body. Returns False if it had already settled."""
        if self.settled:
            return False
        notices: list[Notice] = []
        with LOCK:
            if self.settled:
                return False
            self._fail(error, notices)
        deliver(notices)
        return True

    def outcome(self, keys: Sequence[int | str] = ()) -> Any:
        """The result of a settled operation, indexed by each of `keys`, or else its error."""
        error = self._error
        if error is None:
            return functools.reduce(operator.getitem, keys, self.result) if keys else self.result
        if error is self._inherited:
            raise failed_through(error)
        raise error.with_traceback(self._traceback)

    def _settle(self, error: BaseException | None, notices: list[Notice]) -> None:
        if self._value or self._error is not None:
            return
        if error is None:
            self._value = 1
        else:
            self._error, self._traceback, self.result = error, error.__traceback__, None
        if self.owner is None:
            self.device._unsettled -= 1
        if AUDIENCE.observers:
            for observer in AUDIENCE.observers:
                observer.settled(self)
        if self._watchers:
            notices.append((self._watchers, error))
        if self._listener is not None:
            notices.append(((self._listener,), error))
        self._watchers = self._listener = None
        if self._signals:
            for semaphore, value in self._signals:
                if error is None:
                    semaphore._keep_promise(notices)
                elif semaphore._value < value:
                    semaphore._fail(error, notices)
            self._signals = ()

    def _abandon(self, error: BaseException | None) -> None:
        with LOCK:
            running = self.state is RUNNING
        if running:
            self.stop()
        else:
            self.retire()

    def _fail(self, error: BaseException, notices: list[Notice]) -> None:
        if not self.settled:
            notices.append(((self._abandon,), error))
            self._settle(error, notices)

    def _watch(self, value: int, callback: Callback) -> None:
        if self._watchers is None:
            self._watchers = {callback: None}
        else:
            self._watchers[callback] = None

    def _unwatch(self, value: int, callback: Callback) -> None:
        if self._listener is callback:
            self._listener = None
        elif self._watchers is not None:
            self._watchers.pop(callback, None)

    def _check_signal(self, value: int) -> None:
        raise InputError(f"only {self._describe(value)} can signal its own fence")

    def label(self) -> str:
        return self.kind

    def _describe(self, value: int) -> str:
        running = ", ready or running" if self.state is RUNNING else ""
        return f"{self.label()} submitted at {describe_site(self.site)}{running}"

    def _needs(self, value: int) -> Sequence[Point] | None:
        return self.wait._points


def check_signal(signal: Fence, wait: Fence) -> list[tuple[Semaphore, int]]:
    """The members of `signal`, if an operation that waits for `wait` may signal them."""
    if not isinstance(signal, Fence):
        hint = "; name a value with `semaphore.at(value)`" if isinstance(signal, Semaphore) else ""
        raise InputError(f"signal= takes a Fence, but got {type(signal).__name__}{hint}")
    waited = dict(wait._points)
    members = []
    for timeline, value in signal._points:
        if not isinstance(timeline, Semaphore):
            raise InputError(f"only {timeline._describe(value)} can signal its own fence")
        timeline._check_promise(value)
        if waited.get(timeline, 0) >= value:
            raise InputError(
                f"an operation cannot wait on its own signal: it would signal {value} on "
                f"{timeline._label()} only after that reaches {waited[timeline]}"
            )
        members.append((timeline, value))
    return members
