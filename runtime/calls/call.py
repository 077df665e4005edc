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
from ...queues.memory.budget import Account, Holding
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
from .entry import Entry
from .instance import Instance
from .invocation import Caller, Invocation
from .ordering import PlaceInLine
from .signature import Outputs
from .staging import Staging


class Call(Operation):
    """Every call is one of these, however it is made, and whether or not it ever has to wait.

    It has a plan, an executor for its present state, an account for its memory, and, if its
    function has state, a place in line and a transaction. `queues/lifecycle.py` lists the states.
    """

    __slots__ = (
        *("signature", "plan", "transaction", "task_loop", "timeout", "gives_arrays"),
        *("_instance", "_entry", "_inputs", "_binding", "_staging", "_caller", "_host_call"),
        *("_executor", "_account", "_place", "_timer", "_copies", "_caller_runs"),
    )

    kind = "module"

    def __init__(
        self,
        instance: Instance,
        entry: Entry,
        args: Sequence[Any],
        waker: Waker | None,
        wait: Waitable,
        priority: int,
        timeout: float | None,
    ) -> None:
        """Checks the inputs and the options. Async host calls run on `waker`'s loop."""
        self._inputs, self._binding, are_usable = entry.bind(args)
        Operation.__init__(
            self, instance.device_state, None, () if wait is None else points_of(wait)
        )
        self.signature, self.timeout = entry.signature, timeout
        self._instance: Any = instance
        self._entry: Any = entry
        self.plan: Any = None
        """Set once it is the call's turn."""
        self.gives_arrays = False
        self.transaction: Transaction | None = None
        self.task_loop: Waker | None = None
        """Set if a task there awaits the call from its start."""
        self._caller = Caller(waker, contextvars.copy_context()) if entry.has_host_calls else None
        self._host_call: object = inside_host_call.get()
        self._staging: Staging | None = None
        self._executor: Executor | None = None
        self._account: Account | None = None
        self._place: PlaceInLine | None = None
        self._timer: Timer | None = None
        self._caller_runs: CallerRuns | None = None
        self._copies: dict[int, Array] | None = None
        """The outputs that have been given out through a `Pending`."""
        if priority != 0:
            self.priority = check_priority(priority)
        if timeout is not None:
            self.timeout = check_timeout(timeout)
            if self.timeout == 0:
                self.wait += ((Counter(0, "time to start"), 1),)
        if not are_usable:
            self._staging, self._inputs = Staging(entry, self._inputs, False), ()
            self.wait += self._staging.expect(self.device_state.budget.limit)

    @any_thread
    def _staged(self) -> Staging:
        if self._staging is None:
            self._staging, self._inputs = Staging(self._entry, self._inputs, True), ()
        return self._staging

    @any_thread
    def take_snapshot(self) -> None:
        """Copy the inputs now, so that the caller may change them."""
        self._staged().take_snapshot(self.device_state)
        self._copies = {}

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
            self._place = PlaceInLine(instance.lines, self._entry.groups, self)
            self.wait += self._place.earlier
        if self._staging is not None and (nbytes := self._staging.snapshot_bytes):
            plan = None if self._binding is None else self._binding.plan
            claim = 0 if plan is None else plan.claim
            self.device_state.budget.check_snapshot(nbytes, claim, are_reached(self.wait))
        self.device_state.admit()

    def on_suspend(self) -> None:
        instance, groups = self._instance, self._entry.groups
        if groups and self._place is None and (self.error is None or self.transaction is not None):
            self._place = PlaceInLine(instance.lines, groups, self)
        if self._place is not None:
            self._place.take()
        instance.calls[self] = None
        if self.error is not None:
            return
        if self.state is WAITING:
            self._open_account()
            if self._staging is not None:
                self._staging.let_go()
        if self.timeout == 0:
            self._expire()
        elif self.timeout is not None:
            self._timer = Timer(self.timeout, self._expire)

    def _expire(self) -> None:
        self.fail(timed_out(self.timeout, ((self, 1),)))

    def proceed(self) -> bool:
        staging = self._staging
        if self.state is READY:
            if (plan := self.plan) is None:
                if (binding := self._binding) is None:
                    binding = self._binding = self._staged().resolve_pending(self.device_state)
                plan = binding.plan
                if self._entry.groups:
                    instance = self._instance
                    self.transaction = Transaction(instance.store)
                    if (plan := instance.store.steady.get(binding)) is None:
                        if instance.fork_error is not None:
                            raise InputError(str(instance.fork_error))
                        staging = self._staged()
                        plan = staging.plan_state(instance, self.transaction, binding)
                self.plan = plan
            is_lent = (
                plan.is_small and staging is None and self.device_state.budget.lend(plan.claim)
            )
            if not is_lent and not self._reserve():
                if staging is not None:
                    staging.let_go()
                return False
            if staging is not None and (copying := staging.copy(self.device_state)) is not None:
                self.state, self._executor = COPYING, copying
        if self.state is not RUNNING:
            if self._executor is not None and not self._executor.proceed(self):
                return False
            self.state, plan, transaction = RUNNING, self.plan, self.transaction
            for observer in self.device_state.observers:
                observer.granted(self)
            inputs, state = self._inputs, () if transaction is None else transaction.read
            if staging is not None:
                inputs = staging.passed_inputs()
                state = () if transaction is None else staging.state(transaction)
            self.gives_arrays = plan.gives_arrays
            self._executor = plan.start(
                self, inputs, state, transaction, self._account, self._caller
            )
        if self._executor is not None and not self._executor.proceed(self):
            return False
        if staging is not None:
            staging.finish(self._instance, self.result[1])
        return True

    def _open_account(self) -> Account:
        budget, account, staging = self.device_state.budget, self._account, self._staging
        if account is None:
            account = self._account = Account(self, Holding.UNSTARTED)
            if staging is not None and staging.snapshot_bytes:
                budget.set_used(account, staging.snapshot_bytes)
        if plan := self.plan or (self._binding and self._binding.plan):
            copies = 0 if staging is None else staging.snapshot_bytes + staging.nbytes
            account.claim = copies + plan.claim + plan.nested
            if self._host_call is not None:
                self._tell_outer_call(self._host_call, account, plan)
        budget.open(account)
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
        budget, account, plan = self.device_state.budget, self._open_account(), self.plan
        nbytes = plan.upfront + (0 if self._staging is None else self._staging.nbytes)
        if account.used:
            budget.check_fits(account.used + nbytes)
        return budget.take(account, nbytes, plan.holding)

    def clean_up(self) -> bool:
        if self._timer is not None:
            self._timer.clear()
        transaction = self.transaction
        if self.error is None:
            # First, so that what the call hands on to its instance is never counted twice.
            if self._account is not None:
                self.device_state.budget.close(self._account)
            if transaction is not None and self._entry is not None:
                transaction.commit(self._entry.own)
                if self.task_loop is None:  # Else it may be revoked.
                    self.transaction = None
        elif not self._stop():
            return False
        if self._place is not None:
            self._place.leave()
        if self._is_known and self._instance is not None:
            self._instance.forget(self)
        self._inputs = ()
        self._instance = self._entry = self._staging = self.plan = self._binding = None
        self._executor = self._caller = self._host_call = None
        return True

    def _stop(self) -> bool:
        """For a call that has failed. Says whether its work is over and its state is back."""
        executor = self._executor
        is_over = executor is None or executor.stop()
        if is_over and self._account is not None:
            self.device_state.budget.close(self._account)
        # The next call on the state does not wait for a host call that cannot be stopped.
        if not is_over and not (isinstance(executor, Invocation) and executor.is_quiet):
            return False
        if self.transaction is not None and not self.transaction.roll_back(self):
            return False
        self.transaction = self.result = None
        if self._place is not None:
            self._place.leave()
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
        return self._account is not None and waits_for_user(self.device_state.budget, self._account)

    def label(self) -> str:
        return f"call of {self.signature.name!r}"

    def describe(self, value: int) -> str:
        return super().describe(value) + describe_line(self.device_state.budget, self._account)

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
        is_whole = len(keys) <= 1 and not self.signature.has_labels
        return self._select(keys, self._tensor if is_whole else self._view)

    @any_thread
    def _tensor(self, index: int) -> DeviceTensor:
        memories, shapes = self.result
        dtype = self.signature.output_dtypes[index]
        return DeviceTensor(
            self.device_state.budget.allocator, memories[index], shapes[index], dtype
        )

    @any_thread
    def _view(self, index: int) -> Array:
        allocator, memory, shape, dtype = self._tensor(index)
        return allocator.download(memory, shape, dtype)

    @any_thread
    def _copy(self, index: int) -> Array:
        view = self._view(index)
        return view.copy() if self.device_state.budget.allocator.shares_host_memory else view

    @any_thread
    def _select(self, keys: Keys, output: Callable[[int], Any]) -> Any:
        """A lone output comes back bare, but a `Pending` still names it as one of several."""
        names = self.signature.output_names
        if not keys:
            return self.signature.pack([output(index) for index in range(len(names))])
        index = Outputs(range(len(names)), names)[keys[0]]
        return select(self.signature.decode(index, output(index)), keys[1:])
