"""Makes the system refuse threads or memory, as a container's limits would."""

import mmap
import threading
from contextlib import contextmanager
from unittest import mock


@contextmanager
def no_threads(refuses=lambda: True):
    """Only Timelane's own are refused, and only while `refuses` says so."""
    start = threading.Thread.start

    def start_or_refuse(thread):
        if thread.name.startswith("timelane") and refuses():
            raise RuntimeError("can't start new thread")
        start(thread)

    with mock.patch.object(threading.Thread, "start", start_or_refuse):
        yield


def no_mappings():
    return mock.patch.object(mmap, "mmap", side_effect=OSError(12, "Cannot allocate memory"))
