"""Finds the files that an item names, so that a checkpoint notices when one has changed.

A file's stamp is a hash of its size and the time of its last change.
"""

import os
import re
import stat
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

from xxhash import xxh3_64_digest

from ..support.nests import attributes_of

MAX_DEPTH = 4
MAX_NAME_LENGTH = 4096
STAMP_BYTES = 8
NO_FILE = bytes(STAMP_BYTES)
"""Stands for a name that was no file's. The job may have made one there, which is no change."""
WANTED_FILE = b"\xff" * STAMP_BYTES
"""The same, in an item that failed. A file that comes to be there is a change."""

_NUMBERS = {int, float, bool, type(None)}
_SUFFIX = re.compile(r"\d*[a-zA-Z]\w*")


def files_of(*values: Any) -> list[os.stat_result | None]:
    """For each name in `values`, in the names' own order, its regular file if there is one."""
    names: set[str] = set()
    _find_names(values, names, MAX_DEPTH)
    return [*map(_regular_file, sorted(names))] if names else []


def stamps_of(*values: Any) -> tuple[bytes, ...]:
    return tuple(map(_stamp, files)) if (files := files_of(*values)) else ()


def _stamp(file: os.stat_result | None) -> bytes:
    return NO_FILE if file is None else xxh3_64_digest(b"%d %d" % (file.st_size, file.st_mtime_ns))


def packed(stamps: Sequence[bytes], has_failed: bool) -> bytes:
    """What to store, which is nothing if there is no file to look at again."""
    if has_failed:
        return b"".join(WANTED_FILE if each == NO_FILE else each for each in stamps)
    return b"" if stamps.count(NO_FILE) == len(stamps) else b"".join(stamps)


def has_changed(stored: bytes, stamps: Sequence[bytes]) -> bool:
    """A file that is gone has not: jobs move and delete those that they are through with."""
    earlier = [stored[at : at + STAMP_BYTES] for at in range(0, len(stored), STAMP_BYTES)]
    if len(earlier) != len(stamps):
        return True
    pairs = zip(earlier, stamps, strict=True)
    return any(old != new and NO_FILE not in (old, new) for old, new in pairs)


def _find_names(values: Iterable[Any], names: set[str], depth: int) -> None:
    for value in values:
        if isinstance(value, str):
            if ("." in value or "/" in value or "\\" in value) and _looks_like_path(value):
                names.add(value)
        elif type(value) in _NUMBERS:
            continue
        elif hasattr(type(value), "__fspath__"):
            names.add(os.fsdecode(value))
        elif depth:
            _find_names(_parts_of(value), names, depth - 1)


def _parts_of(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, (tuple, list)):
        return value
    if isinstance(value, bytes | bytearray | memoryview | range) or callable(value):
        return ()
    if isinstance(value, Mapping):
        return value.values()
    return value if isinstance(value, Sequence | Set) else attributes_of(value).values()


def _looks_like_path(text: str) -> bool:
    """Asking the system about every text would be slow. Windows takes one that starts with two
    slashes for a share, and would log in to whatever machine it names.
    """
    if len(text) > MAX_NAME_LENGTH or "\n" in text:
        return False
    if "/" in text or "\\" in text:
        return "://" not in text and text[:2].replace("\\", "/") not in ("//", "/?")
    _, dot, suffix = text.rpartition(".")
    return bool(dot and _SUFFIX.fullmatch(suffix))


def _regular_file(name: str) -> os.stat_result | None:
    try:
        status = os.stat(name)
    except (OSError, ValueError):
        return None
    return status if stat.S_ISREG(status.st_mode) else None
