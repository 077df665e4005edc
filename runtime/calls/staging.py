"""The inputs of a call, while some of them are not yet plain memories on the device."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...errors import OutOfMemory
from ...queues.memory.allocator import DeviceTensor
from ...queues.operation import DeviceLedger, Operation
from ...queues.ops.execution import Executor
from ...queues.pending import Pending
from ...queues.timeline.base import Points
from ...queues.timeline.steps import step
from .carrier import Feed
from .conversion import HostInput, converted
from .entry import Entry
from .instance import Instance
from .plans import Plan
from .transaction import Transaction
from .transfers import copy_inputs


class Staging:
    """An input may be a `Pending`, need a copy, or be left out for the instance to supply."""

    __slots__ = ("inputs", "plan", "nbytes", "snapshot_bytes", "is_plain", "_entry", "_feed")

    def __init__(
        self, entry: Entry, inputs: Sequence[Any], plan: Plan | None, is_plain: bool
    ) -> None:
        """There is a `plan` if the shapes of all inputs are known."""
        self.inputs, self.plan, self._entry = list(inputs), plan, entry
        self.is_plain = is_plain
        """Whether each input that is given is a plain memory already."""
        self.nbytes = 0 if is_plain else _bytes_to_copy(inputs)
        """What it takes once the call is ready."""
        self.snapshot_bytes = 0
        self._feed: Feed | None = None

    def expect(self, limit: int) -> Points:
        """What the call must wait for. It raises if an input can never fit."""
        points: Points = ()
        for item in self.inputs:
            if type(item) is Pending:
                item.operation.expect_reader()
                points += item.fence.points
            elif type(item) is HostInput and item.nbytes > limit:
                raise OutOfMemory(
                    f"a copy of input {item.name!r} needs {item.nbytes} bytes, "
                    f"but the device's memory_limit is {limit} bytes"
                )
        return points

    def take_snapshot(self, ledger: DeviceLedger) -> None:
        """Copy the inputs now, so that the caller may change them."""
        allocator, names = ledger.budget.allocator, self._entry.signature.argument_names
        given = [(at, x) for at, x in enumerate(self.inputs) if not isinstance(x, Pending | None)]
        self.snapshot_bytes, self.nbytes = sum(item.nbytes for _, item in given), 0
        self.is_plain = False
        step(ledger.budget.check_room, self.snapshot_bytes)
        for position, item in given:
            array = item.array() if type(item) is HostInput else item
            copy = converted(names[position], array, item.dtype)
            memory = allocator.upload(copy)
            self.inputs[position] = DeviceTensor(allocator, memory, copy.shape, copy.dtype)

    def let_go(self) -> None:
        """Hold no copy while waiting."""
        for item in self.inputs:
            if type(item) is HostInput:
                item.let_go()

    def resolve(self, instance: Instance) -> Plan:
        """Once the call's waits are met and it is its turn on the state."""
        if self.plan is None:
            entry, inputs = self._entry, self.inputs
            for position, item in enumerate(() if self.is_plain else inputs):
                if type(item) is Pending:
                    inputs[position] = self._result_of(position, item, instance)
            if entry.carrier is None:
                self.plan = entry.plan(entry.signature.measure([item.shape for item in inputs]))
                self.nbytes = 0
            else:
                self.is_plain &= entry.carrier.adds_only_memories(instance)
                self._feed = feed = entry.carrier.fill(instance, inputs)
                self.plan, self.nbytes = feed.plan, feed.nbytes
            if not self.is_plain:
                self.nbytes += _bytes_to_copy(inputs)
        return self.plan

    def _result_of(self, position: int, pending: Pending, instance: Instance) -> Any:
        signature = self._entry.signature
        result = signature.operand(position, pending)
        accepted = signature.accept(position, result, instance.backend.allocator)
        if type(accepted) is np.ndarray:  # A host call may fill the same array again.
            return HostInput(signature.argument_names[position], accepted, accepted, accepted.dtype)
        return accepted

    def copy(self, ledger: DeviceLedger) -> Executor | None:
        """Once `nbytes` are granted. `inputs` are all memories when what this gives has ended."""
        moves = () if self._feed is None else self._feed.moves
        if self.is_plain and not moves:
            return None
        self.inputs = inputs = [x.memory if type(x) is DeviceTensor else x for x in self.inputs]
        if not moves and HostInput not in map(type, inputs):
            return None
        return copy_inputs(ledger, inputs, moves, self.nbytes)

    def finish(self, call: Operation, transaction: Transaction | None) -> None:
        """Once the function has ended: the results that are carried leave those of the call."""
        if (feed := self._feed) is not None:
            assert transaction is not None
            results, shapes = call.result
            transaction.carried = feed.carried(self.inputs[-len(feed.variables) :], results, shapes)
            count = len(self._entry.signature.output_names)
            call.result = results[:count], shapes[:count]


def _bytes_to_copy(inputs: Sequence[Any]) -> int:
    return sum([item.nbytes for item in inputs if type(item) is HostInput])
