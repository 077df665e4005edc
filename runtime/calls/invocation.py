"""Runs a function on the VM, which issues queue operations on behalf of one call."""

from __future__ import annotations

import contextvars
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ...kernels.backend import Overwrite, Recording, Submission
from ...queues.loops.wakers import Waker
from ...queues.memory.allocator import Memory
from ...queues.memory.budget import Account
from ...queues.memory.storage import Storage, storages_for
from ...queues.operation import Operation
from ...queues.ops.execution import Execute, Executor
from ...queues.ops.host_call import HostCall
from ...queues.timeline.base import Points, are_reached
from ...queues.timeline.critical_section import requires_lock
from ...scheduler.ir.program import Array
from ..state.transaction import Transaction
from ..state.undo_log import MIN_BYTES
from ..vm.machine import Frames, Types
from .parts import Parts
from .transfers import copy_arguments, on_a_lane
from .wiring import Wiring
from .yield_point import YieldPoint

if TYPE_CHECKING:
    from ...frontends.numpy_api.helpers import HostFunction

MAX_AHEAD = 32
"""How many operations a loop may have in flight before it waits for the oldest."""
TURN_EVERY = 16
"""After this many iterations a loop lets others have a turn."""


class Caller(NamedTuple):
    """What host calls need to know of whoever made the call."""

    waker: Waker | None
    context: contextvars.Context


@requires_lock
class Invocation:
    """The executor of a call with control flow or host calls, and the `Machine` of its routine.

    It resumes on whichever thread ends its wait, so it needs no event loop.
    """

    progress = -1

    def __init__(
        self,
        call: Operation,
        account: Account,
        wiring: Wiring,
        state: Sequence[Memory],
        transaction: Transaction | None,
        caller: Caller | None,
    ) -> None:
        self.parts = parts = Parts(call, account)
        self.hold, self.release = parts.hold, parts.release
        self._call, self._transaction, self._caller = call, transaction, caller
        self._wiring, self._state = wiring, state
        self.is_quiet = False
        """Set once it has stopped, but for plain host calls, which run to their end."""
        self._frames: Frames | None = None
        self._awaiting: Points = ()
        self._ending: Any = None
        self._laps = 0
        self._fetched: list[Array] = []
        self._loaded: set[Storage] = set()
        self._undo_room = MIN_BYTES
        self._stores: dict[str, Storage] = {}

    def begin(
        self, routine: Callable[..., Frames], inputs: Sequence[Storage], sizes: Sequence[int]
    ) -> None:
        self._frames = routine(self, *inputs, *sizes)

    # As an executor.

    def proceed(self, operation: Operation) -> bool:
        self.parts.reap()
        while self._frames is not None:
            if operation.error is not None or not are_reached(self._awaiting):
                return False
            try:
                self._awaiting = self._frames.send(None)
            except StopIteration as stop:
                self._frames, self._ending = None, stop.value
        if self.parts.running:
            return False
        tensors, shapes = self._ending
        wiring = self._wiring
        operation.result = [tensor.memory for tensor in tensors[: wiring.output_count]], shapes
        if self._transaction is not None and (self._stores or wiring.is_carrying):
            self._transaction.written = written = list(self._state[: wiring.variables])
            for name, tensor in self._stores.items():
                written[wiring.globals[name][0]] = tensor.memory
            for number, result in wiring.replaced.items():
                written[number] = tensors[result].memory
        self.parts.recycle()  # The call's account is closed as it commits.
        return True

    def stop(self) -> bool:
        assert self._call.error is not None
        self._frames = None
        if self.parts.cancel(self._call.error):
            self.is_quiet = True
            self.parts.free()
        return not self.parts.running

    def is_reading(self) -> bool:
        return self.parts.is_reading()

    def orphan(self) -> None:
        """Its parts are operations, and are told themselves."""

    # As the machine of its routine.

    def alloca(self, nbytes: Sequence[int], pooled: Sequence[bool], wait: Points) -> Sequence[Any]:
        tensors = storages_for(nbytes, pooled)
        queued, wait = _split_queued(wait)
        return (*tensors, queued + self.parts.allocate(tensors, wait, only_charge=False))

    def execute(
        self,
        recording: Recording,
        sizes: Sequence[int],
        tensors: Sequence[Storage],
        wait: Points,
        overwrites: Sequence[Overwrite],
    ) -> Points:
        prepare = partial(self._executor, recording.prepare(sizes), tensors, overwrites)
        queued, wait = _split_queued(wait)
        return queued + self._issue_execute(prepare, tensors, wait)

    def _issue_execute(
        self, prepare: Callable[[], Executor], tensors: Sequence[Storage], wait: Points
    ) -> Points:
        call = self._call
        return self.parts.issue(Execute(call.device_state, call.site, wait, call, prepare), tensors)

    def _executor(
        self, submission: Submission, tensors: Sequence[Storage], overwrites: Sequence[Overwrite]
    ) -> Executor:
        executor = submission.executor([tensor.memory for tensor in tensors], tensors)
        writes = [each for each in overwrites if tensors[each.target] in self._loaded]
        if writes and self._transaction is not None:
            log = self._transaction.log()
            writes = [each for each in writes if not log.has_copy_of(tensors[each.target].memory)]
            slots = {slot for each in writes for slot in (each.target, each.saved, *each.indices)}
            if writes:
                log.add(executor, writes, {slot: tensors[slot].memory for slot in slots})
        return executor

    def host_call(
        self, fn: HostFunction, tensors: Sequence[Storage], wait: Points, takes: Types, gives: Types
    ) -> Sequence[Any]:
        assert self._caller is not None
        call = self._call
        # Copies, because the callable may keep its arguments, and the memory may be written later.
        copies = Storage(sum(map(_nbytes, takes)))
        results = [Storage(_nbytes(type)) for type in gives]
        arguments: list[Array] = []

        def prepare() -> Executor:
            memories = [tensor.memory for tensor in tensors]
            return copy_arguments(call.device_state, memories, takes, arguments)

        wait = self.parts.allocate([copies, *results], wait, only_charge=True)
        wait = self._issue_execute(prepare, tensors, wait) if tensors else wait
        part = _TensorCall(call, wait, self._caller, fn, arguments, results, gives)
        done = self.parts.issue(part, [copies, *results])
        self.release(copies)
        return (*results, done)

    def fetch(self, tensor: Storage, dtype: str) -> Points:
        device_state = self._call.device_state
        if device_state.budget.allocator.shares_host_memory:
            return ()
        read = partial(copy_arguments, device_state, [tensor.memory], [((), dtype)], self._fetched)
        return self._issue_execute(read, [tensor], ())

    def item(self, tensor: Storage, dtype: str) -> int:
        if self._fetched:
            return int(self._fetched.pop())
        allocator = self._call.device_state.budget.allocator
        return int(allocator.download(tensor.memory, (), np.dtype(dtype)))

    def load(self, name: str) -> Storage:
        number, nbytes = self._wiring.globals[name]
        tensor = Storage(nbytes, None, self._state[number])
        self._loaded.add(tensor)
        self._undo_room += tensor.nbytes
        return tensor

    def store(self, name: str, tensor: Storage) -> None:
        self.hold(tensor)
        self._stores[name] = tensor

    def pace(self) -> Points:
        running = self.parts.running
        log = None if self._transaction is None else self._transaction.undo_log
        is_full = log is not None and log.nbytes > self._undo_room
        if len(running) > MAX_AHEAD or (running and is_full):
            return ((next(iter(running)), 1),)
        if log is not None and is_full:
            return self._issue_execute(
                partial(on_a_lane, self._call.device_state, log.compact), (), ()
            )
        self._laps += 1
        if self._laps % TURN_EVERY:
            return ()
        return self.parts.issue(YieldPoint(self._call), ())


