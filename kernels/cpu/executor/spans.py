"""The log in which native lanes note when each workgroup ran."""

from __future__ import annotations

from array import array
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakSet

import numpy as np

from ....errors import InputError
from ....queues.timeline.callbacks import LOCK
from ...codegen.launch_args import LOG_HEADER, Span

if TYPE_CHECKING:
    from .recording import NativeRecording

MAX_SPANS = 1_000_000

LOG_ADDRESS = array("q", [0])
"""The one word that every lane reads before a workgroup."""
RECORDINGS: WeakSet[NativeRecording] = WeakSet()

# Never freed: a workgroup that began before a log was closed still writes to it afterwards.
_memory: list[np.ndarray[tuple[int], np.dtype[np.int64]]] = []


class Workgroup(NamedTuple):
    kernel: str
    location: str
    dispatch: int
    lane: int
    group: int
    start: int
    end: int


class SpanLog:
    """Logs the workgroups of every device in the process, up to `MAX_SPANS`, until it is closed."""

    def __init__(self) -> None:
        with LOCK:
            if LOG_ADDRESS[0]:
                raise InputError("a trace is already being recorded in this process")
            if not _memory:
                _memory.append(np.zeros(LOG_HEADER + MAX_SPANS * Span.WORDS, np.int64))
            self._words = words = _memory[0]
            words[LOG_HEADER : LOG_HEADER + words[0] * Span.WORDS] = 0
            words[:LOG_HEADER] = 0, MAX_SPANS
            LOG_ADDRESS[0] = words.ctypes.data
        self.dropped = 0
        self.names: dict[int, tuple[str, str]] = {}
        """For dispatches whose modules may be gone by the time that the log is closed."""

    def close(self) -> list[Workgroup]:
        with LOCK:
            LOG_ADDRESS[0] = 0
            for recording in RECORDINGS:
                self.names.update(recording.dispatches)
        count = int(self._words[0])
        self.dropped = max(count - MAX_SPANS, 0)
        spans = self._words[LOG_HEADER:].reshape(-1, Span.WORDS)[:count]
        return [
            Workgroup(*self.names.get(span[Span.DISPATCH], ("kernel", "")), *span)
            for span in spans.tolist()
            if span[Span.END]
        ]
