"""The user's way to submit operations."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextvars import copy_context
from typing import TYPE_CHECKING, Any

from ..errors import Cancelled, InputError
from .fence import REACHED, Fence, Waitable, as_fence, block_until_settled
from .loops.blocking import refuse_deadlock
from .loops.lanes import ANY_LANE
from .loops.wakers import current_actor, running_waker
from .memory.storage import Storage
from .operation import Operation, caller_site, check_signal
from .ops.allocation import Alloca, Dealloca
from .ops.buffer import Buffer
from .ops.commands import CommandBuffer, bind
from .ops.execution import Execute, PythonExecutor, Waves
from .ops.host_call import HostCall
from .pending import Pending
from .timeline.callbacks import LOCK, catch_up

if TYPE_CHECKING:
    from .device import DeviceCore

_NOT_BLOCKING = 'await on a Device("cpu")'


def whole_number(name: str, value: Any, lowest: int | None = 0, highest: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise InputError(f"{name} must be an integer, but got {value!r}") from None
    if lowest is not None and number < lowest:
        raise InputError(f"{name} must be at least {lowest}, but got {number}")
    if highest is not None and number > highest:
        raise InputError(f"{name} must be at most {highest}, but got {number}")
    return number


def wrap_affinity(affinity: int, lanes: int) -> int:
    """Fold a bit mask onto `lanes` lanes: bit i names lane i modulo `lanes`."""
    affinity = whole_number("affinity", affinity, None)
    if affinity == 0:
        raise InputError("an affinity of 0 names no lane: use -1 for any")
    if affinity < 0:
        return ANY_LANE
    mask, every = 0, (1 << lanes) - 1
    while affinity:
        mask |= affinity & every
        affinity >>= lanes
    return ANY_LANE if mask == every else mask


class Queue:
    """Submits work to some of a device's lanes. Fences order the work; submission order does not.

    Every operation starts once `wait` is reached, and signals `signal` when it is done.
    """

    def __init__(self, device: DeviceCore, affinity: int) -> None:
        self._device = device
        self._mask = wrap_affinity(affinity, device._lane_count)

    def alloca(
        self, nbytes: int, pool: int = 0, *, wait: Waitable = None, signal: Fence | None = None
    ) -> tuple[Buffer, Fence]:
        """A buffer, and the fence at which it has memory. Its first contents are undefined.

        Memory is reused within a `pool`; all pools share the device's limit.
        """
        storage = Storage(whole_number("nbytes", nbytes), whole_number("pool", pool))
        operation = Alloca(self._device, caller_site(), None, (storage,), current_actor())
        self._submit(operation, as_fence(wait), signal)
        return Buffer(storage, 0, storage.nbytes), operation.fence

    def dealloca(
        self, buffer: Buffer, *, wait: Waitable = None, signal: Fence | None = None
    ) -> Fence:
        """Free `buffer`, even if `wait` fails."""
        if not isinstance(buffer, Buffer):
            raise InputError(f"dealloca takes a Buffer, but got {type(buffer).__name__}")
        storage, fence, device = buffer._storage, as_fence(wait), self._device
        if buffer.nbytes != storage.nbytes:
            raise InputError("dealloca takes the whole buffer that alloca gave, not a part of it")
        operation = Dealloca(device, caller_site(), None, storage)
        self._submit(operation, fence, signal)
        if (budget := storage.budget) is not None and budget.waiting:
            device._review()
        return operation.fence

    def execute(
        self,
        *commands: CommandBuffer,
        bindings: Sequence[Buffer] = (),
        wait: Waitable = None,
        signal: Fence | None = None,
    ) -> Fence:
        """Run command buffers as if they were recorded as one. With none, this is a barrier."""
        fence, site = as_fence(wait), caller_site()
        with LOCK:
            bound = bind(commands, tuple(bindings))
            for recorded in commands:
                recorded._submitted = True

        def waves() -> Waves:
            return ([command.step(buffers) for command, buffers in wave] for wave in bound)

        if bound:
            used = {b._storage: None for wave in bound for _, buffers in wave for b in buffers}
            executor = PythonExecutor(waves)
            operation: Operation = Execute(self._device, site, None, executor, [*used], self._mask)
        else:
            operation = Operation(self._device, site)
        try:
            self._submit(operation, fence, signal)
        except Exception:
            for recorded in commands:
                recorded._submitted = False
            raise
        return operation.fence

    def call(
        self,
        fn: Callable[..., Any],
        *args: Any,
        wait: Waitable = None,
        signal: Fence | None = None,
    ) -> Pending:
        """Call `fn(*args)`: on a host lane, or as a task on this event loop if it is async.

        An argument that is a `Pending` is waited for, and replaced by its result.
        """
        fence = REACHED if wait is None else as_fence(wait)
        if args:
            for argument in args:
                if isinstance(argument, Pending):
                    fence = Fence.join(fence, argument)
        device = self._device
        operation = HostCall(device, caller_site(), None, fn, args, copy_context(), running_waker())
        if device._blocking:
            self._submit(operation, fence, signal)
        else:
            operation.submit(fence, signal)
        return Pending(operation)

    def flush(self) -> None:
        """Hand over anything that this thread has not handed over yet. Progress never needs it."""
        catch_up()

    def _submit(self, operation: Operation, wait: Fence, signal: Fence | None) -> None:
        if not self._device._blocking:
            operation.submit(wait, signal)
            return
        if signal is not None:
            with LOCK:
                check_signal(signal, wait)
        refuse_deadlock((*wait._points, (operation, 1)), None, _NOT_BLOCKING)
        operation.submit(wait, signal)
        try:
            block_until_settled(operation.fence, None, _NOT_BLOCKING)
        except BaseException:
            operation.cancel(Cancelled("the blocking submission was interrupted"))
            raise
