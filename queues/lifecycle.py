"""The states of an operation, and the ways between them."""

import enum


class State(enum.Enum):
    """Each value says what an operation in that state is waiting for."""

    NEW = "admission"
    WAITING = "its fences, its inputs and its turn on the state"
    READY = "memory"
    COPYING = "copies of its inputs"
    RUNNING = "kernels and host calls"
    STOPPING = "the work that had begun when it failed"
    RETIRED = "nothing"


NEW, WAITING, READY, COPYING, RUNNING, STOPPING, RETIRED = State

TRANSITIONS: dict[State, tuple[State, ...]] = {
    NEW: (WAITING,),
    WAITING: (READY, RETIRED),
    READY: (COPYING, RUNNING, RETIRED),
    COPYING: (RUNNING, STOPPING, RETIRED),
    RUNNING: (STOPPING, RETIRED),
    STOPPING: (RETIRED,),
    RETIRED: (),
}
