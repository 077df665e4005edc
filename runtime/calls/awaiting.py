"""How a caller who has lent its inputs waits for its call, and what happens if it is stopped."""

import time
from functools import partial

from ...errors import Cancelled
from ...queues.loops.fence import Fence
from ...queues.loops.waiting import block_until_settled
from ...queues.loops.wakers import Waker
from ...queues.operation import CallerRuns
from ...queues.timeline.critical_section import from_finalizer, run_locked
from ...scheduler.ir.program import Array
from .call import Call

READING_POLL = 0.0002
"""Seconds between looks at whether the kernels of a failed call have left its inputs."""


async def must_return(call: Call, waker: Waker, error: BaseException, has_signal: bool) -> bool:
    """For a task that meets `error` while it awaits `call`. Stops the call if it is not over.

    A cancelled call must leave the state as it was, so a commit is taken back. If that is no longer
    possible, the call has to count: it returns, and the cancellation strikes at the next wait.
    """
    run_locked(call.fail, Cancelled(f"the task that awaited the {call.label()} was cancelled"))
    if (transaction := call.transaction if call.value else None) is None:
        await until_unread(call, waker)
        return False
    if not has_signal and run_locked(transaction.revoke, call):
        return False
    return waker.postpone_cancellation(error)


def abandon(call: Call) -> None:
    """The collector ends the tasks of a dead loop."""
    from_finalizer(partial(call.fail, Cancelled("the task of the call was destroyed")))


async def until_unread(call: Call, waker: Waker) -> None:
    """Wait until no kernel of a call that has failed reads its inputs."""
    if run_locked(call.is_reading):
        await waker.pause_until(lambda: not run_locked(call.is_reading), READING_POLL)


def block_to_end(call: Call, signal: Fence | None) -> list[Array]:
    """Submit `call`, and give its outputs. No kernel reads its inputs once this has ended."""
    caller_runs = CallerRuns()
    try:
        run_locked(call.submit_with, caller_runs, signal)
        if not call.value:
            caller_runs.work()
            run_locked(caller_runs.leave)
        if not call.value:
            expires = call.timeout is not None
            block_until_settled(call.fence.points, None, "await module.invoke(...)", expires)
            _block_until_unread(call)
    except BaseException:
        run_locked(call.fail, Cancelled(f"the blocking {call.label()} was interrupted"))
        run_locked(caller_runs.leave)
        _block_until_unread(call)
        raise
    return call.hand_over()


def _block_until_unread(call: Call) -> None:
    while run_locked(call.is_reading):
        time.sleep(READING_POLL)
