"""The life of a submitted operation: it waits, runs, and signals."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from time import perf_counter_ns
from types import TracebackType
from typing import Any, ClassVar, NamedTuple, TypeAlias

from ..errors import Cancelled, DeviceClosed, InputError, OutOfMemory
from .device_state import CLOSED, GenericDeviceState
from .lifecycle import NEW, READY, RETIRED, RUNNING, STOPPING, WAITING
from .loops.fence import Fence, failed_through, fence_of, instead_got
from .loops.wakers import Waker
from .memory.allocator import Allocator, DType
from .memory.budget import Budget
from .memory.storage import Storage
from .timeline.base import Point, Points, Timeline, first_failure
from .timeline.counter import Counter
from .timeline.critical_section import Action, any_thread, schedule
from .timeline.sites import Site, describe_site

Keys = tuple[int | str, ...]
Wanted = tuple[Allocator, DType]
"""Where a call takes a tensor as it is, and of which dtype."""
Signals = Sequence[tuple[Counter, int]]
DeviceState: TypeAlias = "GenericDeviceState[Operation, Observer]"


class Operation(Timeline):
    """Work that starts when its waits are met. With no body, as here, it is a barrier.

    It is its own timeline, at 1 once it has succeeded. It *settles* when it succeeds or fails, and
    *retires* when its body can touch nothing any more. Cancelling settles it at once, which may be
    long before it retires. Whatever happens to it only notes the fact and wakes it, and `advance`
    then does what the facts call for.
    """

    __slots__ = (
        *("device_state", "site", "wait", "signals", "priority", "owner", "state", "result"),
        *(
            "batch",
            "submitted_at",
            "serial",
            "_met",
            "_is_midway",
            "_is_known",
            "_is_inherited",
            "_traceback",
        ),
    )

    kind: ClassVar[str] = "barrier"

    # Most operations never need these, so they are set only when they come to matter.
    serial: int
    """Its place in the order of submission, once it has been suspended."""
    _is_inherited: bool
    _traceback: TracebackType | None

    def __init__(
        self,
        device_state: DeviceState,
        site: Site,
        wait: Points = (),
        owner: Operation | None = None,
    ) -> None:
        """`owner` is the call that this is part of; an operation without one is the user's own."""
        self.value = self._met = self.submitted_at = 0
        self.error = self.watchers = None
        self.result: Any = None
        self.batch: Batch | None = None
        """Set once its native kernels have run."""
        self.device_state = device_state
        self.site = site
        self.wait = wait
        self.signals: Signals = ()
        self.priority: int = 0 if owner is None else owner.priority
        self.owner = owner
        self.state = NEW
        self._is_midway = self._is_known = False
        """The second says whether anything but its submitter may have to be told of its end."""

    @property
    def fence(self) -> Fence:
        return fence_of((self, 1))

    @property
    def is_settled(self) -> bool:
        return self.value == 1 or self.error is not None

    def submit(self, signal: Fence | None = None) -> None:
        """Hand the operation to its device, or raise and change nothing."""
        if signal is not None:
            self.signals = check_signal(signal, self.wait)
        self.admit()
        try:
            self.state = WAITING
            if self.device_state.tallies:
                self.submitted_at = perf_counter_ns()
            if signal is not None or self.device_state.observers:
                self._announce()
            self.advance()
        except BaseException:
            if self.state is not NEW:
                schedule(self.advance)
                self.fail(self._interruption())
            raise

    def _announce(self) -> None:
        self._is_known = True
        for counter, value in self.signals:
            counter.promise(value, self)
        for observer in self.device_state.observers:
            observer.submitted(self)

    def wake(self, error: BaseException | None = None) -> None:
        schedule(self.advance)

    def fail(self, error: BaseException, is_inherited: bool = False) -> None:
        """Settle with `error`, and stop the body. It does nothing if the operation has settled."""
        if not self.value and self.error is None and self.state is not NEW:
            schedule(self.advance)
            self._is_inherited, self._traceback = is_inherited, error.__traceback__
            self.error, self._is_known = error, True

    def advance(self) -> None:
        """Do whatever is due. Safe to repeat, even after an interruption at any point."""
        if self.value or self.error is not None:
            pass
        elif self._is_midway:  # Going forward cannot be repeated, but cleaning up can.
            self.fail(self._interruption())
        else:
            self._is_midway = True
            try:
                if self.state is not WAITING:
                    has_succeeded = self.proceed()
                elif has_succeeded := not self.wait or self._pass_waits():
                    self.state = READY
                    for observer in self.device_state.observers:
                        observer.ready(self)
                    has_succeeded = self.proceed()
                if self.error is None:
                    if not has_succeeded:
                        self._suspend()
                        self._is_midway = False
                        return
                    self.value = 1
            except MemoryError as error:
                self.fail(error if isinstance(error, OutOfMemory) else _refused(error))
            except Exception as error:
                self.fail(error)
        if self.state is RETIRED:
            return
        if self._is_known:
            self._conclude()
        else:
            self.clean_up()
            self.state = RETIRED
        if self.submitted_at:
            nanoseconds, self.submitted_at = perf_counter_ns() - self.submitted_at, 0
            for tally in self.device_state.tallies:
                tally(self, nanoseconds)

    def _pass_waits(self) -> bool:
        """It watches one point at a time, since it needs them all to settle anyway."""
        wait = self.wait
        for position in range(self._met, len(wait)):
            timeline, value = wait[position]
            if timeline.value < value and timeline.error is None:
                if self.runs_ahead_of(timeline, value):
                    continue
                self._met = position
                timeline.watch(value, self.wake)
                return False
        if (error := first_failure(wait)) is not None:
            self.fail(error, is_inherited=True)
        return error is None

    def _suspend(self) -> None:
        device_state = self.device_state
        if self not in device_state.operations:
            self._is_known, self.serial = True, device_state.submissions
            device_state.operations[self] = None
            if self.owner is None:
                device_state.pending.add(self)
            self.on_suspend()
        if device_state.budget.waiting:
            device_state.note_change()

    def _conclude(self) -> None:
        device_state = self.device_state
        if self.state is WAITING and self.wait:
            timeline, value = self.wait[self._met]
            timeline.unwatch(value, self.wake)
        is_over = self.clean_up()
        if self.state is not STOPPING:
            for observer in device_state.observers:
                observer.settled(self)
            for counter, value in self.signals:
                if self.error is None:
                    counter.rise(0)
                elif counter.value < value:
                    counter.fail(self.error)
            if self.watchers is not None:
                self.notify()
        if self.owner is None:
            device_state.pending.discard(self)
        else:
            self.owner.wake()
        if is_over:
            device_state.forget(self)
            self.state, self.wait, self.signals = RETIRED, (), ()
        elif self.state is not STOPPING:
            self.serial, device_state.operations[self] = device_state.submissions, None
            self.on_suspend()
            self.state = STOPPING

    def _interruption(self) -> Cancelled:
        return Cancelled(f"{self.label()} was cancelled: its thread was interrupted")

    # A kind of operation overrides some of these.

    def admit(self) -> None:
        """Raise if the operation is refused."""
        if self.owner is None:
            self.device_state.admit()
        elif self.device_state.phase is CLOSED:
            raise DeviceClosed("the device is closed")

    def runs_ahead_of(self, timeline: Timeline, value: int) -> bool:
        """Whether it may start before this point of its waits, as its device keeps the order."""
        return False

    def note_queued(self) -> None:
        """Its executor has put all of its body on the queue of a device that keeps the order."""

    def proceed(self) -> bool:
        """Take the body as far as it can go without waiting, and say whether it has succeeded."""
        return True

    def on_suspend(self) -> None:
        """It will outlast the critical section that submitted it. Must be safe to repeat."""

    def clean_up(self) -> bool:
        """It has settled. Stop the body, let go of what that no longer needs, and say whether it
        is over. Must be safe to repeat.
        """
        return True

    def orphan(self) -> None:
        """The threads that were running its body are gone, as after a fork."""

    def break_off(self) -> None:
        """Its device has closed, and it has failed. End what would otherwise wait for ever."""

    def awaiting_loop(self) -> Waker | None:
        """That of the task which waits for it from the start, if one does."""
        return None if self.owner is None else self.owner.awaiting_loop()

    def blocked_caller(self) -> CallerRuns | None:
        """This thread, if it has nothing to do but wait for this operation."""
        return None

    @any_thread
    def label(self) -> str:
        return self.kind

    def describe(self, value: int) -> str:
        running = ", ready or running" if self.state is RUNNING else ""
        return f"{self.label()} submitted at {describe_site((self.owner or self).site)}{running}"

    def needs(self, value: int) -> Sequence[Point] | None:
        return self.wait

    @any_thread
    def readable(self, keys: Keys, wanted: Wanted | None = None) -> Points:
        """Its own point, and any that come later, before the host or a device can take that part of
        the result.
        """
        return ((self, 1),)

    # These are for a settled operation.

    @any_thread
    def check(self) -> None:
        """Raise its error, if it has one."""
        if self.error is not None:
            if self._is_inherited:
                raise failed_through(self.error)
            raise self.error.with_traceback(self._traceback)

    @any_thread
    def outcome(self, keys: Keys = ()) -> Any:
        """The result as the user gets it, indexed by each of `keys`."""
        self.check()
        return select(self.result, keys)

    @any_thread
    def argument(self, keys: Keys) -> Any:
        """The result as a host call gets it."""
        return self.outcome(keys)

    @any_thread
    def operand(self, keys: Keys) -> Any:
        """The result as a module's call gets it, which nothing that the user does can change."""
        return select(self.result, keys)

    @any_thread
    def expect_reader(self) -> None:
        """A module's call will ask for `operand`. This is called at any time."""


