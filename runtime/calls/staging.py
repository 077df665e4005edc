"""A call's inputs and state, while some of them are not yet memories that its plan can take."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...errors import OutOfMemory
from ...queues.memory.allocator import DeviceTensor, Memory
from ...queues.memory.budget import Budget
from ...queues.operation import DeviceState
from ...queues.ops.execution import Executor
from ...queues.pending import Pending
from ...queues.timeline.base import Points
from ...queues.timeline.critical_section import run_locked
from ..state.copies import Source
from ..state.shares import StateShare
from ..state.transaction import LayoutChange, Transaction
from ..vm.machine import Shapes
from .carrier import Feed
from .conversion import HostInput, converted
from .entry import Binding, Entry, Unstaged
from .instance import Instance
from .plans import Plan
from .transfers import bytes_to_convert, copy_inputs


class Staging:
    """An input may be a `Pending` or need a copy, and state may be shared or change its shape."""

    __slots__ = ("inputs", "nbytes", "snapshot_bytes", "_entry", "_change", "_feed")

    def __init__(self, entry: Entry, inputs: Sequence[Any]) -> None:
        """`inputs` are what `Entry.bind` gave."""
        self.inputs, self._entry = list(inputs), entry
        """One for every input, with None for each that is left out."""
        for position in () if type(inputs) is Unstaged else sorted(entry.signature.optional):
            self.inputs.insert(position, None)
        self.nbytes = bytes_to_convert(inputs)
        """What it takes once the call is ready."""
        self.snapshot_bytes = 0
        self._change: LayoutChange | None = None
        self._feed: Feed | None = None

    def expect(self, budget: Budget) -> Points:
        """What the call must wait for. It raises if an input can never fit."""
        points: Points = ()
        entry, limit = self._entry, budget.limit
        for position, item in enumerate(self.inputs):
            if type(item) is Pending:
                item.operation.expect_reader()
                wanted = budget.allocator, entry.signature.argument_dtypes[position]
                is_for_host = entry.carrier is not None and position in entry.carrier.read_by_host
                points += item.operation.readable(item.path, None if is_for_host else wanted)
            elif type(item) is HostInput and item.nbytes > limit:
                raise OutOfMemory(
                    f"a copy of input {item.name!r} needs {item.nbytes} bytes, "
                    f"but the device's memory_limit is {limit} bytes"
                )
        return points

    def take_snapshot(self, device_state: DeviceState) -> None:
        """Copy the inputs now, so that the caller may change them."""
        allocator, names = device_state.budget.allocator, self._entry.signature.argument_names
        given = [(at, x) for at, x in enumerate(self.inputs) if not isinstance(x, Pending | None)]
        self.snapshot_bytes, self.nbytes = sum(item.nbytes for _, item in given), 0
        run_locked(device_state.budget.check_room, self.snapshot_bytes)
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

    def resolve_pending(self, device_state: DeviceState) -> Binding:
        """Once the call's waits are met."""
        signature, inputs = self._entry.signature, self.inputs
        for position, item in enumerate(inputs):
            if type(item) is Pending:
                result = signature.operand(position, item)
                inputs[position] = x = signature.accept(
                    position, result, device_state.budget.allocator
                )
                if type(x) is np.ndarray:  # A host call may fill the same array again.
                    name = signature.argument_names[position]
                    inputs[position] = HostInput(name, x.shape, x.dtype, x.view)
        self.nbytes = bytes_to_convert(inputs)
        return self._entry.binding(tuple([x if x is None else x.shape for x in inputs]))

    def plan_state(self, instance: Instance, transaction: Transaction, binding: Binding) -> Plan:
        """Work out what the call changes in its store's layout. If that is nothing, the store
        remembers its plan, and the next call like it is spared this.
        """
        entry, store, plan = self._entry, instance.store, binding.plan
        transaction.change = self._change = change = LayoutChange(store)
        for variable in filter(change.is_shared, entry.stored):
            nbytes = entry.stored[variable]
            change.shares[variable] = StateShare(nbytes=nbytes)
            if variable in entry.consumed:
                change.copy(variable, [Source(store.memories, variable, nbytes)], nbytes)
                change.nbytes += nbytes if store.is_forked(variable) else 0
        is_known = True
        if entry.carrier is not None:
            self._feed = entry.carrier.prepare(store, change, self.inputs, instance.saved)
            plan = self._feed.plan
            is_known = plan.shapes is not None and entry.signature.past_flag is None
            if plan.shapes is not None:
                self.finish(instance, plan.shapes)
        assert plan is not None
        self.nbytes = bytes_to_convert(self.inputs) + change.nbytes
        if is_known and not (change.shares or change.copies or change.caches):
            transaction.change = self._change = None
            store.remember(binding, plan)
        return plan

    def copy(self, device_state: DeviceState) -> Executor | None:
        """Once `nbytes` are granted. All is on the device when what this gives has ended."""
        inputs, copies = self.inputs, () if self._change is None else self._change.copies
        inputs[:] = [x.memory if type(x) is DeviceTensor else x for x in inputs]
        if not copies and HostInput not in map(type, inputs):
            return None
        return copy_inputs(device_state, inputs, copies)

    def passed_inputs(self) -> list[Memory]:
        return [self.inputs[position] for position in self._entry.signature.passed]

    def state(self, transaction: Transaction | None) -> Sequence[Memory]:
        carrier, change = self._entry.carrier, self._change
        if change is None:
            return () if transaction is None else transaction.read
        return change.memories + ([] if carrier is None else carrier.cache_arguments(change))

    def finish(self, instance: Instance, shapes: Shapes) -> None:
        """Once the `shapes` of the function's results are known."""
        if self._feed is not None and self._change is not None and self._entry.carrier is not None:
            self._entry.carrier.note_results(instance.store, self._change, self._feed, shapes)
            self._feed = None
