"""The SQLite database of a checkpoint: a value for each key, with flat memory however many.

Its `application_id` and `user_version` name the format and its version. It has three tables.

- `job` has one row: the job's description as JSON, and the last id that `places` covers.
- `items` has a row for each key, in the order in which they were written, with ids from 1 on.
  `crc` is the CRC-32 of the key and the value.
- `places` gives the id of a key. An index of SQLite's own would rewrite a page for every new key,
  so this one is filled in bulk. The keys that it lacks so far are held in memory. It is sorted by
  `segment` first, which counts up with the ids, so that a fill rewrites only the last segment.

`find` seldom asks SQLite, as each query hands the GIL to another thread. A source mostly comes in
the order of the last run, so it reads ahead in `items`. Most new keys are told by a Bloom filter of
those in `places`, whose pieces are the values of the rows of `items` with ids from -1 down.
"""

from __future__ import annotations

import contextlib
import json
import math
import sqlite3
import struct
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any
from zlib import crc32

import numpy as np
from xxhash import xxh3_64_intdigest

from ..errors import InputError
from ..support.platform.files import replace

APPLICATION_ID, VERSION = int.from_bytes(b"TLck"), 3
HEADER = struct.Struct(">20s40xI4xI")
"""The start of the file: what `_MAGIC` is to be, the version and the application's id."""
PAGE_BYTES = 4096
MAX_UNINDEXED = 1 << 17
SEGMENT_ROWS = 1 << 20
MAX_READ_AHEAD = 1024
ROWS_AT_ONCE = 64
"""In one statement, as each costs more than its row and hands the GIL to another thread."""
FILTER_BYTES = 16 << 20
"""With ten million keys, one new key in thirty gets through it."""
PIECE_BYTES = 1 << 16

Row = tuple[int, bytes, bytes, int]
"""The id, the key, the value and the CRC."""
Record = tuple[int | None, bytes, bytes]
"""What to write: the id that `find` gave if it gave one, a key and a value."""
Refusal = Callable[[str], Exception]

