"""The log in which native lanes note when each workgroup ran."""

from array import array

import numpy as np

from ....errors import InputError
from ....queues.timeline.critical_section import run_locked
from ...backend import Workgroup
from ...codegen.launch_args import LOG_HEADER, SpanRecord

MAX_SPANS = 1_000_000

LOG_ADDRESS = array("q", [0])
"""The one word that every lane reads before a workgroup."""

# Never freed: a workgroup that began before a log was closed still writes to it afterwards.
_memory: list[np.ndarray[tuple[int], np.dtype[np.int64]]] = []


def _open() -> np.ndarray[tuple[int], np.dtype[np.int64]]:
    if LOG_ADDRESS[0]:
        raise InputError("a trace is already being recorded in this process")
    if not _memory:
        _memory.append(np.zeros(LOG_HEADER + MAX_SPANS * SpanRecord.WORDS, np.int64))
    words = _memory[0]
    words[LOG_HEADER : LOG_HEADER + words[0] * SpanRecord.WORDS] = 0
    words[:LOG_HEADER] = 0, MAX_SPANS
    LOG_ADDRESS[0] = words.ctypes.data
    return words


class SpanLog:
    """Logs the workgroups of every device in the process, up to `MAX_SPANS`, until it is closed."""

    def __init__(self) -> None:
        self._words = run_locked(_open)
        self.dropped = 0
        self.names: dict[int, tuple[str, str]] = {}
        """The kernel and source location of each dispatch. Whoever keeps the log fills it in."""

    def close(self) -> list[Workgroup]:
        LOG_ADDRESS[0] = 0
        count = int(self._words[0])
        self.dropped = max(count - MAX_SPANS, 0)
        spans = self._words[LOG_HEADER:].reshape(-1, SpanRecord.WORDS)[:count]
        return [
            Workgroup(*self.names.get(span[SpanRecord.DISPATCH], ("kernel", "")), *span)
            for span in spans.tolist()
            # A lane may still be writing it, and on Arm its words can arrive in any order.
            if all(
                span[word]
                for word in (SpanRecord.DISPATCH, SpanRecord.LANE, SpanRecord.START, SpanRecord.END)
            )
        ]
