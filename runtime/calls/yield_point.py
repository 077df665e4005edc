"""A yield point in a long loop of the VM, so that no critical section lasts long."""

import time
from functools import partial

from ...queues.lifecycle import READY, RUNNING
from ...queues.loops.wakers import STALL_SECONDS, Waker
from ...queues.operation import Operation
from ...queues.timeline.critical_section import any_thread, run_locked


class YieldPoint(Operation):
    """Succeeds later: on the event loop of the task that awaits the call, behind the other
    tasks, or on a lane if there is no such loop or it is not coming.
    """

    __slots__ = ("_waker", "_posted_at", "_has_come")

    kind = "yield"

    def __init__(self, call: Operation) -> None:
        super().__init__(call.device_state, call.site, (), call)
        self._waker = call.awaiting_loop()
        self._has_come = False

    def proceed(self) -> bool:
        if self.state is READY:
            self.state, waker = RUNNING, self._waker
            if waker is None or waker.is_held_up():
                self.device_state.lanes.service.put(self, self.priority)
            else:
                self._posted_at = time.monotonic()
                waker.add_dependent(self)
                waker.post(partial(run_locked, self._come))
        return self._has_come

    def check_loop(self, waker: Waker) -> None:
        if waker.is_held_up() or time.monotonic() - self._posted_at > STALL_SECONDS:
            self.device_state.lanes.service.put(self, self.priority)
            waker.remove_dependent(self)

    def _come(self) -> None:
        self.wake()
        self._has_come = True

    def claim(self) -> bool:
        return not self.is_settled

    @any_thread
    def run(self) -> None:
        # A lock goes to whoever asks first after its release, so this thread must really stay away.
        time.sleep(1e-5)
        run_locked(self._come)

    def abandon(self, error: BaseException) -> None:
        self.fail(error)

    def clean_up(self) -> bool:
        if self._waker is not None:
            self._waker.remove_dependent(self)
        return True

    def is_active(self) -> bool:
        return True
