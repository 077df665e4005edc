"""The user's way to submit operations."""

from collections.abc import Callable, Sequence
from contextvars import copy_context
from typing import Any

from ..errors import Cancelled, InputError
from ..support.checks import whole_number
from .loops.blocking import deadlock_of
from .loops.current import running_waker
from .loops.fence import Fence, Waitable, points_of
from .loops.lanes import ANY_LANE
from .loops.waiting import block_until_settled
from .memory.storage import BufferStorage
from .operation import DeviceState, Operation, check_signal
from .ops.allocation import Alloca, Dealloca
from .ops.buffer import Buffer
from .ops.commands import CommandBuffer, bind, check_unused
from .ops.execution import Execute
from .ops.host_call import HostCall
from .ops.python_executor import PythonExecutor
from .pending import Pending
from .timeline.critical_section import run_locked
from .timeline.sites import caller_site

_NOT_BLOCKING = 'await on a Device("cpu")'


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

    def __init__(self, device_state: DeviceState, affinity: int, is_blocking: bool) -> None:
        self._device_state = device_state
        self._mask = wrap_affinity(affinity, device_state.lanes.width)
        self._is_blocking = is_blocking

    def alloca(
        self, nbytes: int, pool: int = 0, *, wait: Waitable = None, signal: Fence | None = None
    ) -> tuple[Buffer, Fence]:
        """A buffer, and the fence at which it has memory. Its first contents are undefined.

        Memory is reused within a `pool`; all pools share the device's limit.
        """
        device_state = self._device_state
        size, pool = whole_number("nbytes", nbytes), whole_number("pool", pool)
        storage = BufferStorage(size, pool, device_state.budget)
        operation = Alloca(device_state, caller_site(), points_of(wait), storage)
        self._submit(operation, signal, operation.submit)
        return Buffer(storage, 0, storage.nbytes), operation.fence

    def dealloca(
        self, buffer: Buffer, *, wait: Waitable = None, signal: Fence | None = None
    ) -> Fence:
        """Free `buffer`, even if `wait` fails."""
        if not isinstance(buffer, Buffer):
            raise InputError(f"dealloca takes a Buffer, but got {type(buffer).__name__}")
        if buffer.nbytes != buffer.storage.nbytes:
            raise InputError("dealloca takes the whole buffer that alloca gave, not a part of it")
        operation = Dealloca(self._device_state, caller_site(), points_of(wait), buffer.storage)
        self._submit(operation, signal, operation.submit)
        return operation.fence

    def execute(
        self,
        *commands: CommandBuffer,
        bindings: Sequence[Buffer] = (),
        wait: Waitable = None,
        signal: Fence | None = None,
    ) -> Fence:
        """Run command buffers as if they were recorded as one. With none, this is a barrier."""
        device_state, points, site = self._device_state, points_of(wait), caller_site()
        bound = bind(commands, tuple(bindings))

        def prepare() -> PythonExecutor:
            waves = ([command.dispatch(buffers) for command, buffers in wave] for wave in bound)
            return PythonExecutor(waves, mask=self._mask)

        def submit(signal: Fence | None) -> None:
            check_unused(commands)
            operation.submit(signal)
            for each in commands:
                each.recording.was_submitted = True

        if bound:
            used = {b.storage: None for wave in bound for _, buffers in wave for b in buffers}
            operation: Operation = Execute(device_state, site, points, None, prepare, [*used])
        else:
            operation = Operation(device_state, site, points)
        self._submit(operation, signal, submit)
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
        points = () if wait is None else points_of(wait)
        for argument in args:
            if type(argument) is Pending:
                points += argument.operation.readable(argument.path)
        operation = HostCall(
            self._device_state,
            caller_site(),
            points,
            None,
            fn,
            args,
            copy_context(),
            running_waker(),
        )
        self._submit(operation, signal, operation.submit)
        return Pending(operation)

    def flush(self) -> None:
        """Hand over anything that this thread has not handed over yet. Progress never needs it."""
        if (waker := running_waker()) is not None:
            run_locked(waker.stop_gathering)

    def _submit(
        self, operation: Operation, signal: Fence | None, submit: Callable[[Fence | None], None]
    ) -> None:
        if not self._is_blocking:
            run_locked(submit, signal)
            return
        points = operation.fence.points

        def submit_if_safe() -> None:
            if signal is not None:
                check_signal(signal, operation.wait)
            if error := deadlock_of(running_waker(), points, False, _NOT_BLOCKING):
                raise error
            submit(signal)

        try:
            run_locked(submit_if_safe)
            block_until_settled(points, None, _NOT_BLOCKING)
        except BaseException:
            run_locked(operation.fail, Cancelled("the blocking submission was interrupted"))
            raise
