"""Decides which source items an earlier run has done, and records those that this one does.

By position, an item's key in the store is that, as 8 bytes, and its value starts with its digest.
With `key=`, it is the digest of what that gives, and the value starts with `DONE` or `FAILED`.
Then come the stamps of its files.
"""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..support.platform.files import open_regular, replace
from . import stamps, version1
from .blame import shown
from .digests import Incomparable, digest
from .store import Record, RepeatedKey, Store, beside, delete, locked

DONE, FAILED = b"+", b"failed"
_USE_KEYS = " (for a source that changes, pass key=)"
MAX_UNWRITTEN = 4096
"""How many items of an old checkpoint are moved to the new one at a time."""


@dataclass(slots=True)
class Entry:
    """What is to be recorded of an item once it is done. It is from before any stage had it."""

    row: int | None
    key: bytes
    mark: bytes
    """Its digest, or `DONE`."""
    stamps: tuple[bytes, ...]
    name: Any
    """What `key=` gave."""


class Checkpoint:
    """The source's reader checks its items against it. Any thread may add to `unwritten`."""

    def __init__(self, path: Path, stages: list[str], key: Callable[[Any], object] | None) -> None:
        self._path, self._key = path.resolve(), key
        self.unwritten: deque[Record] = deque()
        """Items whose results are durable, for `flush` to write."""
        self.is_refused = self._is_unusable = False
        self._lock = threading.RLock()
        self._old: version1.Version1 | None = None
        with contextlib.ExitStack() as cleanup:
            cleanup.enter_context(locked(self._path, self._refusal))
            self._open(stages, cleanup)
            self._cleanup = cleanup.pop_all()

    def _open(self, stages: list[str], cleanup: contextlib.ExitStack) -> None:
        """A file of version 1 stays until the source has proved to be its own. Meanwhile,
        progress goes to its successor.
        """
        path, successor = self._path, beside(self._path, ".next")
        if _is_version1(path):
            self._old = version1.Version1(path, self._refusal)
            self._check_stages(self._old.stages, stages)
            cleanup.callback(self._settle_succession, self._old, successor)
            path = successor
        elif not path.exists():
            delete(successor)
        has_keys = self._key is not None
        self._store = Store(path, {"stages": stages, "keys": has_keys}, self._refusal)
        cleanup.callback(self._store.close)
        match self._store.description:
            case {"stages": [*theirs], "keys": had_keys}:
                self._check_stages(theirs, stages)
            case _:
                raise self._refusal("is damaged (it describes no job)")
        if had_keys != has_keys:
            raise self._refusal(f"is from another job: it had {'no' if has_keys else 'a'} key=")
        highest = None if has_keys else self._store.highest_key
        self._length = int.from_bytes(highest) + 1 if highest else 0
        """How many items the source had, at least."""
        self._is_in_doubt = self._length > 0
        """Until the source has proved to be the same, the file may be another job's."""

    def _settle_succession(self, old: version1.Version1, successor: Path) -> None:
        if self.is_refused:
            delete(successor)
        elif old.is_checked and not beside(successor, "-wal").exists() and successor.exists():
            replace(successor, self._path)

    def _refusal(self, reason: str, hint: str = "") -> InputError:
        self.is_refused = True
        return InputError(
            f"the checkpoint {self._path} {reason}; "
            f"give another path, or delete it to start again{hint}"
        )

    def _check_stages(self, theirs: list[str], ours: list[str]) -> None:
        if theirs != ours:
            were, are = (", ".join(map(str, each)) or "none" for each in (theirs, ours))
            raise self._refusal(f"is from another job: its stages were {were}, not {are}")

    def check(self, position: int, value: Any) -> Entry | None:
        """Ask this of each item in turn. It gives None for one that is done."""
        name = None
        try:
            if self._key is None:
                key, mark = position.to_bytes(8), digest(value)
            else:
                key, mark = digest(name := self._key(value)), DONE
            row = self._store.find(key)
        except Incomparable as error:
            raise InputError(
                f"a checkpoint could not tell item {position} of the source from another, as "
                f"{error}; pass a key= that gives each item's id, such as a text or a number"
            ) from None
        except RepeatedKey:
            raise InputError(
                f"key= must give each item a key of its own, but item {position} of the source "
                f"has that of an earlier one: {shown(name)}"
            ) from None
        was_done = self._old is not None and self._old.was_done(position, value)
        if row is not None and row[2] == mark:  # It is done, and named no file.
            return None
        entry = Entry(row and row[0], key, mark, stamps.stamps_of(value, name), name)
        if position >= self._length:
            self._is_in_doubt = False
        if row is not None:
            return entry if self._is_stale(entry, self._store.checked(row)[2], position) else None
        if not was_done:
            return entry
        self.unwritten.append(self.record_of(entry, False))
        if len(self.unwritten) >= MAX_UNWRITTEN:
            self.flush()
        return None

    def _is_stale(self, entry: Entry, stored: bytes, position: int) -> bool:
        """Whether an item that has a row is to be done again."""
        if stored == FAILED:
            return True
        if not stored.startswith(entry.mark):
            reason = f"is from another job: item {position} of its source was not the same as now"
            raise self._refusal(reason, _USE_KEYS)
        if has_changed := stamps.has_changed(stored.removeprefix(entry.mark), entry.stamps):
            self._is_in_doubt = False  # Else a long run of changed files would record nothing.
        return has_changed

    def check_length(self, length: int) -> None:
        if length < (least := max(self._length, self._old.length if self._old else 0)):
            raise self._refusal(
                f"is from another job: its source had at least {least} items, "
                f"but this one has {length}",
                _USE_KEYS,
            )

    def record_of(self, entry: Entry, has_failed: bool) -> Record:
        """A plain tuple, which the garbage collector need not look at while it waits."""
        if has_failed and self._key is not None:
            return entry.row, entry.key, FAILED
        files = stamps.packed(entry.stamps, has_failed) if entry.stamps else b""
        return entry.row, entry.key, entry.mark + files

    def flush(self) -> None:
        with self._lock:
            if self.unwritten and not (self._is_in_doubt or self.is_refused or self._is_unusable):
                self._is_unusable = True  # It stays so if the write fails, or is interrupted.
                self._store.write([self.unwritten.popleft() for _ in range(len(self.unwritten))])
                self._is_unusable = False

    def close(self) -> None:
        with self._lock, self._cleanup:
            self._is_in_doubt = False
            self.flush()
            self._is_unusable = True


def _is_version1(path: Path) -> bool:
    if not path.exists():
        return False
    with open_regular(path) as file:
        return file.read(len(version1.FORMAT)) == version1.FORMAT
