"""Where every call begins, whichever way it is made and whatever its options."""

from collections.abc import Sequence
from typing import Any

from ...checks import check_priority, check_timeout
from ...queues.loops.fence import Fence, Waitable, points_of
from ...queues.loops.wakers import Waker
from ...queues.memory.allocator import Memory
from ...queues.timeline.base import Points, are_reached
from ...queues.timeline.steps import schedule, step
from .call import Call
from .entry import Entry
from .instance import Instance
from .ordering import earlier_calls
from .plans import Plan
from .staging import Staging
from .transaction import Transaction

Finished = tuple[list[Any], Transaction | None]
"""The outputs of a call that is over, on the host, and what it has committed."""


def begin(
    instance: Instance,
    entry: Entry,
    args: Sequence[Any],
    waker: Waker | None,
    wait: Waitable,
    signal: Fence | None,
    priority: int,
    timeout: float | None,
    needs_handle: bool = False,
) -> Call | Finished:
    """Check a call, and give it as an operation to submit, or else finished.

    An operation exists so that others can wait for a call, watch it or stop it. A small call with
    nothing in its way is over before anyone could, and making one would double its cost.
    """
    inputs, plan, are_usable = entry.bind(args)
    points: Points = ()
    may_finish = are_usable and signal is None and not needs_handle
    if wait is not None:
        may_finish &= are_reached(points := points_of(wait))
    if priority != 0:
        priority = check_priority(priority)
    if timeout is not None:
        may_finish &= (timeout := check_timeout(timeout)) != 0
    if entry.groups and len(instance.memories) < len(instance.initial):
        instance.materialise(entry.variables)
    if (
        may_finish
        and plan
        and plan.is_small
        and (done := step(_run, instance, entry, plan, inputs))
    ):
        return done
    staging = None if are_usable and plan else Staging(entry, inputs, plan, are_usable)
    return Call(instance, entry, inputs, plan, staging, waker, points, priority, timeout)


def _run(instance: Instance, entry: Entry, plan: Plan, inputs: Sequence[Memory]) -> Finished | None:
    ledger = instance.ledger
    if ledger.observers or instance.drained is not None or not ledger.budget.lend(plan.claim):
        return None
    if not entry.groups:
        ledger.admit()
        return plan.run(inputs, None), None
    if instance.calls and earlier_calls(instance, entry.groups):
        return None
    ledger.admit()
    transaction = Transaction(instance)
    try:
        outputs = plan.run(inputs, transaction)
        transaction.commit()
    except BaseException:
        schedule(transaction.roll_back)
        raise
    return outputs, transaction
