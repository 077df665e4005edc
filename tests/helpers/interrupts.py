"""Raises `KeyboardInterrupt` at a chosen point of Timelane's code, as Ctrl-C would."""

import inspect
import sys
from contextlib import contextmanager
from pathlib import Path

import timelane

FOLDERS = "frontends", "kernels", "queues", "runtime", "scheduler"
OURS = (timelane.__path__[0], *(str(Path(timelane.__path__[-1], each)) for each in FOLDERS))
SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE


class Interrupter:
    """Counts this thread's points: each line, each call and return, and each return from C."""

    def __init__(self, at):
        self.at, self.count, self.place = at, 0, None

    def _point(self, frame):
        self.count += 1
        if self.count == self.at:
            self.place = f"{frame.f_code.co_filename}:{frame.f_lineno}"
            raise KeyboardInterrupt

    def trace(self, frame, event, argument):
        if not frame.f_code.co_filename.startswith((*OURS, "<timelane")) or _finalizing(frame):
            return None
        # Python runs no handler as a generator suspends or is closed.
        if event == "line" or (
            event in ("call", "return") and not frame.f_code.co_flags & SUSPENDS
        ):
            self._point(frame)
        return self.trace

    def profile(self, frame, event, argument):
        if event == "c_return" and frame.f_trace is not None:
            self._point(frame)


def _finalizing(frame):
    """Python drops what is raised in a finalizer, or as a generator is thrown away."""
    while frame is not None:
        if frame.f_code.co_name in ("__del__", "from_finalizer"):
            return True
        frame = frame.f_back
    return False


@contextmanager
def interrupted(at):
    """Gives an `Interrupter`, whose `place` is None afterwards if there were fewer points."""
    interrupter, before = Interrupter(at), (sys.gettrace(), sys.getprofile())
    sys.settrace(interrupter.trace)
    sys.setprofile(interrupter.profile)
    try:
        yield interrupter
    finally:
        sys.settrace(before[0])
        sys.setprofile(before[1])
