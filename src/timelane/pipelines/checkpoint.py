"""Decides which source items an earlier run has done, and records those that this one does.

An item's key in the store is its position, as 8 bytes. Its value is its digest, and then the stamps
of its files.
"""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import InputError
from ..support.platform.files import open_regular, replace
from . import stamps, version1
from .digests import Incomparable, digest
from .store import Store, beside, delete, locked

DIGEST_BYTES = 16
MAX_UNWRITTEN = 4096
"""How many items of an old checkpoint are moved to the new one at a time."""


class Entry(NamedTuple):
    """What is to be recorded of an item once it is done. It is from before any stage had it."""

    row: int | None
    key: bytes
    digest: bytes
    stamps: list[bytes]


class Checkpoint:
    """The source's reader checks its items against it. Any thread may add to it."""

    def __init__(self, path: Path, stages: list[str]) -> None:
        self._path = path.resolve()
        self.unwritten: deque[tuple[int | None, bytes, bytes]] = deque()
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
        self._store = Store(path, {"stages": stages}, self._refusal)
        cleanup.callback(self._store.close)
        match self._store.description:
            case {"stages": [*theirs]}:
                self._check_stages(theirs, stages)
            case _:
                raise self._refusal("is damaged (it describes no job)")
        highest = self._store.highest_key
        self._length = int.from_bytes(highest) + 1 if highest else 0
        """How many items the source had, at least."""
        self._is_in_doubt = self._length > 0
        """Until the source has proved to be the same, the file may be another job's."""

    def _settle_succession(self, old: version1.Version1, successor: Path) -> None:
        if self.is_refused:
            delete(successor)
        elif old.is_checked and not beside(successor, "-wal").exists() and successor.exists():
            replace(successor, self._path)

    def _refusal(self, reason: str) -> InputError:
        self.is_refused = True
        return InputError(
            f"the checkpoint {self._path} {reason}; give another path, or delete it to start again"
        )

    def _check_stages(self, theirs: list[str], ours: list[str]) -> None:
        if theirs != ours:
            were, are = (", ".join(map(str, each)) or "none" for each in (theirs, ours))
            raise self._refusal(f"is from another job: its stages were {were}, not {are}")

    def check(self, position: int, value: Any) -> Entry | None:
        """Ask this of each item in turn. It gives None for one that is done."""
        key = position.to_bytes(8)
        try:
            content = digest(value)
        except Incomparable as error:
            raise InputError(
                f"a checkpoint could not tell item {position} of the source from another, as "
                f"{error}; have the source give ids or paths, and load the items in a stage"
            ) from None
        was_done = self._old is not None and self._old.was_done(position, value)
        if (row := self._store.find(key)) is None:
            entry = Entry(None, key, content, stamps.stamps_of(value))
            if not was_done:
                return entry
            self.add(entry, False)
            if len(self.unwritten) >= MAX_UNWRITTEN:
                self.flush()
            return None
        number, _, stored, _ = row
        if stored[:DIGEST_BYTES] != content:
            raise self._refusal(
                f"is from another job: item {position} of its source was not the same as now"
            )
        if position + 1 == self._length:
            self._is_in_doubt = False
        files = stored[DIGEST_BYTES:]
        if not files or not stamps.has_changed(files, now := stamps.stamps_of(value)):
            return None
        self._is_in_doubt = False  # Else a long run of changed files would record nothing.
        return Entry(number, key, content, now)

    def check_length(self, length: int) -> None:
        if length < (least := max(self._length, self._old.length if self._old else 0)):
            raise self._refusal(
                f"is from another job: its source had at least {least} items, "
                f"but this one has {length}"
            )

    def add(self, entry: Entry, has_failed: bool) -> None:
        """Note that an item's results are stored, for `flush` to write. It never blocks."""
        value = entry.digest + stamps.packed(entry.stamps, has_failed)
        self.unwritten.append((entry.row, entry.key, value))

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