def select(result: Any, keys: Keys) -> Any:
    return functools.reduce(operator.getitem, keys, result) if keys else result


def _refused(error: MemoryError) -> OutOfMemory:
    return OutOfMemory(f"the system refused memory: {error}")


def check_signal(signal: Fence, wait: Points) -> Signals:
    """The members of `signal`, if an operation that waits for `wait` may signal them."""
    if not isinstance(signal, Fence):
        raise InputError(f"signal= takes a Fence, {instead_got(signal)}")
    waited = dict(wait)
    members = []
    for timeline, value in signal.points:
        if not isinstance(timeline, Counter):
            raise InputError(f"only {timeline.describe(value)} can signal its own fence")
        timeline.check_promise(value)
        if waited.get(timeline, 0) >= value:
            raise InputError(
                f"an operation cannot wait on its own signal: it would signal {value} on "
                f"{timeline.label()} only after that reaches {waited[timeline]}"
            )
        members.append((timeline, value))
    return members


def _nothing() -> None:
    pass


class CallerRuns:
    """Work for a thread that blocks on an operation, and so may as well run it."""

    work: Action = staticmethod(_nothing)
    """Without the lock. It returns within some tens of milliseconds."""
    leave: Action = staticmethod(_nothing)
    """Under the lock, after `work` or in its place. Safe to repeat."""