_MAGIC = b"SQLite format 3\0\x10\0\2\2"  # Pages of 4 KiB, and a write-ahead log.
_SETTINGS = """
    PRAGMA locking_mode = EXCLUSIVE; -- So the log needs no shared memory, which NFS lacks.
    PRAGMA synchronous = NORMAL;
    PRAGMA cell_size_check = ON;
"""
_TABLES = f"""
    PRAGMA page_size = {PAGE_BYTES};
    PRAGMA application_id = {APPLICATION_ID};
    PRAGMA user_version = {VERSION};
    CREATE TABLE job (description, indexed);
    CREATE TABLE items (id INTEGER PRIMARY KEY, key, value, crc);
    CREATE TABLE places (segment, key, id, PRIMARY KEY (segment, key)) WITHOUT ROWID;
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


class _Explaining:
    """A block whose errors from SQLite become ones that name the checkpoint and the cause."""

    def __init__(self, path: Path, refusal: Refusal) -> None:
        self._path, self._refusal = path, refusal

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or isinstance(error, InputError):
            return
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code == sqlite3.SQLITE_BUSY:
            raise InputError(
                f"the checkpoint {self._path} is in use by another run; "
                "wait for that, or give another path"
            ) from None
        if code in _SYSTEM_FAILURES:
            raise OSError(f"cannot use the checkpoint {self._path}: {error}") from None
        if isinstance(error, sqlite3.Error | TypeError | ValueError):  # Damage gives any types.
            raise self._refusal(f"is damaged ({error})") from None


@contextlib.contextmanager
def locked(path: Path, refusal: Refusal) -> Iterator[None]:
    """Keep other runs, of any process, from a checkpoint. The lock ends with the process.

    It is that of an empty database, as the checkpoint itself may have to be made or replaced.
    """
    lock = beside(path, ".lock")
    with contextlib.ExitStack() as cleanup:
        with _Explaining(path, refusal):
            connection = sqlite3.connect(lock, timeout=0, check_same_thread=False)
            cleanup.callback(connection.close)
            connection.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
        try:
            yield
        finally:
            connection.close()
            with contextlib.suppress(OSError):  # On Windows, another run may have it open by now.
                lock.unlink()


class _BloomFilter:
    """Knows of most keys that they are not among those added. Each sets two bits of one byte."""

    def __init__(self, bits: bytearray) -> None:
        self.bits = bits

    def _place(self, number: Any) -> tuple[Any, Any]:
        """The byte and its bits for a hash, or for an array of them."""
        return number % len(self.bits), 1 << (number >> 61) | 1 << (number >> 58 & 7)

    def add(self, keys: Iterable[bytes]) -> None:
        places, masks = self._place(np.fromiter(map(xxh3_64_intdigest, keys), np.uint64))
        np.bitwise_or.at(np.frombuffer(self.bits, np.uint8), places, masks.astype(np.uint8))

    def may_have(self, key: bytes) -> bool:
        byte, mask = self._place(xxh3_64_intdigest(key))
        return bool(self.bits[byte] & mask == mask)


class RepeatedKey(Exception):
    """`find` has been asked for this key before."""


class Store:
    """One thread at a time may call `find`, and any may write."""

    def __init__(self, path: Path, description: Any, refusal: Refusal) -> None:
        """`description` is for a new file. `self.description` is what the file has."""
        self._path, self._refusal = path, refusal
        self._lock, self._explaining = threading.RLock(), _Explaining(path, refusal)
        self._ahead: dict[bytes, Row] = {}
        self._fetched = 0
        self._missed: set[bytes] = set()
        """The keys that `find` has not found, until they are written."""
        if not path.exists():
            self._create(description)
        self._check_header()
        with contextlib.ExitStack() as cleanup, self._explaining:
            self._connection = sqlite3.connect(path, timeout=0, check_same_thread=False)
            cleanup.callback(self._connection.close)
            self._execute = execute = self._connection.cursor().execute
            self._connection.executescript(_SETTINGS)
            text, self._indexed = execute("SELECT description, indexed FROM job").fetchone()
            self.description = json.loads(text)
            (self._count,) = execute("SELECT coalesce(max(id), 0) FROM items").fetchone()
            rows = execute("SELECT * FROM items WHERE id > ?", (self._indexed,))
            self._unindexed = {key: number for number, key, _, _ in map(self.checked, rows)}
            if self._indexed + len(self._unindexed) != self._count:
                raise refusal("is damaged (rows are missing)")
            bits = bytearray()
            for row in execute("SELECT * FROM items WHERE id < 0 ORDER BY id DESC"):
                bits += self.checked(row)[2]
            if self._indexed and not bits:
                raise refusal("is damaged (its filter is missing)")
            self._filter = _BloomFilter(bits)
            self._list_segments()
            last = "SELECT max(key) FROM places WHERE segment = ?"
            highest = (execute(last, (each,)).fetchone()[0] for each in self._segments)
            self.highest_key: bytes = max([b"", *highest, *self._unindexed])
            self._earlier = self._count
            self._found = bytearray(self._earlier // 8 + 1)
            """A bit for each row of earlier runs, which is set once `find` has given it."""
            cleanup.pop_all()

    def _create(self, description: Any) -> None:
        """The file appears whole, so that one which is empty or short is known to be damaged."""
        draft = beside(self._path, ".partial")
        delete(self._path)
        delete(draft)
        with self._explaining, contextlib.closing(sqlite3.connect(draft)) as connection:
            connection.executescript(f"BEGIN; {_TABLES}")
            connection.execute("INSERT INTO job VALUES (?, 0)", (json.dumps(description),))
            connection.commit()
            connection.executescript(f"{_SETTINGS} PRAGMA journal_mode = WAL")
        replace(draft, self._path)

    def _check_header(self) -> None:
        """SQLite may write to a database that it opens, so it never gets another program's."""
        with self._path.open("rb") as file:
            magic, version, application = HEADER.unpack(file.read(HEADER.size).ljust(HEADER.size))
        # A full disk can leave half a page, which the log then has whole.
        is_cut = self._path.stat().st_size % PAGE_BYTES and not beside(self._path, "-wal").exists()
        if (magic, application) != (_MAGIC, APPLICATION_ID) or is_cut:
            raise self._refusal("is damaged, or is some other kind of file")
        if version != VERSION:
            raise self._refusal(f"has version {version}, but this Timelane reads {VERSION}")

    def checked(self, row: Row) -> Row:
        """A row from `find` needs this, unless its value is just the one that was expected."""
        number, key, value, crc = row
        if not isinstance(value, bytes) or crc32(key + value) != crc:
            raise self._refusal(f"is damaged (row {number} has the wrong CRC)")
        return row

    def find(self, key: bytes) -> Row | None:
        """Raises `RepeatedKey` the second time, even if there was no row the first."""
        if (row := self._ahead.pop(key, None) or self._look_up(key)) is not None:
            byte, bit = row[0] >> 3, 1 << (row[0] & 7)
            if row[0] > self._earlier or self._found[byte] & bit:
                raise RepeatedKey
            self._found[byte] |= bit
        return row

    def _look_up(self, key: bytes) -> Row | None:
        with self._lock:
            number = self._unindexed.get(key)
            if number is None and self._indexed and self._filter.may_have(key):
                with self._explaining:
                    place = self._execute(self._find_place, (key,)).fetchone()
                number = place and place[0]
            if number is not None:
                return self._read_from(number, key)
            if key in self._missed:
                raise RepeatedKey
            self._missed.add(key)
            return None

    def _read_from(self, number: int, key: bytes) -> Row:
        """The row of `key`, which has this `number`. Some that follow it are read ahead."""
        with self._explaining:
            # Twice as many as were of use last time, so a shuffled source wastes few.
            count = min(2 * (self._fetched - len(self._ahead)) or 1, MAX_READ_AHEAD)
            rows = self._execute("SELECT * FROM items WHERE id >= ? LIMIT ?", (number, count))
            self._ahead = {row[1]: row for row in rows.fetchall()}
            numbers = [row[0] for row in self._ahead.values()]
            self._fetched = len(self._ahead)
            if key not in self._ahead or numbers != [*range(number, number + len(numbers))]:
                raise self._refusal(f"is damaged (rows from {number} on are out of place)")
            return self._ahead.pop(key)

    def write(self, records: Sequence[Record]) -> None:
        """All or none."""
        with self._lock, self._explaining, self._connection:
            rows = []
            for number, key, value in records:
                if number is None:
                    number = self._unindexed[key] = self._count = self._count + 1
                    self._missed.discard(key)
                rows.append((number, key, value))
            self._put(rows)
            if self._count - self._indexed >= MAX_UNINDEXED:
                self._index()

    def _put(self, rows: Sequence[tuple[int, bytes, bytes | bytearray]]) -> None:
        for first in range(0, len(rows), ROWS_AT_ONCE):
            some, fields = rows[first : first + ROWS_AT_ONCE], list[object]()
            for number, key, value in some:
                # sqlite3 would search for an adapter for each `bytes`.
                fields += number, bytearray(key), bytearray(value), crc32(key + value)
            places = ", ".join(["(?, ?, ?, ?)"] * len(some))
            self._execute(f"INSERT OR REPLACE INTO items VALUES {places}", fields)

    def _index(self) -> None:
        if not self._filter.bits:
            self._filter = _BloomFilter(bytearray(FILTER_BYTES))
        self._filter.add(self._unindexed)
        bits = self._filter.bits
        pieces = (bits[at : at + PIECE_BYTES] for at in range(0, len(bits), PIECE_BYTES))
        for number, piece in enumerate(pieces, 1):
            self._put([(-number, b"", piece)])
        new = "SELECT (id - 1) / ?, key, id FROM items WHERE id > ? ORDER BY 1, 2"
        self._execute(f"INSERT INTO places {new}", (SEGMENT_ROWS, self._indexed))
        self._execute("UPDATE job SET indexed = ?", (self._count,))
        self._indexed, self._unindexed = self._count, {}
        self._list_segments()

    def _list_segments(self) -> None:
        self._segments = range(math.ceil(self._indexed / SEGMENT_ROWS))
        listed = ", ".join(map(str, self._segments))
        self._find_place = f"SELECT id FROM places WHERE segment IN ({listed}) AND key = ? LIMIT 1"

    def close(self) -> None:
        with self._lock:
            self._connection.close()
