"""What is beyond the schedule, and may yet wake the test: threads, sockets and processes."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from types import FrameType
from typing import Any

from ..queues.registry import all_device_states
from ..queues.timeline.critical_section import run_locked
from ..support.internals.frames import thread_frames, waits_for_work
from ..support.platform.processes import has_children, socket_ends
from .places import module_of
from .threads import SimThreads


class ExternalActivity:
    def __init__(self, threads: SimThreads, is_wake_due: Callable[[], bool]) -> None:
        self.futures: list[Future[Any]] = []
        """What the test has handed to executors that are not simulated."""
        self.own_device_state: object = None
        self._threads, self._is_wake_due = threads, is_wake_due
        self._bystanders = set(self._busy_threads())
        """Threads that had work of their own when the seed began."""

    def at_work(self, does_io: bool) -> list[str]:
        """Names what the test has set off, and is still going."""
        busy = (each for each in self._busy_threads() if each not in self._bystanders)
        found = [f"the real thread {each.name!r}" for each in busy]
        if blocked := [job for job in list(self._threads.running) if job.is_running]:
            frames = _frames_of_others()
            for job in blocked:
                frame = frames.get(job.thread.ident or 0) if job.thread else None
                if frame is None or not waits_for_work(frame):
                    found.append(f"a real thread that blocked in {job.label}")
        self.futures = [each for each in self.futures if not each.done()]
        if self.futures:
            found.append("an executor that is not simulated")
        if run_locked(self._is_another_device_active) or self._is_wake_due():
            found.append("a device that is not simulated")
        if does_io and has_children():
            found.append("a real process")
        if does_io and any(_sockets()):
            found.append("a real socket")
        return found

    def has_bystanders(self) -> bool:
        """Whether there is something that the test may have set off unseen."""
        return bool(self._bystanders or _sockets())

    def _is_another_device_active(self) -> bool:
        others = (each for each in all_device_states() if each is not self.own_device_state)
        return any(operation.is_active() for each in others for operation in each.operations)

    def _busy_threads(self) -> Iterator[threading.Thread]:
        skipped = {threading.current_thread(), *(job.thread for job in list(self._threads.jobs))}
        others = [each for each in threading.enumerate() if each not in skipped]
        frames = _frames_of_others() if others else {}
        for thread in others:
            frame = frames.get(thread.ident or 0)
            if thread.name.startswith("timelane-"):
                # These are accounted for by their devices, unless they run a pipeline's stage.
                if frame is not None and not module_of(frame).startswith(("timelane.", "thread")):
                    yield thread
            elif frame is None or not waits_for_work(frame):
                yield thread


def _frames_of_others() -> dict[int, FrameType]:
    """With this thread's own frame they would form a cycle, and keep the test's objects alive."""
    frames = thread_frames()
    del frames[threading.get_ident()]
    return frames


def _sockets() -> list[bool]:
    """For each socket that has an address: whether it is connected to another process."""
    ends = [each for each in socket_ends() if any(each)]
    known = set(ends)
    return [bool(peer) and (peer, own) not in known for own, peer in ends]
