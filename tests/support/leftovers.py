"""What a pipeline must not leave behind: threads, processes and shared memory."""

import contextlib
import os
import threading
from pathlib import Path

PIPELINE_THREADS = ("timelane-source", "timelane-stage", "timelane-workers", "timelane-pipeline")


def _stat(pid):
    """The state, the parent, the group and the session, or nothing if it is gone."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:4]
    return []


def is_running(pid):
    return _stat(pid)[:1] not in ([], ["Z"])


def children(parent):
    pids = (int(name) for name in os.listdir("/proc") if name.isdigit())
    return {pid for pid in pids if _stat(pid)[1:2] == [str(parent)]}


def workers():
    """This process's children, less the resource trackers that last as long as it does."""
    commands = {pid: Path(f"/proc/{pid}/cmdline").read_text() for pid in children(os.getpid())}
    return {pid for pid, command in commands.items() if "resource_tracker" not in command}


def shared_memory(pid="self"):
    """The blocks that a process has mapped. One that has no name any more ends in "(deleted)"."""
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
