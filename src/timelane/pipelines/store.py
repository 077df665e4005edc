"""The SQLite database of a checkpoint: a value for each key, with flat memory however many.

Its `application_id` and `user_version` name the format and its version. It has three tables.

- `job` has one row: the job's description as JSON, and the last id that `places` covers.
- `items` has a row for each key, in the order in which they were written, with ids from 1 on.
  `crc` is the CRC-32 of the key and the value.
- `places` gives the id of a key. An index of SQLite's own would rewrite a page for every new key,
  so this one is filled in bulk. The keys that it lacks so far are held in memory.

A source mostly comes in the order of the last run, so `find` reads ahead in `items`.
"""

from __future__ import annotations

import contextlib
import json
import sqlite3
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from zlib import crc32

from ..errors import InputError
from ..support.platform.files import replace

APPLICATION_ID, VERSION = int.from_bytes(b"TLck"), 2
HEADER = struct.Struct(">20s40xI4xI")
"""The start of the file: what `_MAGIC` is to be, the version and the application's id."""
MAX_UNINDEXED = 1 << 17
MAX_READ_AHEAD = 1024

Row = tuple[int, bytes, bytes, int]
"""The id, the key, the value and the CRC."""
Refusal = Callable[[str], Exception]

_MAGIC = b"SQLite format 3\0\x10\0\2\2"  # Pages of 4 KiB, and a write-ahead log.
_SETTINGS = """
    PRAGMA locking_mode = EXCLUSIVE; -- So the log needs no shared memory, which NFS lacks.
    PRAGMA synchronous = NORMAL;
    PRAGMA cell_size_check = ON;
"""
_TABLES = f"""
    PRAGMA page_size = 4096;
    PRAGMA application_id = {APPLICATION_ID};
    PRAGMA user_version = {VERSION};
    CREATE TABLE job (description, indexed);
    CREATE TABLE items (id INTEGER PRIMARY KEY, key, value, crc);
    CREATE TABLE places (key PRIMARY KEY, id) WITHOUT ROWID;
"""
_SYSTEM_FAILURES = (
    *(sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR),
    *(sqlite3.SQLITE_PERM, sqlite3.SQLITE_READONLY),
)


def beside(path: Path, suffix: str) -> Path:
    return path.with_name(path.name + suffix)


def delete(path: Path) -> None:
    """The log goes too. SQLite would apply one that a kill has left to the next file there."""
    for suffix in ("-wal", "-journal", ""):
        beside(path, suffix).unlink(missing_ok=True)


def _explained(error: Exception, path: Path, refusal: Refusal) -> Exception:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    if code == sqlite3.SQLITE_BUSY:
        return InputError(
            f"the checkpoint {path} is in use by another run; wait for that, or give another path"
        )
    if code in _SYSTEM_FAILURES:
        return OSError(f"cannot use the checkpoint {path}: {error}")
    return refusal(f"is damaged ({error})")


@contextlib.contextmanager
def locked(path: Path, refusal: Refusal) -> Iterator[None]:
    """Keep other runs, of any process, from a checkpoint. The lock ends with the process.

    It is that of an empty database, as the checkpoint itself may have to be made or replaced.
    """
    lock = beside(path, ".lock")
    with contextlib.ExitStack() as cleanup:
        try:
            connection = sqlite3.connect(lock, timeout=0, check_same_thread=False)
            cleanup.callback(connection.close)
            connection.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
        except sqlite3.Error as error:
            raise _explained(error, path, refusal) from None
        try:
            yield
        finally:
            connection.close()
            with contextlib.suppress(OSError):  # On Windows, another run may have it open by now.
                lock.unlink()


