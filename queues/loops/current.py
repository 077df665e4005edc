"""Which event loop is running on this thread, and where in its task."""

import sys
from inspect import CO_COROUTINE
from types import FrameType
from typing import TYPE_CHECKING

from ...errors import LoopError
from ..timeline.sites import Site
from .trio_waker import TrioWaker
from .wakers import Waker, this_thread

if TYPE_CHECKING or "asyncio" in sys.modules:
    from ...support.internals.asyncio_tasks import current_task, running_loop
    from .asyncio_waker import AsyncioWaker
else:

    def running_loop():
        """Stands in until the program imports asyncio, which is a third of our own import time."""
        global AsyncioWaker, current_task, running_loop
        if not hasattr(sys.modules.get("asyncio"), "current_task"):
            return None
        from .asyncio_waker import AsyncioWaker  # Before the last of the names is replaced.

        # isort: split
        from ...support.internals.asyncio_tasks import current_task, running_loop

        return running_loop()


_LOOP_PACKAGES = ("asyncio.", "anyio.", "trio.")


def running_waker() -> Waker | None:
    """The waker of the loop that is running on this thread, if there is one."""
    waker = this_thread.waker
    loop = running_loop()
    # Trio can be the guest of an asyncio loop. Then what counts is whose task is running.
    if loop is None or current_task(loop) is None:
        trio = sys.modules.get("trio")
        if trio is not None and hasattr(trio, "lowlevel") and trio.lowlevel.in_trio_run():
            token = trio.lowlevel.current_trio_token()
            if waker is None or waker.key is not token:
                waker = this_thread.waker = TrioWaker(trio, token)
            return waker
        if loop is None:
            return None
    if waker is None or waker.key is not loop:
        waker = this_thread.waker = AsyncioWaker(loop)
    return waker


def no_loop() -> Waker:
    """For `running_waker() or no_loop()`."""
    raise LoopError("awaiting needs a running asyncio, uvloop or trio event loop")


def awaiting_site(waker: Waker) -> Site:
    """The user's line that awaits the coroutine which calls this, or else the name of the task."""
    frame: FrameType | None = sys._getframe(1).f_back
    while frame is not None and frame.f_code.co_flags & CO_COROUTINE:
        if not frame.f_globals.get("__name__", "").startswith(_LOOP_PACKAGES):
            return frame.f_code, frame.f_lasti
        frame = frame.f_back
    return waker.task_name()
