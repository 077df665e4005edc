"""What all parts of one run of a pipeline share. Like them, it changes only under the lock."""

from __future__ import annotations

import contextvars
import sys
import threading
from collections.abc import Callable
from typing import Protocol

from ..errors import ExecutionError
from ..queues.loops.lanes import Lanes, ThreadLanes
from ..queues.loops.wakers import Waker
from ..queues.operation import Operation
from .meters import Meters
from .waiting import Condition

RETRY_SECONDS = 0.005
"""How long a pipeline waits before it asks again of a device that was full."""


class BrokenStage(ExecutionError):
    """A stage can do no item at all, so its error ends the run whatever `on_error` says."""


class Work(Protocol):
    def stop(self) -> None:
        """End as soon as possible, and retire then."""


def _portable_context() -> contextvars.Context:
    """The caller's context, less the note of which loop it runs on: stages may run on another."""
    context = contextvars.copy_context()
    if (sniffio := sys.modules.get("sniffio")) is not None:
        context.run(sniffio.current_async_library_cvar.set, None)
    return context


class Run:
    def __init__(
        self,
        waker: Callable[[], Waker],
        simulated: Lanes | None,
        ordered: bool,
        raises: bool,
        meters: Meters,
    ) -> None:
        """`waker` gives that of the loop on which async code is to run. Its first call may start
        that loop, so it must come without the lock. `simulated` lanes take the place of threads.
        """
        self.waker = waker
        self.ordered = ordered
        self.meters = meters
        self.context = _portable_context()
        self.stopped = False
        self.failure: BaseException | None = None
        """What stopped it, if the consumer has yet to hear of it."""
        self.calls: dict[Operation, None] = {}
        """Those of modules that have not settled."""
        self.results, self.idle = Condition(self.calls.copy), Condition()
        self.work: dict[Work, None] = {}
        """All that is under way, oldest first."""
        self.is_simulated = simulated is not None
        self._simulated, self._raises = simulated, raises
        self._lanes: list[ThreadLanes] = []

    def lanes(self, width: int, name: str) -> Lanes:
        """Where plain functions run. The threads are not the device's shared ones, because users
        count on a generator, or a stage with one worker, staying on one thread.
        """
        if self._simulated is not None:
            return self._simulated
        self._lanes.append(lanes := ThreadLanes(width, name))
        return lanes

    def close_lanes(self) -> list[threading.Thread]:
        return [thread for lanes in self._lanes for thread in lanes.close()]

    def is_fatal(self, error: BaseException) -> bool:
        """Whether an item's error is to be raised, and not returned."""
        return self._raises or not isinstance(error, Exception) or isinstance(error, BrokenStage)

    def retire(self, work: Work) -> None:
        self.work.pop(work, None)
        if self.stopped and not self.work:
            self.idle.notify()

    def is_idle(self) -> bool:
        return not self.work

    def stop(self, failure: BaseException | None = None) -> None:
        """Start nothing more, and cancel what can be."""
        if self.stopped:
            return
        self.stopped, self.failure = True, failure
        self.meters.freeze()
        self.results.notify()
        # The youngest first, so that none starts in the place of one that has been cancelled.
        for work in reversed(tuple(self.work)):
            work.stop()
