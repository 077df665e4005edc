"""The process-wide lock, under which timelines, operations and memory accounts change.

A critical section runs one action and then all that the action scheduled. So other threads, and a
forked child, see either all of that or none. It never waits, and never runs a user's function.

Ctrl-C can strike the main thread anywhere in a critical section. That then goes on with what is
scheduled, and raises only when it is whole. This works because of two rules:

- An action that is scheduled leaves the agenda only when it has finished, so it must be safe to
  start again from any point.
- Schedule the action that reacts to a change first, and make the change second.

Python does not interrupt a statement that calls nothing, so fields that must agree are assigned in
one.
"""

import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeVar, TypeVarTuple

from ...support.internals import ownership_test
from ...support.platform.processes import at_fork

T = TypeVar("T")
Args = TypeVarTuple("Args")
Action = Callable[[], object]

MAX_ATTEMPTS = 3
"""An action that raises this many times is at fault itself, and is dropped."""

_lock = threading.RLock()
_acquire, _release = _lock.acquire, _lock.release
_agenda: deque[Action] = deque()
_at_end: dict[Action, None] = {}
_afterwards: list[Action] = []
_after_fork: list[Action] = []

holds_lock = ownership_test(_lock)
schedule = _agenda.append
"""Run an action later in this critical section, so that a chain of operations takes no stack."""
after_unlock = _afterwards.append
"""Run an action on this thread once the lock is released. After Ctrl-C, it may run twice."""


def requires_lock(target: T) -> T:
    """Mark a function, or the methods of a class and its subclasses. The tests assert each mark."""
    target.requires_lock = True  # type: ignore[attr-defined]
    return target


def any_thread(method: T) -> T:
    """Exempt a method from its class's `requires_lock`."""
    method.requires_lock = False  # type: ignore[attr-defined]
    return method


def before_unlock(action: Action) -> None:
    """Run `action` once, however often it is asked for, when nothing else is scheduled."""
    _at_end[action] = None


def run_locked(action: Callable[[*Args], T], *args: *Args) -> T:
    """Call `action` in a critical section of its own, or in the one that this thread is in."""
    if holds_lock():
        return action(*args)
    afterwards: Sequence[Action] = ()
    try:
        try:
            _acquire()
            result = action(*args)
            if _agenda or _at_end:
                _work_off()
            if _afterwards:
                afterwards = _afterwards.copy()
                _afterwards.clear()
            _release()
            for each in afterwards:
                each()
            if _agenda:  # A finalizer may have added to it at the last moment.
                _run_unless_locked()
        except BaseException:
            _finish(afterwards)
            afterwards = ()
            raise
    except BaseException:  # The first may have been a refusal, and Ctrl-C have come on top.
        _finish(afterwards)
        raise
    return result


def _work_off() -> None:
    while _agenda or _at_end:
        if not _agenda:
            schedule(action := next(iter(_at_end)))
            del _at_end[action]
        _agenda[0]()
        _agenda.popleft()


def _finish(afterwards: Sequence[Action]) -> None:
    """Finish a critical section, whatever is raised. One that an exception has left still has the
    lock, so nobody has seen it torn.
    """
    if holds_lock():
        culprit, attempts = None, 0
        while _agenda or _at_end:
            try:
                _work_off()
            except BaseException:
                if _agenda:
                    attempts = attempts + 1 if _agenda[0] is culprit else 1
                    culprit = _agenda[0] if attempts < MAX_ATTEMPTS else _agenda.popleft()
        afterwards = [*afterwards, *_afterwards]
        _afterwards.clear()
        _release()
    for each in afterwards:
        each()
    if _agenda:
        _run_unless_locked()


def from_finalizer(action: Action, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
    """`run_locked`, for code that the garbage collector may call at any point of any thread.

    It never waits: if some thread holds the lock, that one runs it. At exit it does nothing.
    """
    if not finalizing():
        schedule(action)
        if not holds_lock():
            _run_unless_locked()


def _run_unless_locked() -> None:
    """Do what is due, unless another thread holds the lock and so will."""
    try:
        if _acquire(False):
            _work_off()
            _finish(())
    except BaseException:
        _finish(())
        raise


def after_fork(action: Action) -> None:
    """Run `action`, under the lock, in each child process before anything else does."""
    _after_fork.append(action)


def _resume_in_child() -> None:
    _agenda.extend(_after_fork)
    _finish(())


at_fork(before=_acquire, after_in_parent=_release, after_in_child=_resume_in_child)