class Store:
    """One thread at a time may call `find`, and any may write."""

    def __init__(self, path: Path, description: Any, refusal: Refusal) -> None:
        """`description` is for a new file. `self.description` is what the file has."""
        self._path, self._refusal = path, refusal
        self._lock = threading.RLock()
        self._ahead: dict[bytes, Row] = {}
        self._fetched = 0
        if not path.exists():
            self._create(description)
        self._check_header()
        with contextlib.ExitStack() as cleanup, self._using():
            self._connection = sqlite3.connect(path, timeout=0, check_same_thread=False)
            cleanup.callback(self._connection.close)
            self._execute = execute = self._connection.cursor().execute
            self._connection.executescript(_SETTINGS)
            text, self._indexed = execute("SELECT description, indexed FROM job").fetchone()
            self.description = json.loads(text)
            (self._count,) = execute("SELECT coalesce(max(id), 0) FROM items").fetchone()
            rows = execute("SELECT * FROM items WHERE id > ?", (self._indexed,))
            self._unindexed = {key: number for number, key, _, _ in map(self._checked, rows)}
            if self._indexed + len(self._unindexed) != self._count:
                raise refusal("is damaged (rows are missing)")
            (indexed,) = execute("SELECT coalesce(max(key), x'') FROM places").fetchone()
            self.highest_key: bytes = max([indexed, *self._unindexed])
            cleanup.pop_all()

    def _create(self, description: Any) -> None:
        """The file appears whole, so that one which is empty or short is known to be damaged."""
        draft = beside(self._path, ".partial")
        delete(self._path)
        delete(draft)
        with self._using(), contextlib.closing(sqlite3.connect(draft)) as connection:
            connection.executescript(f"BEGIN; {_TABLES}")
            connection.execute("INSERT INTO job VALUES (?, 0)", (json.dumps(description),))
            connection.commit()
            connection.executescript(f"{_SETTINGS} PRAGMA journal_mode = WAL")
        replace(draft, self._path)

    def _check_header(self) -> None:
        """SQLite may write to a database that it opens, so it never gets another program's."""
        with self._path.open("rb") as file:
            magic, version, application = HEADER.unpack(file.read(HEADER.size).ljust(HEADER.size))
        if (magic, application) != (_MAGIC, APPLICATION_ID):
            raise self._refusal("is damaged, or is some other kind of file")
        if version != VERSION:
            raise self._refusal(f"has version {version}, but this Timelane reads up to {VERSION}")

    @contextlib.contextmanager
    def _using(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except InputError:
                raise
            except (sqlite3.Error, TypeError, ValueError) as error:  # Damage gives any types.
                raise _explained(error, self._path, self._refusal) from None

    def _checked(self, row: Row) -> Row:
        if crc32(row[1] + row[2]) != row[3]:
            raise self._refusal(f"is damaged (row {row[0]} has the wrong CRC)")
        return row

    def find(self, key: bytes) -> Row | None:
        return self._ahead.pop(key, None) or self._look_up(key)

    def _look_up(self, key: bytes) -> Row | None:
        with self._using():
            number = self._unindexed.get(key)
            if number is None and self._indexed:
                place = self._execute("SELECT id FROM places WHERE key = ?", (key,)).fetchone()
                number = place and place[0]
            if number is None:
                return None
            # Twice as many as were of use last time, so a shuffled source wastes few.
            count = min(2 * (self._fetched - len(self._ahead)) or 1, MAX_READ_AHEAD)
            rows = self._execute("SELECT * FROM items WHERE id >= ? LIMIT ?", (number, count))
            self._ahead = {row[1]: row for row in map(self._checked, rows.fetchall())}
            self._fetched = len(self._ahead)
            if key not in self._ahead:
                raise self._refusal(f"is damaged (row {number} is not where it should be)")
            return self._ahead.pop(key)

    def write(self, entries: Sequence[tuple[int | None, bytes, bytes]]) -> None:
        """All or none. Each is the id that `find` gave if it gave one, a key and a value."""
        with self._using(), self._connection:
            rows = []
            for number, key, value in entries:
                if number is None:
                    number = self._unindexed[key] = self._count = self._count + 1
                rows.append((number, key, value, crc32(key + value)))
            self._connection.executemany("INSERT OR REPLACE INTO items VALUES (?, ?, ?, ?)", rows)
            if self._count - self._indexed >= MAX_UNINDEXED:
                self._index()

    def _index(self) -> None:
        new = "SELECT key, id FROM items WHERE id > ? ORDER BY key"
        self._execute(f"INSERT INTO places {new}", (self._indexed,))
        self._execute("UPDATE job SET indexed = ?", (self._count,))
        self._indexed, self._unindexed = self._count, {}

    def close(self) -> None:
        with self._lock:
            self._connection.close()
