"""One call of a module: a single operation, from its inputs to its results."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Sequence
from typing import Any

from ...queues.loops.fence import Fence
from ...queues.loops.timers import Timer
from ...queues.loops.waiting import inside_host_call
from ...queues.loops.wakers import Waker
from ...queues.memory.allocator import DeviceTensor, Memory
from ...queues.memory.budget import Account, Holding
from ...queues.operation import Guest, Keys, Operation, select
from ...queues.ops.allocation import describe_line, waits_for_user
from ...queues.ops.execution import Executor
from ...queues.states import COPYING, READY, RUNNING, WAITING
from ...queues.timeline.base import Point, Points, are_reached
from ...queues.timeline.counter import Counter
from ...queues.timeline.explain import timed_out
from ...scheduler.ir.program import Array
from .entry import Entry
from .instance import Instance
from .invocation import Caller, Invocation
from .ordering import PlaceInLine
from .plans import Plan
from .signature import Outputs
from .staging import Staging
from .transaction import Transaction


class Call(Operation):
    """It has a plan, an executor for its present state, an account for its memory, and, if its
    function has state, a place in line and a transaction. `queues/states.py` lists the states.

    Make it on the caller's thread. From `submit` on, use it in a step.
    """

    __slots__ = (
        *("signature", "plan", "transaction", "task_loop", "timeout", "_instance", "_entry"),
        *("_inputs", "_staging", "_caller", "_host_call", "_executor", "_account", "_place"),
        *("_timer", "_copies", "_guest"),
    )

    kind = "module"

    def __init__(
        self,
        instance: Instance,
        entry: Entry,
        inputs: Sequence[Any],
        plan: Plan | None,
        staging: Staging | None,
        waker: Waker | None,
        wait: Points,
        priority: int,
        timeout: float | None,
    ) -> None:
        """`inputs` and `plan` come from `Entry.bind`. There is a `staging` unless all inputs are
        given and usable. Async host calls run on `waker`'s loop.
        """
        Operation.__init__(self, instance.ledger, None, wait)
        self.signature = entry.signature
        self.plan: Any = plan
        self.priority, self.timeout = priority, timeout
        self.transaction: Transaction | None = None
        self.task_loop: Waker | None = None
        """Set if a task there awaits the call from its start."""
        self._instance: Any = instance
        self._entry: Any = entry
        self._inputs, self._staging = inputs if staging is None else (), staging
        self._caller = Caller(waker, contextvars.copy_context()) if entry.has_host_calls else None
        self._host_call: object = inside_host_call.get()
        self._executor: Executor | None = None
        self._account: Account | None = None
        self._place: PlaceInLine | None = None
        self._timer: Timer | None = None
        self._guest: Guest | None = None
        self._copies: dict[int, Array] | None = None
        """The outputs that have been given out through a `Pending`."""
        if staging is not None and not staging.is_plain:
            self.wait += staging.expect(self.ledger.budget.limit)
        if timeout == 0:
            self.wait += ((Counter(0, "time to start"), 1),)

    def take_snapshot(self) -> None:
        """Copy the inputs now, so that the caller may change them."""
        self._staging = self._staging or Staging(self._entry, self._inputs, self.plan, True)
        self._staging.take_snapshot(self.ledger)
        self._inputs, self._copies = (), {}

    # Its way through the states.

    def submit_with(self, guest: Guest, signal: Fence | None) -> None:
        """`submit`, for a caller who then blocks. It is of use only if the call starts at once."""
        try:
            self._guest = guest
            self.submit(signal)
        finally:
            self._guest = None

    def admit(self) -> None:
        if self._entry.groups:
            self._place = PlaceInLine(self._instance, self, self._entry.groups)
            self.wait += self._place.earlier
        if self._staging is not None and (nbytes := self._staging.snapshot_bytes):
            claim, can_start = 0 if self.plan is None else self.plan.claim, are_reached(self.wait)
            self.ledger.budget.check_snapshot(nbytes, claim, can_start)
        self._instance.admit()

    def linger(self) -> None:
        if self._place is not None:
            self._place.take()
        self._instance.calls[self] = None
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
            if staging is not None:
                self._stage(staging)
            elif (
                self.plan.is_small and self.ledger.budget.lend(self.plan.claim)
            ) or self._reserve():
                self._start(self._inputs)
        if self._executor is None or not self._executor.proceed(self):
            return False
        if staging is not None:
            if self.state is COPYING:
                self._start(staging.inputs)
                return self.proceed()
            staging.finish(self, self.transaction)
        return True

    def _stage(self, staging: Staging) -> None:
        self.plan = staging.resolve(self._instance)
        if not self._reserve():
            staging.let_go()
        elif (executor := staging.copy(self.ledger)) is not None:
            self.state, self._executor = COPYING, executor
        else:
            self._start(staging.inputs)

    def _open_account(self) -> Account:
        budget, account, staging = self.ledger.budget, self._account, self._staging
        if account is None:
            account = self._account = Account(self, Holding.UNSTARTED)
            if staging is not None and staging.snapshot_bytes:
                budget.set_used(account, staging.snapshot_bytes)
        if self.plan is not None:
            copies = 0 if staging is None else staging.snapshot_bytes + staging.nbytes
            account.claim = copies + self.plan.claim + self.plan.nested
            if self._host_call is not None:
                self._tell_outer_call(self._host_call, account)
        budget.open(account)
        return account

    def _tell_outer_call(self, host_call: object, account: Account) -> None:
        """If this is made in a call's host call, have later calls like that one leave it room."""
        if isinstance(host_call, Operation) and host_call.ledger is self.ledger:
            outer = host_call.owner
            if isinstance(outer, Call) and outer.plan is not None:
                account.is_nested = True
                if outer.plan is not self.plan:
                    outer.plan.nested = max(outer.plan.nested, account.claim)

    def _reserve(self) -> bool:
        budget, account, plan = self.ledger.budget, self._open_account(), self.plan
        nbytes = plan.upfront + (0 if self._staging is None else self._staging.nbytes)
        if account.used:
            budget.check_fits(account.used + nbytes)
        return budget.take(account, nbytes, plan.holding)

    def _start(self, inputs: Sequence[Memory]) -> None:
        self.state, self._inputs = RUNNING, inputs
        for observer in self.ledger.observers:
            observer.granted(self)
        if self._place is not None:
            self.transaction = Transaction(self._instance)
        self._executor = self.plan.start(
            self, inputs, self.transaction, self._account, self._caller
        )

    def wind_down(self) -> bool:
        if self._timer is not None:
            self._timer.clear()
        executor = self._executor
        is_over = self.error is None or executor is None or executor.stop()
        # First, so that what the call hands on to its instance is never counted twice.
        if is_over and self._account is not None:
            self.ledger.budget.close(self._account)
        # The next call on the state does not wait for a host call that cannot be stopped.
        if is_over or (isinstance(executor, Invocation) and executor.is_quiet):
            self._end_transaction()
        if not is_over:
            return False
        if self._instance is not None and self._instance.calls:
            self._instance.forget(self)
        if self.error is not None:
            self.result = None
        self._inputs = ()
        self._instance = self._entry = self._staging = self.plan = None
        self._executor = self._caller = self._host_call = None
        return True

    def _end_transaction(self) -> None:
        if (transaction := self.transaction) is not None:
            if self.error is None:
                transaction.commit()
            else:
                transaction.roll_back()
            if self.task_loop is None or self.error is not None:  # Else it may be revoked.
                self.transaction = None
        if self._place is not None:
            self._place.leave()

    def orphan(self) -> None:
        if self._executor is not None:
            self._executor.orphan()

    # What others ask of it.

    def is_reading(self) -> bool:
        """Once it has failed: whether a workgroup may still be reading its inputs."""
        return self._executor is not None and self._executor.is_reading()

    def awaiting_loop(self) -> Waker | None:
        return self.task_loop

    def blocked_caller(self) -> Guest | None:
        return self._guest

    def is_active(self) -> bool:
        return self._executor is not None and not isinstance(self._executor, Invocation)

    def needs(self, value: int) -> Sequence[Point] | None:
        parts = self._executor.parts.running if isinstance(self._executor, Invocation) else ()
        return [*self.wait, *((part, 1) for part in parts)]

    def needs_host(self) -> bool:
        return self._account is not None and waits_for_user(self.ledger.budget, self._account)

    def label(self) -> str:
        return f"call of {self.signature.name!r}"

    def describe(self, value: int) -> str:
        return super().describe(value) + describe_line(self.ledger.budget, self._account)

    def input_shapes(self) -> list[tuple[str, object]]:
        """Only until it starts."""
        inputs = self._inputs if self._staging is None else self._staging.inputs
        given = zip(self.signature.argument_names, inputs, strict=False)
        return [(name, getattr(x, "shape", "pending")) for name, x in given if x is not None]

    # Its results, once it has settled. They stay on the device until the host asks for them.

    def hand_over(self) -> list[Array]:
        """The outputs themselves, for a caller who is the only one to have the call."""
        self.check()
        self.transaction = None
        download = self.ledger.budget.allocator.download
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

    def _tensor(self, index: int) -> DeviceTensor:
        memories, shapes = self.result
        dtype = self.signature.output_dtypes[index]
        return DeviceTensor(self.ledger.budget.allocator, memories[index], shapes[index], dtype)

    def _view(self, index: int) -> Array:
        allocator, memory, shape, dtype = self._tensor(index)
        return allocator.download(memory, shape, dtype)

    def _copy(self, index: int) -> Array:
        view = self._view(index)
        return view.copy() if self.ledger.budget.allocator.shares_host_memory else view

    def _select(self, keys: Keys, output: Callable[[int], Any]) -> Any:
        """A lone output comes back bare, but a `Pending` still names it as one of several."""
        names = self.signature.output_names
        if not keys:
            return self.signature.pack([output(index) for index in range(len(names))])
        index = Outputs(range(len(names)), names)[keys[0]]
        return select(self.signature.decode(index, output(index)), keys[1:])
