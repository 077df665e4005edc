"""One call of a module: a single operation, from its inputs to its results."""

from __future__ import annotations

import contextvars
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...checks import check_priority, check_timeout
from ...errors import DeviceClosed, OutOfMemory
from ...queues.loops.fence import Waitable, points_of
from ...queues.loops.timers import Timer
from ...queues.loops.waiting import inside_host_call
from ...queues.loops.wakers import STALL_SECONDS, Waker
from ...queues.memory.allocator import DeviceTensor
from ...queues.memory.budget import Account, Holding
from ...queues.operation import Keys, Operation, select
from ...queues.ops.allocation import describe_line, waits_for_user
from ...queues.ops.execution import Executor
from ...queues.pending import Pending
from ...queues.states import COPYING, OFFERED, READY, RUNNING
from ...queues.timeline.base import Milestone, Point, Points, are_reached
from ...queues.timeline.counter import Counter
from ...queues.timeline.explain import timed_out
from ...queues.timeline.steps import step
from ...scheduler.ir.program import Array
from .conversion import HostInput, converted
from .entry import Entry
from .instance import Instance
from .invocation import Caller, Invocation
from .plans import Plan
from .signature import Outputs
from .transaction import Transaction
from .transfers import copy_inputs


class Call(Operation):
    """It has a plan, an executor for its present state, an account for its memory, and a
    transaction if its function has state. `queues/states.py` lists the states.

    Make it, and set its options, on the caller's thread. From `submit` on, use it in a step.
    """

    __slots__ = (
        *("function", "signature", "transaction", "plan", "task_loop", "_instance", "_entry"),
        *("_inputs", "_caller", "_host_call", "_executor", "_account", "_snapshot_bytes"),
        *("_timeout", "_timer", "_offer", "_offered_at", "_copies", "_is_staged"),
    )

    kind = "module"

    def __init__(
        self, instance: Instance, entry: Entry, args: Sequence[Any], waker: Waker | None
    ) -> None:
        """`waker` is that of the loop on which async host calls are to run."""
        Operation.__init__(self, instance.ledger, None)
        self._instance = instance
        self._entry: Any = entry
        self.function, self.signature = entry.name, entry.signature
        self._inputs, self.plan = entry.bind(args)
        self._host_call = inside_host_call.get()
        self._caller = Caller(waker, contextvars.copy_context()) if entry.has_host_calls else None
        self._snapshot_bytes = 0
        self.task_loop: Waker | None = None
        """Set if a task awaits the call, and so has the last word on changes to state."""
        self.transaction: Transaction | None = None
        self._executor: Executor | None = None
        self._account: Account | None = None
        self._timeout: float | None = None
        self._timer: Timer | None = None
        self._offer: Milestone | None = None
        self._offered_at: float | None
        """In the state OFFERED, since when; None once the offer is taken."""
        self._copies: dict[int, Array] | None = None
        if entry.groups:
            instance.materialise(entry.variables)
            self.transaction = Transaction(instance, self, entry.groups)
        self._is_staged = self.plan is None
        """Whether some inputs are not yet plain memories on the device."""
        if self._is_staged:
            self._expect_inputs()

    def _expect_inputs(self) -> None:
        limit = self.ledger.budget.limit
        for item in self._inputs:
            if type(item) is Pending:
                item.operation.expect_reader()
                self.wait += item.fence.points
            elif type(item) is HostInput and item.nbytes > limit:
                raise OutOfMemory(
                    f"a copy of input {item.name!r} needs {item.nbytes} bytes, "
                    f"but the device's memory_limit is {limit} bytes"
                )
        if not self.wait:
            self._make_plan()

    def _make_plan(self) -> None:
        shapes = [item.shape for item in self._inputs]
        self.plan = self._entry.plan(self.signature.measure(shapes), shapes)

    def set_options(self, wait: Waitable, priority: int, timeout: float | None) -> None:
        if wait is not None:
            self.wait += points_of(wait)
        if priority != 0:
            self.priority = check_priority(priority)
        self._timeout = check_timeout(timeout)
        if self._timeout == 0:
            self.wait += ((Counter(0, "time to start"), 1),)

    @property
    def expires(self) -> bool:
        return self._timeout is not None

    def take_snapshot(self) -> None:
        """Copy the inputs now, so that the caller may change them."""
        inputs, allocator = list(self._inputs), self.ledger.budget.allocator
        self._snapshot_bytes = sum(item.nbytes for item in inputs if type(item) is not Pending)
        step(self.ledger.budget.check_room, self._snapshot_bytes)
        for position, item in enumerate(inputs):
            if type(item) is not Pending:
                array = item.array() if type(item) is HostInput else item
                copy = converted(self.signature.argument_names[position], array, item.dtype)
                memory = allocator.upload(copy)
                inputs[position] = DeviceTensor(allocator, memory, copy.shape, copy.dtype)
        self._inputs, self._is_staged = inputs, True

    # Its way through the states.

    def admit(self) -> None:
        if self._instance.drained is not None:
            raise DeviceClosed("the module is closed")
        if self.transaction is not None:
            self.wait += self.transaction.earlier()
        if self._snapshot_bytes:
            claim = 0 if self.plan is None else self.plan.claim
            self.ledger.budget.check_snapshot(self._snapshot_bytes, claim, are_reached(self.wait))
        self.ledger.admit()

    def linger(self) -> None:
        if self.transaction is not None:
            self.transaction.join_line()
        self._instance.calls[self] = None
        if self.error is not None:
            return
        if self._executor is None:
            self._open_account()
            for item in self._inputs:
                if type(item) is HostInput:
                    item.let_go()
        if self._timeout == 0:
            self._expire()
        elif self._timeout is not None:
            self._timer = Timer(self._timeout, self._expire)

    def _expire(self) -> None:
        self.fail(timed_out(self._timeout, ((self, 1),)))

    def proceed(self) -> bool:
        if self.state is READY:
            plan = self.plan
            if self._is_staged or plan is None:
                self._stage_inputs()
            elif (plan.is_small and self.ledger.budget.lend(plan.claim)) or self._reserve(plan, 0):
                self._start(plan)
        elif self.state is OFFERED:
            return self._offered_at is None
        if self._executor is None or not self._executor.proceed(self):
            return False
        if self.state is COPYING:
            assert self.plan is not None
            self._start(self.plan)
            return self.proceed()
        return self.transaction is None or not self._offer_to_task(self.transaction)

    def _stage_inputs(self) -> None:
        if self.plan is None:
            self._inputs = [self._resolved(*each) for each in enumerate(self._inputs)]
            self._make_plan()
        assert self.plan is not None
        to_copy = [item for item in self._inputs if type(item) is HostInput]
        nbytes = sum(item.nbytes for item in to_copy)
        if not self._reserve(self.plan, nbytes):
            for item in to_copy:
                item.let_go()
            return
        inputs = [item.memory if type(item) is DeviceTensor else item for item in self._inputs]
        self._inputs = inputs
        if to_copy:
            self.state, self._executor = COPYING, copy_inputs(self.ledger, inputs, nbytes)
        else:
            self._start(self.plan)

    def _resolved(self, position: int, item: Any) -> Any:
        if type(item) is not Pending:
            return item
        signature = self.signature
        result = signature.operand(position, item)
        accepted = signature.accept(position, result, self.ledger.budget.allocator)
        if type(accepted) is np.ndarray:  # A host call may fill the same array again.
            return HostInput(signature.argument_names[position], accepted, accepted, accepted.dtype)
        return accepted

    def _open_account(self, to_copy: int = 0) -> Account:
        budget, account = self.ledger.budget, self._account
        if account is None:
            account = self._account = Account(self, Holding.UNSTARTED)
            if self._snapshot_bytes:
                budget.set_used(account, self._snapshot_bytes)
        if self.plan is not None:
            account.claim = self._snapshot_bytes + to_copy + self.plan.claim + self.plan.nested
            self._tell_outer_call(account)
        budget.open(account)
        return account

    def _tell_outer_call(self, account: Account) -> None:
        """If this is made in a call's host call, have later calls like that one leave it room."""
        host_call = self._host_call
        if isinstance(host_call, Operation) and host_call.ledger is self.ledger:
            outer = host_call.owner
            if isinstance(outer, Call) and outer.plan is not None:
                account.is_nested = True
                if outer.plan is not self.plan:
                    outer.plan.nested = max(outer.plan.nested, account.claim)

    def _reserve(self, plan: Plan, to_copy: int) -> bool:
        budget, nbytes = self.ledger.budget, to_copy + plan.upfront
        budget.check_fits(self._snapshot_bytes + nbytes)
        return budget.take(self._open_account(to_copy), nbytes, plan.holding)

    def _start(self, plan: Plan) -> None:
        self.state = RUNNING
        for observer in self.ledger.observers:
            observer.granted(self)
        self._executor = plan.start(
            self, self._inputs, self.transaction, self._account, self._caller
        )

    def _offer_to_task(self, transaction: Transaction) -> bool:
        """Leave it to the awaiting task to change the state, as it may be cancelled until then."""
        waker = self.task_loop
        if waker is None or not transaction.stores or waker.is_held_up():
            return False
        waker.add_dependent(self)
        if self._account is not None:
            self.ledger.budget.close(self._account)
        self.state, self._offered_at = OFFERED, time.monotonic()
        if self._offer is not None:
            self._offer.rise(1)
        return True

    def accept(self) -> Sequence[Points]:
        """Take the call if it has been offered. Gives what to wait for before trying again."""
        if self.state is OFFERED:
            self.poke()
            self._offered_at = None
            return ()
        if self.is_settled:
            return ()
        if self.transaction is None:
            return (((self, 1),),)
        self._offer = Milestone("the end of a call's kernels", (self,))
        return ((self, 1),), ((self._offer, 1),)

    def check_loop(self, waker: Waker) -> None:
        """Take effect without the task if its loop is not coming, so that other calls can go on."""
        if self.state is not OFFERED or self._offered_at is None:
            return
        is_stalled = time.monotonic() - self._offered_at > STALL_SECONDS
        loops = (each.task_loop if type(each) is Call else None for each in self._instance.calls)
        if waker.is_held_up() or (is_stalled and any(loop is not waker for loop in loops)):
            self.accept()

    def wind_down(self) -> bool:
        if self.error is not None:
            if self._timer is not None:
                self._timer.clear()
            if self._executor is not None and not self._executor.stop():
                return False
            self.result = None
        if self.transaction is not None:
            self.transaction.end(commit=self.error is None)
            if self.task_loop is not None:
                self.task_loop.remove_dependent(self)
        if self._account is not None:
            self.ledger.budget.close(self._account)
        if self._timer is not None:
            self._timer.clear()
        if self._instance.calls:
            self._instance.forget(self)
        self._inputs = ()
        self._entry = self.plan = self._executor = self._caller = self._host_call = None
        self._offer = None
        return True

    def orphan(self) -> None:
        if self._executor is not None:
            self._executor.orphan()

    # What others ask of it.

    def is_reading(self) -> bool:
        """Once it has failed: whether a workgroup may still be reading its inputs."""
        return self._executor is not None and self._executor.is_reading()

    def awaiting_loop(self) -> Waker | None:
        return self.task_loop

    def is_active(self) -> bool:
        has_parts = isinstance(self._executor, Invocation) and self.state is not OFFERED
        return self._executor is not None and not has_parts

    def needs(self, value: int) -> Sequence[Point] | None:
        parts = self._executor.parts.running if isinstance(self._executor, Invocation) else ()
        return [*self.wait, *((part, 1) for part in parts)]

    def needs_host(self) -> bool:
        return self._account is not None and waits_for_user(self.ledger.budget, self._account)

    def label(self) -> str:
        return f"call of {self.function!r}"

    def describe(self, value: int) -> str:
        return super().describe(value) + describe_line(self.ledger.budget, self._account)

    def input_shapes(self) -> list[tuple[str, object]]:
        """Only until it starts."""
        shapes = (getattr(item, "shape", "pending") for item in self._inputs)
        return list(zip(self.signature.argument_names, shapes, strict=True))

    # Its results, once it has settled. They stay on the device until the host asks for them.

    def hand_over(self, named: bool = False) -> Any:
        """The results themselves, for a caller who is the only one to have the call."""
        if self.error is not None:
            self.check()
        memories, shapes = self.result
        download, signature = self.ledger.budget.allocator.download, self.signature
        if len(memories) == 1 and not named and not signature.has_labels:
            return download(memories[0], shapes[0], signature.output_dtypes[0])
        return signature.pack([*map(download, memories, shapes, signature.output_dtypes)], named)

    def outcome(self, keys: Keys = ()) -> Any:
        """A copy, the same one each time, as a later call may be chained to the original."""
        self.check()
        if self._copies is None:
            step(self._keep_copies)
        copies = self._copies
        assert copies is not None

        def copy_of(index: int) -> Array:
            return copies[index] if index in copies else copies.setdefault(index, self._copy(index))

        return self._select(keys, copy_of)

    def _keep_copies(self) -> None:
        if self._copies is None:
            self._copies = {}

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
