"""How a long loop lets others have a turn, so that no step lasts long."""

import time
from functools import partial

from ...queues.loops.wakers import STALL_SECONDS, Waker
from ...queues.operation import Operation
from ...queues.states import READY, RUNNING
from ...queues.timeline.steps import step


class Turn(Operation):
    """Succeeds in a later step: on the event loop of the task that awaits the call, behind the
    other tasks, or on a lane if there is no such loop or it is not coming.
    """

    __slots__ = ("_waker", "_posted_at", "_has_come")

    kind = "turn"

    def __init__(self, call: Operation) -> None:
        super().__init__(call.ledger, call.site, (), call)
        self._waker = call.awaiting_loop()
        self._has_come = False

    def proceed(self) -> bool:
        if self.state is READY:
            self.state, waker = RUNNING, self._waker
            if waker is None or waker.is_held_up():
                self.ledger.lanes.service.put(self, self.priority)
            else:
                self._posted_at = time.monotonic()
                waker.add_dependent(self)
                waker.post(partial(step, self._come))
        return self._has_come

    def check_loop(self, waker: Waker) -> None:
        if waker.is_held_up() or time.monotonic() - self._posted_at > STALL_SECONDS:
            self.ledger.lanes.service.put(self, self.priority)
            waker.remove_dependent(self)

    def _come(self) -> None:
        self.poke()
        self._has_come = True

    def claim(self) -> bool:
        return not self.is_settled

    def run(self) -> None:
        # A lock goes to whoever asks first after its release, so this thread must really stay away.
        time.sleep(1e-5)
        step(self._come)

    def abandon(self, error: BaseException) -> None:
        self.fail(error)

    def wind_down(self) -> bool:
        if self._waker is not None:
            self._waker.remove_dependent(self)
        return True

    def is_active(self) -> bool:
        return True
