"""Steps: the one way in which the state of timelines, operations and memory changes.

A step runs one action and then all that the action made due, while no other thread is in a step.
So every other step, and a forked child, sees either all of that or none. A step never waits, and
never runs a user's function.

Ctrl-C can strike the main thread anywhere in a step. The step then goes on with what is due, and
raises only when it is whole. That works because of two rules:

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
"""Run an action later in this step. A chain of dependent operations thus takes no stack."""
after_unlock = _afterwards.append
"""Run an action on this thread once the step is over. After Ctrl-C, it may run twice."""


def before_unlock(action: Action) -> None:
    """Run `action` once, however often it is asked for, when nothing else is due in this step."""
    _at_end[action] = None


def run_locked(action: Callable[[*Args], T], *args: *Args) -> T:
    """Call `action` in a step of its own, or in the one that this thread is in."""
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
                _step_unless_busy()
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
    """Finish a step, whatever is raised. One that an exception has left still has the lock, so
    nobody has seen it torn.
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
        _step_unless_busy()


def from_finalizer(action: Action, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
    """Run `action` in a step, for code that the collector may call at any point of any thread.

    It never waits: if some thread is in a step, the action joins that one. At exit it does nothing.
    """
    if not finalizing():
        schedule(action)
        if not holds_lock():
            _step_unless_busy()


def _step_unless_busy() -> None:
    """Do what is due, unless another thread is in a step and so will."""
    try:
        if _acquire(False):
            _work_off()
            _finish(())
    except BaseException:
        _finish(())
        raise


def after_fork(action: Action) -> None:
    """Run `action`, in a step, in each child process before anything else does."""
    _after_fork.append(action)


def _resume_in_child() -> None:
    _agenda.extend(_after_fork)
    _finish(())


at_fork(before=_acquire, after_in_parent=_release, after_in_child=_resume_in_child)