def _split_queued(wait: Points) -> tuple[Points, Points]:
    """The unmet points of submissions that are on the device's queue, and all others.

    The device keeps later work behind the first, so only the host has to wait for them.
    """
    queued: Points = ()
    others: Points = ()
    for point in wait:
        if isinstance(part := point[0], Execute) and part.is_queued:
            queued += () if part.value else (point,)
        else:
            others += (point,)
    return queued, others


def _nbytes(type: tuple[tuple[int, ...], str]) -> int:
    return math.prod(type[0]) * np.dtype(type[1]).itemsize


class _TensorCall(HostCall):
    """A host call whose arguments and results are tensors of a call."""

    __slots__ = ("_function", "_tensors", "_types")

    def __init__(
        self,
        owner: Operation,
        wait: Points,
        caller: Caller,
        function: HostFunction,
        arguments: list[Array],
        results: Sequence[Storage],
        types: Types,
    ) -> None:
        context = caller.context.copy()
        super().__init__(
            owner.device_state,
            owner.site,
            wait,
            owner,
            function.fn,
            arguments,
            context,
            caller.waker,
        )
        self.fn = self._function = function
        self._tensors = results
        self._types = [(shape, np.dtype(dtype)) for shape, dtype in types]

    def convert(self, returned: Any) -> list[Memory]:
        upload = self.device_state.budget.allocator.upload
        return [upload(array) for array in self._function.unpack(returned, self._types)]

    def proceed(self) -> bool:
        if not super().proceed():
            return False
        for tensor, memory in zip(self._tensors, self.result, strict=False):
            tensor.memory = memory
        self.result = None
        return True
