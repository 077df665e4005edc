"""The per-user cache on disk.

An entry appears whole, by a rename, and is never written again, so processes share the cache with
no lock. Every failure to read or write it counts as a miss.
"""

import contextlib
import functools
import os
import shutil
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import xxhash

from .platform.files import open_regular, others_can_write, set_mode

MAX_ENTRIES = 1000
"""On one cache, all of which is listed whenever it gains an entry."""

_PACKAGE = Path(sys.modules["timelane"].__path__[-1])
_IMPORTED = time.time_ns()
_digested: set[str] = set()
_warned: set[Path] = set()
_TEMPORARY = "draft-"
_ABANDONED_AFTER = 24 * 3600


def root() -> Path:
    if moved := os.environ.get("TIMELANE_CACHE"):
        return Path(os.path.expanduser(moved)).absolute()
    import platformdirs

    # A user with no home, as in some containers, has no cache.
    with contextlib.suppress(RuntimeError):
        if (folder := platformdirs.user_cache_path("timelane", False)).is_absolute():
            return folder
    return Path(os.devnull)


def make_root() -> Path:
    folder = root()
    folder.mkdir(0o700, parents=True, exist_ok=True)
    return folder


def warn_once(folder: Path, problem: str) -> None:
    if folder not in _warned:
        _warned.add(folder)
        message = f"the cache in {folder} cannot be used, so Timelane compiles again: {problem}"
        warnings.warn(message, stacklevel=1)


def digest(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(parts).encode())


def changed_since(path: Path | str, moment: int) -> bool:
    # On Windows the first is when it was created. A time in the future comes from another
    # machine's clock, and says nothing.
    status, now = os.stat(path), time.time_ns()
    return any(moment <= each <= now for each in (status.st_ctime_ns, status.st_mtime_ns))


def source_digest(*layers: str) -> str | None:
    """Names the code in some of the package's folders, for the keys of what that code makes.

    It is None if the files may not be the code that this process runs, as after an upgrade.
    """
    digests = list(map(_layer_digest, layers))
    return None if None in digests else digest(*digests)


def is_source_unchanged() -> bool:
    """Whether those digests still hold. Ask before writing what code that is imported late made."""
    with contextlib.suppress(OSError):
        return not any(changed_since(path, _IMPORTED) for path in tuple(_digested))
    return False


@functools.cache
def _layer_digest(layer: str) -> str | None:
    # With pathlib this would take twice as long, in every process that loads a model.
    found = ((at, name) for at, _, names in os.walk(_PACKAGE / layer) for name in names)
    paths = sorted(os.path.join(at, name) for at, name in found if name.endswith(".py"))
    _digested.update(paths)
    try:
        contents = [_file_digest(path) for path in paths]
        if not paths or any(changed_since(path, _IMPORTED) for path in paths):
            return None
    except OSError:
        return None
    return digest(*contents)


def _file_digest(path: str) -> bytes:
    with open(path, "rb", 0) as file:
        return xxhash.xxh3_128_digest(file.read())


class DiskCache:
    """A folder of the cache, which drops its least recently used entries beyond `limit` bytes."""

    def __init__(self, name: str, limit: int) -> None:
        self._root = root()
        self._folder, self._limit = self._root / name, limit

    def keys(self) -> list[str]:
        with contextlib.suppress(OSError):
            return [name for name in os.listdir(self._folder) if not name.startswith(_TEMPORARY)]
        return []

    def open(self, key: str) -> BinaryIO:
        """Raises `OSError` unless there is an entry that no other user can have written."""
        try:
            file = open_regular(self._folder / key)
        except PermissionError as error:
            warn_once(self._root, f"this user may not read {error.filename}")
            raise
        if others_can_write(file):
            file.close()
            warn_once(self._root, problem := f"another user can write {self._folder / key}")
            raise PermissionError(problem)
        with contextlib.suppress(OSError):
            os.utime(self._folder / key)
        return file

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        """A private folder for files that may become entries."""
        make_root()
        self._folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory("", _TEMPORARY, self._folder, True) as folder:
            yield Path(folder)

    def keep(self, temporary: Path, key: str) -> None:
        with contextlib.suppress(OSError):
            if temporary.stat().st_size <= self._limit:
                set_mode(temporary, self._folder.stat().st_mode & 0o644)
                temporary.replace(self._folder / key)
                self._evict()

    def _evict(self) -> None:
        found = []
        for entry in os.scandir(self._folder):
            with contextlib.suppress(FileNotFoundError):  # Another process evicted it.
                status = entry.stat()
                if not entry.name.startswith(_TEMPORARY):
                    found.append((status.st_mtime_ns, status.st_size, entry.path))
                elif status.st_mtime < time.time() - _ABANDONED_AFTER:
                    shutil.rmtree(entry.path, ignore_errors=True)
        room = self._limit
        for count, (_, size, path) in enumerate(sorted(found, reverse=True), 1):
            room -= size
            if room < 0 or count > MAX_ENTRIES:
                with contextlib.suppress(OSError):  # Windows keeps a file that is being read.
                    os.unlink(path)
