"""What a pipeline must not leave behind: threads, processes and shared memory."""

import contextlib
import sys
import threading
from pathlib import Path

import psutil

PIPELINE_THREADS = ("timelane-source", "timelane-stage", "timelane-workers", "timelane-pipeline")


def is_running(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def children(parent):
    return {child.pid for child in psutil.Process(parent).children()}


def workers():
    """This process's children, less the resource trackers that last as long as it does."""
    return {each.pid for each in psutil.Process().children() if not _is_tracker(each)}


def _is_tracker(process):
    with contextlib.suppress(psutil.Error):
        return "resource_tracker" in " ".join(process.cmdline())
    return False


def shared_memory(pid="self"):
    """The blocks that a process has mapped. One that has no name any more ends in "(deleted)"."""
    if sys.platform != "linux":
        return set()
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {line[line.index("/dev/shm/") :] for line in lines if "/dev/shm/psm_" in line}


@contextlib.contextmanager
def nothing_left_behind():
    threads, processes, blocks = set(threading.enumerate()), workers(), shared_memory()
    yield
    for thread in set(threading.enumerate()) - threads:
        if thread.name.startswith(PIPELINE_THREADS):
            thread.join(30)
            assert not thread.is_alive(), thread.name
    assert workers() <= processes
    assert shared_memory() <= blocks
