"""The tasks of one run: which are alive, where they wait, and which `cancel_rate` cancels."""

import sys
from collections import Counter
from collections.abc import Callable, Coroutine, Iterable
from functools import partial
from itertools import count
from traceback import walk_stack
from types import FrameType
from typing import Any, TypeVar

from ..queues.timeline.critical_section import run_locked
from ..queues.timeline.explain import explain
from ..queues.timeline.sites import describe_site
from ..support.internals.frames import await_stack
from . import places
from .events import CANCEL, Actor, Event
from .schedule import Schedule

MAX_DESCRIBED = 20
_COMPREHENSIONS = {"<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>"}


class SimTask(Actor):
    """A task of some kind of loop."""

    is_test = False
    """Whether it runs the test's own function, perhaps on behalf of `asyncio.wait_for`."""
    is_runtimes = False
    """Whether it is an async host call or part of a pipeline."""
    may_be_cancelled = False
    cancellation: Event | None = None
    """That which `cancel_rate` has in store for the await that it is in."""
    last_step = 0

    def coroutine(self) -> Coroutine[Any, Any, Any]:
        raise NotImplementedError

    def given_name(self) -> str:
        raise NotImplementedError

    def awaited(self) -> "SimTask | str | None":
        """What it waits for, if its stack does not show that."""
        return None

    def cancel_politely(self) -> bool:
        """Cancel it alone, unless a well-behaved program could not do so now."""
        raise NotImplementedError

    def cancel(self) -> None:
        """Cancel it, through any shield."""
        raise NotImplementedError

    def kill(self) -> None:
        """End it, though it has refused to."""
        raise NotImplementedError


T = TypeVar("T", bound=SimTask)


class SimTasks:
    def __init__(self, schedule: Schedule, cancel_rate: float) -> None:
        self.alive: dict[SimTask, None] = {}
        """The test's own."""
        self.cancel_rate = cancel_rate
        self.has_cancelled = self.does_io = False
        self._schedule = schedule
        self._numbers = count(1)
        self._names: Counter[str] = Counter()

    def add(self, kind: Callable[[int, int, int, bool], T], is_own: bool) -> T:
        """Call it where the task is started, or first woken."""
        cause = self._schedule.cause()
        task = kind(next(self._numbers), cause.child_key(), cause.causers | cause.actor.bit, is_own)
        if task.number == 1:
            task.is_test, task.name = True, "the test"
        elif is_own:
            self._note_starter(task, cause.actor)
        if is_own:
            self.alive[task] = None
        return task

    def _note_starter(self, task: SimTask, starter: Actor) -> None:
        """The test's tasks are those that its own functions start. A method or a library that
        starts one does so for itself, and would not expect anyone else to cancel it.
        """
        frames, through = (frame for frame, _ in walk_stack(sys._getframe())), set()
        for frame in frames:
            if not places.is_loops(frame) and frame.f_code.co_name not in _COMPREHENSIONS:
                break
            through.add(frame.f_code.co_name)
        task.is_runtimes = places.module_of(frame).startswith("timelane.")
        if not (self.cancel_rate and isinstance(starter, SimTask) and starter.is_test):
            return
        code = frame.f_code
        is_method = code.co_argcount > 0 and code.co_varnames[0] in ("self", "cls")
        if places.is_users(frame) and not (is_method and _has_users_caller(frames)):
            task.is_test = "wait_for" in through
            task.may_be_cancelled = through.isdisjoint(("wait_for", "shield"))

    def remove(self, task: SimTask) -> None:
        self.alive.pop(task, None)

    def name_of(self, task: SimTask) -> str:
        if not task.name:
            name = task.given_name().rpartition(".")[2]
            name = "task" if name == "functools" else name  # What anyio calls a `partial`.
            self._names[name] += 1
            task.name = name if self._names[name] == 1 else f"{name} #{self._names[name]}"
        return task.name

    def before_step(self, task: SimTask, event: Event) -> None:
        task.last_step = self._schedule.steps
        self.name_of(task)
        if task.cancellation is not None:
            self._cancel(task, event)

    def after_step(self, task: SimTask, event: Event) -> None:
        """Unless it has ended."""
        stack = await_stack(task.coroutine())
        event.site = places.site_of(stack)
        self.does_io = self.does_io or places.does_io(stack)
        if task.may_be_cancelled:
            self._plan_cancellation(task, event)

    def _plan_cancellation(self, task: SimTask, event: Event) -> None:
        """Half come during the wait. The others come when it is over, just before the task's next
        step, which is the moment that programs most often get wrong.
        """
        if (drawn := self._schedule.draw("cancel", event, self.cancel_rate)) is not None:
            task.cancellation = planned = self._schedule.make(CANCEL, int)
            planned.action, planned.site = partial(self._cancel, task, planned), event.site
            planned.causers = 0
            if drawn < 0.5:
                self._schedule.post(planned)

    def _cancel(self, task: SimTask, event: Event) -> None:
        assert task.cancellation is not None
        task.cancellation.turn_off()
        task.cancellation = None
        if self.cancel_rate and task.cancel_politely():
            task.may_be_cancelled, self.has_cancelled = False, True
            event.fault = "is cancelled" if event.kind is CANCEL else "is cancelled as it wakes"

    def describe(self, moving_since: int | None = None) -> list[str]:
        """Where each task is waiting, and for what. Those that have run lately come last."""
        tasks = list(self.alive)
        moving = [] if moving_since is None else [t for t in tasks if t.last_step > moving_since]
        tasks = [*(each for each in tasks if each not in set(moving)), *moving]
        lines = []
        for task in tasks[:MAX_DESCRIBED]:
            lines += self._describe(task, "was still running," if task in moving else "was waiting")
        if len(tasks) > MAX_DESCRIBED:
            lines.append(f"... and {len(tasks) - MAX_DESCRIBED} more tasks")
        return lines

    def _describe(self, task: SimTask, state: str) -> list[str]:
        stack = await_stack(task.coroutine())
        site, awaited = places.site_of(stack), task.awaited()
        if (function := places.awaited_function(stack)) is not None:
            reason = f" in {function}"
        elif awaited is not None:
            reason = f" for {self.name_of(awaited) if isinstance(awaited, SimTask) else awaited}"
        else:
            reason = ""
        lines = [f"{self.name_of(task)} {state} at {describe_site(site)}{reason}"]
        details = [places.source_of(site)]
        for frame in stack:
            if frame.f_code.co_name == "until_settled" and not places.is_users(frame):
                points = [point for choice in frame.f_locals["choices"] for point in choice]
                details += run_locked(explain, points).splitlines()
        return lines + [f"    {line}" for line in details if line]


def _has_users_caller(frames: Iterable[FrameType]) -> bool:
    """Whether any of the task's `frames` is the user's. A test that is a method has none such."""
    for frame in frames:
        if places.module_of(frame).startswith(__package__):
            return False
        if places.is_users(frame):
            return True
    return False
