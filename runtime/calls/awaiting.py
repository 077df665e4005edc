"""How a caller who has lent its inputs waits for its call, and what happens if it is stopped."""

import time
from functools import partial

from ...errors import Cancelled
from ...queues.loops.fence import Fence
from ...queues.loops.waiting import block_until_settled, until_ended
from ...queues.loops.wakers import Waker
from ...queues.operation import Guest
from ...queues.timeline.steps import from_finalizer, step
from ...scheduler.ir.program import Array
from .call import Call
from .transaction import Transaction

READING_POLL = 0.0002
"""Seconds between looks at whether the kernels of a failed call have left its inputs."""


async def run_to_end(call: Call, signal: Fence | None, waker: Waker) -> list[Array]:
    """Submit `call`, and give its outputs. No kernel reads its inputs once this has ended."""
    try:
        step(call.submit, signal)
        if call.is_settled:
            await waker.checkpoint()
        else:
            await until_ended(call)
        if call.error is not None:
            await _until_unread(call, waker)
    except GeneratorExit:  # The collector ends the tasks of a dead loop.
        from_finalizer(partial(call.fail, Cancelled("the task of the call was destroyed")))
        raise
    except BaseException as error:
        step(call.fail, Cancelled(f"the task that awaited the {call.label()} was cancelled"))
        transaction = call.transaction if call.value else None
        if transaction is None or not must_return(transaction, waker, error, signal is not None):
            await _until_unread(call, waker)
            raise
    return call.hand_over()


def must_return(
    transaction: Transaction, waker: Waker, error: BaseException, has_signalled: bool = False
) -> bool:
    """For a task that meets `error` after its call has committed.

    A cancelled call must leave the state as it was, so the commit is taken back. If others may
    have seen it, the call has to count: it returns, and the cancellation strikes at the next wait.
    """
    if isinstance(error, GeneratorExit) or (not has_signalled and step(transaction.revoke)):
        return False
    return waker.postpone_cancellation(error)


async def _until_unread(call: Call, waker: Waker) -> None:
    if step(call.is_reading):
        await waker.pause_until(lambda: not step(call.is_reading), READING_POLL)


def block_to_end(call: Call, signal: Fence | None) -> list[Array]:
    """The blocking form of `run_to_end`."""
    guest = Guest()
    try:
        step(call.submit_with, guest, signal)
        if not call.value:
            guest.work()
            step(guest.leave)
        if not call.value:
            expires = call.timeout is not None
            block_until_settled(call.fence.points, None, "await module.invoke(...)", expires)
            _block_until_unread(call)
    except BaseException:
        step(call.fail, Cancelled(f"the blocking {call.label()} was interrupted"))
        step(guest.leave)
        _block_until_unread(call)
        raise
    return call.hand_over()


def _block_until_unread(call: Call) -> None:
    while step(call.is_reading):
        time.sleep(READING_POLL)
