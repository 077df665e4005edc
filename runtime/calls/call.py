"""One call of a module: a single operation, from its inputs to its results."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Sequence
from typing import Any

from ...errors import DeviceClosed, InputError
from ...queues.lifecycle import COPYING, READY, RUNNING, WAITING
from ...queues.loops.fence import Fence, Waitable, points_of
from ...queues.loops.timers import Timer
from ...queues.loops.waiting import inside_host_call
from ...queues.loops.wakers import Waker
from ...queues.memory.allocator import DeviceTensor
from ...queues.memory.budget import UNSTARTED, Account
from ...queues.operation import CallerRuns, Keys, Operation, select
from ...queues.ops.allocation import describe_line, waits_for_user
from ...queues.ops.execution import Executor
from ...queues.timeline.base import Point, are_reached
from ...queues.timeline.counter import Counter
from ...queues.timeline.critical_section import any_thread
from ...queues.timeline.explain import timed_out
from ...scheduler.ir.program import Array
from ...support.checks import check_priority, check_timeout
from ..state.transaction import Transaction
from .entry import Entry, Unstaged
from .instance import Instance
from .invocation import Caller, Invocation
from .ordering import PlaceInLine
from .plans import Plan, Starting
from .signature import Outputs
from .staging import Staging


class Call(Starting):
    """Every call is one of these, however it is made, and whether or not it ever has to wait.

    It has a plan, an executor for its present state, an account for its memory, and, if its
    function has state, a place in line and a transaction. `queues/lifecycle.py` lists the states.
    """

    __slots__ = (
        "signature",
        "plan",
        "task_loop",
        "gives_arrays",
        "_instance",
        "_entry",
        "_inputs",
        "_binding",
        "_staging",
        "_executor",
        "__dict__",
    )

    kind = "module"

    # Most calls never set these.
    timeout: float | None = None
    _host_call: object = None
    """The one that this call was made in."""
    _place: PlaceInLine | None = None
    _timer: Timer | None = None
    _caller_runs: CallerRuns | None = None
    _copies: dict[int, Array] | None = None
    """The outputs that have been given out through a `Pending`."""

    def __init__(
        self,
        instance: Instance,
        entry: Entry,
        args: Sequence[Any],
        waker: Waker | None,
        task_loop: Waker | None,
        wait: Waitable,
        priority: int,
        timeout: float | None,
    ) -> None:
        """Checks the inputs and the options. Async host calls run on `waker`'s loop, which is also
        the `task_loop` if a task there awaits the call from its start.
        """
        self._inputs, self._binding, self.plan = entry.bind(args)
        Operation.__init__(self, instance.device_state, None)
        self.signature, self.task_loop = entry.signature, task_loop
        self._instance: Any = instance
        self._entry: Any = entry
        self.transaction = self.account = None
        self._staging: Staging | None = None
        self._executor: Executor | None = None
        if entry.has_host_calls:
            self.caller = Caller(waker, contextvars.copy_context())
        if wait is not None:
            self.wait = points_of(wait)
        if priority != 0:
            self.priority = check_priority(priority)
        if timeout is not None:
            self.timeout = check_timeout(timeout)
            if self.timeout == 0:
                self.wait += ((Counter(0, "time to start"), 1),)
        if type(self._inputs) is Unstaged:
            self._staging, self._inputs = Staging(entry, self._inputs), ()
            self.wait += self._staging.expect(self.device_state.budget)

    @any_thread
    def _staged(self) -> Staging:
        if self._staging is None:
            self._staging, self._inputs = Staging(self._entry, self._inputs), ()
        return self._staging

    @any_thread
    def take_snapshot(self) -> None:
        """Copy the inputs now, so that the caller may change them."""
        self._staged().take_snapshot(self.device_state)
        self._copies, self._is_known = {}, True
        self.keep_on_device()

    @any_thread
    def keep_on_device(self) -> None:
        """Before it is submitted: its outputs will be taken through a `Pending`, if at all."""

    # Its way through the states.

    def submit_with(self, caller_runs: CallerRuns, signal: Fence | None) -> None:
        """`submit`, for a caller who then blocks. It is of use only if the call starts at once."""
        try:
            self._caller_runs = caller_runs
            self.submit(signal)
        finally:
            self._caller_runs = None

    def admit(self) -> None:
        instance = self._instance
        if instance.drained is not None:
            raise DeviceClosed("the module is closed")
        if instance.calls and self._entry.groups:
            self._place = instance.lines.next_place(self._entry.groups, self)
            self.wait += self._place.earlier
        if self._staging is not None and (nbytes := self._staging.snapshot_bytes):
            plan = None if self._binding is None else self._binding.plan
            claim = 0 if plan is None else plan.claim
            self.device_state.budget.check_snapshot(nbytes, claim, are_reached(self.wait))
        self.device_state.admit()

    def on_suspend(self) -> None:
        instance = self._instance
        if self._place is not None:
            self._place.take()
        elif self.transaction is not None or (self._entry.groups and self.error is None):
            instance.lines.lone_call = self
        instance.calls[self] = None
        if self.error is not None:
            return
        if self.state is WAITING:
            self.device_state.budget.open(self._claim())
            if self._staging is not None:
                self._staging.let_go()
        if self.timeout == 0:
            self._expire()
        elif self.timeout is not None:
            self._timer = Timer(self.timeout, self._expire)

    def take_place(self) -> None:
        """Something is about to wait behind this call, which has been alone on its state."""
        if self._place is None:
            self._place = PlaceInLine(self._instance.lines, self._entry.groups, self)
        self._place.take()

    def _expire(self) -> None:
        self.fail(timed_out(self.timeout, ((self, 1),)))

    def proceed(self) -> bool:
        if self.state is not RUNNING:
            plan = self.plan or self._plan_in_turn()
            if (staging := self._staging) is None:
                is_lent = plan.is_small and self.device_state.budget.lend(plan.claim)
                if not is_lent and not self._reserve():
                    return False
                inputs, state = self._inputs, self.transaction.read if self.transaction else ()
            elif self._stage(staging):
                inputs, state = staging.passed_inputs(), staging.state(self.transaction)
            else:
                return False
            self.state, self.gives_arrays = RUNNING, plan.gives_arrays
            for observer in self.device_state.observers:
                observer.granted(self)
            start = plan.start
            self._executor = start(self, inputs, state)
        if self._executor is not None and not self._executor.proceed(self):
            return False
        if self._staging is not None:
            self._staging.finish(self._instance, self.result[1])
        return True

    def _plan_in_turn(self) -> Plan:
        """For a call whose plan had to wait for its inputs, or for the state."""
        if (binding := self._binding) is None:
            binding = self._binding = self._staged().resolve_pending(self.device_state)
        plan, instance = binding.plan, self._instance
        if self._entry.groups:
            self.transaction = Transaction(instance.store)
            if (plan := instance.store.steady.get(binding)) is None:
                if instance.fork_error is not None:
                    raise InputError(str(instance.fork_error))
                plan = self._staged().plan_state(instance, self.transaction, binding)
        assert plan is not None
        self.plan = plan
        return plan

    def _stage(self, staging: Staging) -> bool:
        """Take the memory and make the copies. Says whether that is done."""
        if self.state is READY:
            if not self._reserve():
                staging.let_go()
                return False
            if (copying := staging.copy(self.device_state)) is not None:
                self.state, self._executor = COPYING, copying
        return self._executor is None or self._executor.proceed(self)

    def _claim(self) -> Account:
        """Its account, with the claim as far as that is known by now."""
        account, staging, copies = self.account, self._staging, 0
        if account is None:  # That is so only while it is being submitted.
            account = self.account = Account(self, UNSTARTED)
            if (host_call := inside_host_call.get()) is not None:
                self._host_call = host_call
            if staging is not None and staging.snapshot_bytes:
                self.device_state.budget.set_used(account, staging.snapshot_bytes)
        if staging is not None:
            copies = staging.snapshot_bytes + staging.nbytes
        if plan := self.plan or (self._binding and self._binding.plan):
            account.claim = copies + plan.claim + plan.nested
            if self._host_call is not None:
                self._tell_outer_call(self._host_call, account, plan)
        return account

    def _tell_outer_call(self, host_call: object, account: Account, plan: object) -> None:
        """If this is made in a call's host call, have later calls like that one leave it room."""
        if isinstance(host_call, Operation) and host_call.device_state is self.device_state:
            outer = host_call.owner
            if isinstance(outer, Call) and outer.plan is not None:
                account.is_nested = True
                if outer.plan is not plan:
                    outer.plan.nested = max(outer.plan.nested, account.claim)

    def _reserve(self) -> bool:
        budget, account, plan = self.device_state.budget, self._claim(), self.plan
        assert plan is not None
        nbytes = plan.upfront if self._staging is None else plan.upfront + self._staging.nbytes
        if account.used:
            budget.check_fits(account.used + nbytes)
        return budget.take(account, nbytes, plan.holding)

    def clean_up(self) -> bool:
        if self.error is None:
            # First, so that what the call hands on to its instance is never counted twice.
            if self.account is not None:
                self.device_state.budget.close(self.account)
            if self.transaction is not None and self._entry is not None:
                self.transaction.commit(self._entry.own)
                if self.task_loop is None:  # Else it may be revoked.
                    self.transaction = None
        elif not self._stop():
            return False
        if self._is_known and self._instance is not None:  # Else it dies with its caller's frame.
            if self._timer is not None:
                self._timer.clear()
            self._leave_line()
            self._instance.forget(self)
            self._inputs = ()
            self._instance = self._entry = self._staging = self._executor = None
            self.plan = self._binding = None
            if self.caller or self._host_call:
                self.caller = self._host_call = None
        return True

    def _leave_line(self) -> None:
        if self._place is not None:
            self._place.leave()
        if self._instance is not None and self._instance.lines.lone_call is self:
            self._instance.lines.lone_call = None

    def _stop(self) -> bool:
        """For a call that has failed. Says whether its work is over and its state is back."""
        if self._timer is not None:
            self._timer.clear()
        executor = self._executor
        is_over = executor is None or executor.stop()
        if is_over and self.account is not None:
            self.device_state.budget.close(self.account)
        # The next call on the state does not wait for a host call that cannot be stopped.
        if not is_over and not (isinstance(executor, Invocation) and executor.is_quiet):
            return False
        if self.transaction is not None and not self.transaction.roll_back(self):
            return False
        self.transaction = self.result = None
        self._leave_line()
        return is_over

    def orphan(self) -> None:
        if self._executor is not None:
            self._executor.orphan()
        if self.transaction is not None and self.transaction.undo_log is not None:
            self.transaction.undo_log.orphan()

    # What others ask of it.

    def is_reading(self) -> bool:
        """Once it has failed: whether a workgroup may still be reading its inputs."""
        return self._executor is not None and self._executor.is_reading()

    def awaiting_loop(self) -> Waker | None:
        return self.task_loop

    def blocked_caller(self) -> CallerRuns | None:
        return self._caller_runs

    def is_active(self) -> bool:
        return self._executor is not None and not isinstance(self._executor, Invocation)

    def needs(self, value: int) -> Sequence[Point] | None:
        parts = self._executor.parts.running if isinstance(self._executor, Invocation) else ()
        return [*self.wait, *((part, 1) for part in parts)]

    def needs_host(self) -> bool:
        return self.account is not None and waits_for_user(self.device_state.budget, self.account)

    def label(self) -> str:
        return f"call of {self.signature.name!r}"

    def describe(self, value: int) -> str:
        return super().describe(value) + describe_line(self.device_state.budget, self.account)

    def input_shapes(self) -> list[tuple[str, object]]:
        """Only until it starts."""
        names, inputs = self.signature.required_names, self._inputs
        if self._staging is not None:
            names, inputs = self.signature.argument_names, self._staging.inputs
        given = zip(names, inputs, strict=False)
        return [(name, getattr(x, "shape", "pending")) for name, x in given if x is not None]

    # Its results, once it has settled. They stay on the device until the host asks for them.

    @any_thread
    def hand_over(self) -> list[Array]:
        """The outputs themselves, for a caller who is the only one to have the call."""
        if self.error is not None:
            self.check()
        self.transaction = None
        if self.gives_arrays:
            return self.result[0]  # type: ignore[no-any-return]
        download = self.device_state.budget.allocator.download
        return [*map(download, *self.result, self.signature.output_dtypes)]

    def outcome(self, keys: Keys = ()) -> Any:
        """A copy, the same one each time, as a later call may be chained to the original."""
        self.check()
        copies = {} if self._copies is None else self._copies

        def copy_of(index: int) -> Array:
            return copies[index] if index in copies else copies.setdefault(index, self._copy(index))

        return self._select(keys, copy_of)

    def argument(self, keys: Keys) -> Any:
        self.check()
        return self._select(keys, self._copy)

    def operand(self, keys: Keys) -> Any:
        return self._select(keys, self._tensor if self._is_whole(keys) else self._view)

    @any_thread
    def _is_whole(self, keys: Keys) -> bool:
        return len(keys) <= 1 and not self.signature.has_labels

    @any_thread
    def _index_of(self, key: int | str) -> int:
        names = self.signature.output_names
        index: int = Outputs(range(len(names)), names)[key]
        return index

    @any_thread
    def _tensor(self, index: int) -> DeviceTensor:
        memories, shapes = self.result
        dtype = self.signature.output_dtypes[index]
        return DeviceTensor(
            self.device_state.budget.allocator, memories[index], shapes[index], dtype
        )

    @any_thread
    def _view(self, index: int) -> Array:
        return self._tensor(index).on_host()

    @any_thread
    def _copy(self, index: int) -> Array:
        return self._view(index).copy()

    @any_thread
    def _select(self, keys: Keys, output: Callable[[int], Any]) -> Any:
        """A lone output comes back bare, but a `Pending` still names it as one of several."""
        names = self.signature.output_names
        if not keys:
            return self.signature.pack([output(index) for index in range(len(names))])
        index = self._index_of(keys[0])
        return select(self.signature.decode(index, output(index)), keys[1:])
