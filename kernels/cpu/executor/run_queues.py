"""The lists in which ready launches wait: one for each recording, priority and size class."""

from enum import IntEnum

from ...codegen.assembly import Register
from ...codegen.launch_args import LaunchArgs
from .groups import work_of
from .tables import Command

GROUP_WORK = 2 * 10**9, 12 * 10**9
GROUP_FETCHES = 12
"""A group of several launches has at most this many times the work of fetching its weights, within
those bounds: some tens of milliseconds. A larger one would gain little, and wake its loop to more
results at once."""
OWN_GROUP_FETCHES = 2
"""Waiting launches with this many times that work are worth a group beside those that run."""


class RunQueue(IntEnum):
    NEXT = 0
    RECORDING = 1
    PRIORITY = 2
    LONG = 3
    HEAD = 4
    TAIL = 5
    GROUPS = 6
    SERVED = 7
    WAITING = 8
    """The work of the launches from `HEAD` on. Lanes peek at both without the lock."""
    WORDS = 9


def most_work(recording: Register) -> Register:
    return (recording[Command.FETCHING] * GROUP_FETCHES).max(GROUP_WORK[0]).min(GROUP_WORK[1])


def own_group_work(queue: Register) -> Register:
    return (queue[RunQueue.RECORDING][Command.FETCHING] * OWN_GROUP_FETCHES).min(GROUP_WORK[1])


def is_ripe(queue: Register) -> Register:
    """Whether the launches that wait in `queue` should get a new group."""
    slots = RunQueue.HEAD, RunQueue.GROUPS, RunQueue.WAITING
    head, groups, waiting = (queue.word(slot).load_shared() for slot in slots)
    return head.differs(0) & (groups.equals(0) | (waiting >= own_group_work(queue)))


def push(queue: Register, launch: Register) -> None:
    launch[LaunchArgs.NEXT] = 0
    empty = queue[RunQueue.HEAD].equals(0)
    link = empty.select(queue.word(RunQueue.HEAD), queue[RunQueue.TAIL].word(LaunchArgs.NEXT))
    link.store_shared(launch)
    queue[RunQueue.TAIL] = launch
    queue.word(RunQueue.WAITING).store_shared(queue[RunQueue.WAITING] + work_of(launch))


def pop(queue: Register) -> Register:
    launch = queue[RunQueue.HEAD]
    queue.word(RunQueue.HEAD).store_shared(launch[LaunchArgs.NEXT])
    queue.word(RunQueue.WAITING).store_shared(queue[RunQueue.WAITING] - work_of(launch))
    return launch