class Access(NamedTuple):
    """The bytes that a command or a view may touch."""

    storage: Storage
    start: int
    stop: int
    writes: bool


Batch = tuple[int, int]
"""Submissions that ran in lock-step: when they began, or 0 on the caller's thread, and how many."""
ALONE: Batch = 0, 1


class Observer:
    """How traces and the simulator see what one device does.

    It is called from any thread, mostly under the lock, so each method must be quick and must not
    submit. Times are `time.perf_counter_ns`.
    """

    def submitted(self, operation: Operation) -> None:
        """It was accepted, and has not started."""

    def ready(self, operation: Operation) -> None:
        """Its waits are met."""

    def granted(self, operation: Operation) -> None:
        """A call has the memory to start."""

    def settled(self, operation: Operation) -> None:
        """It has just succeeded or failed."""

    def touching(self, operation: Operation, wave: Sequence[tuple[str, Sequence[Access]]]) -> None:
        """These named commands are about to overlap. Raising fails the operation."""

    def performing(self, operation: Operation, name: str) -> None:
        """This thread is about to run a host call or a workgroup. Raising fails the operation."""

    def performed(self, operation: Operation, name: str, start: int, end: int) -> None:
        """It has run that."""

    def compiled(self, names: Mapping[int, tuple[str, str]]) -> None:
        """A module was compiled. These are the kernel and the source of each logged dispatch."""

    def memory_changed(self, budget: Budget) -> None:
        """Memory was granted or taken back."""
