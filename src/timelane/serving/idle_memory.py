"""Gives back to the system what a burst of requests has left idle."""

import asyncio
import gc
import math
import time
from collections.abc import Callable, Collection

from .. import Device
from ..support.platform.memory import trim_heap
from .limits import MIB

DELAY_SECONDS = 3.0
MAX_BUSY_SECONDS = 60
"""A server that is never at rest gives memory back this often. It costs page faults to retake."""
KEPT_BYTES = 32 * MIB
"""A device that has no more than this idle keeps it, so that light traffic finds it ready."""


class IdleMemory:
    def __init__(self, is_busy: Callable[[], bool]) -> None:
        self.devices: Collection[Device] = ()
        self._is_busy = is_busy
        self._due, self._last_release = -math.inf, time.monotonic()
        self._may_collect = False

    def freeze_heap(self) -> None:
        """For a process that is only this server, once it has loaded. The garbage collector then
        leaves out all that exists now, which keeps its pauses short.
        """
        gc.collect()
        gc.freeze()
        self._may_collect = True

    def release_soon(self) -> None:
        """Call on the loop, whenever something has ended that may have held much memory."""
        if (now := time.monotonic()) >= self._due:
            self._due = now + DELAY_SECONDS
            asyncio.get_running_loop().call_later(DELAY_SECONDS, self._release_if_at_rest)

    def _release_if_at_rest(self) -> None:
        self._due, now = -math.inf, time.monotonic()
        if not self._is_busy() or now - self._last_release > MAX_BUSY_SECONDS:
            self._last_release = now
            asyncio.get_running_loop().run_in_executor(None, self._release)

    def _release(self) -> None:
        for device in self.devices:
            if device.stats().idle_bytes > KEPT_BYTES:
                device.trim()
        if self._may_collect:
            gc.collect()  # It also empties Python's free lists, whose objects each pin an arena.
        trim_heap()
