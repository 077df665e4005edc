"""Forks and child processes, and the sockets that lead to other processes."""

import contextlib
import os
import signal
import stat
import sys
import threading
from collections.abc import Callable, Sequence
from typing import IO, TYPE_CHECKING, Any

if TYPE_CHECKING:  # A warm load needs neither.
    import socket
    import subprocess

_SIGKILL = 9


def at_fork(**actions: Callable[[], object]) -> None:
    """`os.register_at_fork`. Windows has no fork."""
    if sys.platform != "win32":
        os.register_at_fork(**actions)


joined_at_fork: set[threading.Thread] = set()
"""Threads whose work the child of a fork would wait for. See `join_threads`."""


def join_threads() -> None:
    """To run before a fork, and before any action that takes a lock which they may need."""
    for thread in joined_at_fork.copy() - {threading.current_thread()}:
        thread.join()


def hold_at_fork(lock: "threading.Lock | threading.RLock") -> None:
    """Make a fork wait for `lock`, so that the child finds nothing half done."""

    def acquire() -> None:
        join_threads()
        lock.acquire()

    def release() -> None:
        with contextlib.suppress(RuntimeError):  # It was made while the fork was waiting.
            lock.release()

    at_fork(before=acquire, after_in_parent=release, after_in_child=release)


def lock_held_at_fork() -> "threading.RLock":
    lock = threading.RLock()
    hold_at_fork(lock)
    return lock


def start_child(command: Sequence[str], log: IO[Any]) -> "subprocess.Popen[bytes]":
    """Ctrl-C at the terminal does not reach it. It should call `end_with_parent`."""
    import subprocess

    apart: dict[str, Any] = {"start_new_session": True}
    if sys.platform == "win32":
        apart = {"creationflags": subprocess.CREATE_NO_WINDOW}
    # OpenBLAS's threads spin as they start, and page faults are much of the time to read a model.
    settings = {
        "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
        **os.environ,
        "OPENBLAS_NUM_THREADS": "1",
    }
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=settings, **apart
    )


def end_with_parent() -> None:
    """Exit as soon as the pipe on standard input closes."""
    # It is moved, because on Windows a library cannot be loaded while standard input is being read.
    lifeline = os.dup(0)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)

    def watch() -> None:
        os.read(lifeline, 1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def kill_with_descendants(pid: int) -> None:
    """Outside Windows, those are the processes of the session that it has begun."""
    if sys.platform == "win32":
        import psutil

        family = []
        with contextlib.suppress(psutil.Error):
            family = [process := psutil.Process(pid), *process.children(recursive=True)]
        for member in family:
            with contextlib.suppress(psutil.Error):
                member.kill()
    else:
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)  # It may have no session yet.
            os.killpg(pid, signal.SIGKILL)


def was_killed(exit_code: int) -> bool:
    """Whether a process ended as one does when the system runs out of memory."""
    return exit_code == -_SIGKILL


def has_children() -> bool:
    if sys.platform != "linux":  # Python has `waitid` on macOS only from 3.13 on.
        import psutil

        return bool(psutil.Process().children())
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def allow_quick_restart(listener: "socket.socket") -> None:
    """Let it take a port whose last connections linger. Windows does so unasked, and with this
    option would share a port that is in use.
    """
    import socket

    if sys.platform != "win32":
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)


def socket_ends() -> list[tuple[object, object]]:
    """For each socket of this process: its own address and its peer's. Either may be empty."""
    if sys.platform == "win32":
        import psutil

        return [(each.laddr, each.raddr) for each in psutil.Process().net_connections()]
    ends = []
    for number in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(os.fstat(number).st_mode):
                ends.append(_ends_of(number))
    return ends


def _ends_of(number: int) -> tuple[object, object]:
    import socket

    borrowed = socket.socket(fileno=number)
    try:
        own, peer = borrowed.getsockname(), None
        with contextlib.suppress(OSError):
            peer = borrowed.getpeername()
        return own, peer
    finally:
        borrowed.detach()
