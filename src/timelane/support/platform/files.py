"""Opening, copying and replacing files."""

import contextlib
import errno
import os
import stat
import sys
import time
from collections.abc import Callable
from io import BufferedReader
from pathlib import Path
from typing import BinaryIO, TypeVar

T = TypeVar("T")

IN_USE_SECONDS = 1.0
"""How long to wait for a file that Windows refuses because another process has it."""

_COPY_BYTES = 1 << 20
_OWN_FILES = ("/proc/self", "/dev/fd", "/dev/stdin")


def _once_free(action: Callable[[], T]) -> T:
    """Windows replaces no file that is open, if only to a virus scanner, and opens none that is
    being replaced or deleted. Both pass in a moment, and look like a lack of permission.
    """
    deadline = time.monotonic() + IN_USE_SECONDS
    while sys.platform == "win32" and time.monotonic() < deadline:
        with contextlib.suppress(PermissionError):
            return action()
        time.sleep(0.01)
    return action()


def _open_at_once(name: str, flags: int) -> int:
    """Opening a named pipe would otherwise wait for a writer."""
    return os.open(name, flags | getattr(os, "O_NONBLOCK", 0))


def open_regular(path: Path) -> BufferedReader:
    """Open a file to read. A pipe or a device, which could block or never end, is refused."""
    if os.path.isdir(path):  # Windows would say that permission is denied.
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
    file = _once_free(lambda: open(path, "rb", opener=_open_at_once))  # noqa: SIM115
    if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        file.close()
        raise OSError("it is not a regular file")
    return file


def is_same_for_other_processes(path: Path) -> bool:
    return not any(map(path.absolute().is_relative_to, _OWN_FILES))


def others_can_write(file: BinaryIO) -> bool:
    """Windows has no such owners and modes: there a file is as private as its folder."""
    if sys.platform == "win32":
        return False
    status = os.fstat(file.fileno())
    is_shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return status.st_uid not in (0, os.geteuid()) or bool(is_shared)


def set_mode(path: Path, mode: int) -> None:
    """Windows has only a mark for read-only, and a file with that can't be replaced or deleted."""
    if sys.platform != "win32":
        path.chmod(mode)


def copy_some(source: BinaryIO, start: int, count: int, target: int) -> int:
    """Write up to `count` bytes from `start` on to the descriptor `target`, and say how many."""
    if sys.platform == "linux":  # Elsewhere `sendfile` writes only to sockets.
        return os.sendfile(target, source.fileno(), start, count)
    source.seek(start)
    return os.write(target, source.read(min(count, _COPY_BYTES)))


def flush_to_disk(file: BinaryIO) -> None:
    """Make what was written outlast a power cut. Windows needs `file` to be open for writing."""
    file.flush()
    os.fsync(file.fileno())
    if sys.platform == "darwin":
        import fcntl

        # There `fsync` leaves it in the drive's cache. Not every file system can do better.
        with contextlib.suppress(OSError):
            fcntl.fcntl(file.fileno(), fcntl.F_FULLFSYNC)


def replace(temporary: Path, target: Path) -> None:
    """Rename `temporary` over `target`, in one step."""
    _once_free(lambda: os.replace(temporary, target))


def is_broken_pipe(error: OSError) -> bool:
    """Whether a write failed because nobody reads any more."""
    if sys.platform == "win32" and error.errno == errno.EINVAL:
        return error.filename is None
    return isinstance(error, BrokenPipeError)
