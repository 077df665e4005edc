"""The file that records which source items are done.

It is text. The first line names the format and its version. Each other line is a CRC-32 in hex, a
space, and JSON. The second line holds the names of the stages and the stretches of the source that
are done, each as [start, stop, digest]. Each line after it adds one item, as [position, digest]. A
stretch's digest is the sum of its items' digests, so stretches can be joined.

Lines are only appended, so a kill can at worst cut the last one short. From time to time, a new
file with two lines takes the place of the old one.
"""

from __future__ import annotations

import json
import re
import threading
import zlib
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from ...errors import InputError
from ...platform.files import flush_to_disk, replace

FORMAT, VERSION = b"timelane checkpoint", 1
MAX_APPENDED = 20_000
"""The lines after which the file is written anew."""

_CUT_SHORT = re.compile(rb"([0-9a-f]{0,8}|[0-9a-f]{8} (\[[0-9, ]*\]?\r?)?)\0*")
"""The start of an item's line. A power cut can leave zeros where lines were to be."""


class Stretch(NamedTuple):
    start: int
    stop: int
    digest: int


class Checkpoint:
    """The source's reader checks its items against the file. Any thread may add to it."""

    def __init__(self, path: Path, stages: list[str]) -> None:
        self._path, self._stages = path.resolve(), stages
        self._done = _joined(self._read()) if path.exists() else []
        self._unchecked = deque(self._done)
        """What an earlier run did, from the reader's position on."""
        self._sum = 0
        self._is_refused = False
        self._unwritten: deque[Stretch] = deque()
        self._appended = 0
        self._lock = threading.RLock()
        self._file = self._write_anew()

    def _refusal(self, reason: str) -> InputError:
        self._is_refused = True
        return InputError(
            f"the checkpoint {self._path} {reason}; give another path, or delete it to start again"
        )

    def _read(self) -> list[Stretch]:
        with self._path.open("rb") as file:
            name, _, version = file.readline(100).strip().rpartition(b" ")
            if name != FORMAT or not version.isdigit():
                raise self._refusal("is damaged, or is some other kind of file")
            if int(version) != VERSION:
                raise self._refusal(
                    f"has version {int(version)}, but this Timelane reads {VERSION}"
                )
            *lines, rest = file.read().split(b"\n")
        if not lines or not _CUT_SHORT.fullmatch(rest):
            raise self._refusal(f"is damaged at line {len(lines) + 2}")
        summary, *added = (self._parse(line, number) for number, line in enumerate(lines, 2))
        if summary["stages"] != self._stages:
            theirs, ours = (", ".join(each) or "none" for each in (summary["stages"], self._stages))
            raise self._refusal(f"is from another job: its stages were {theirs}, not {ours}")
        items = (Stretch(position, position + 1, digest) for position, digest in added)
        return [*(Stretch(*each) for each in summary["done"]), *items]

    def _parse(self, line: bytes, number: int) -> Any:
        text = line[9:].removesuffix(b"\r")
        if line[:9] != b"%08x " % zlib.crc32(text):
            raise self._refusal(f"is damaged at line {number}")
        return json.loads(text)

    def was_done(self, position: int, digest: int) -> bool:
        """Ask this of each item in turn. It raises at the end of a stretch that does not match."""
        if not self._unchecked or position < self._unchecked[0].start:
            return False
        start, stop, expected = self._unchecked[0]
        self._sum += digest
        if position + 1 == stop:
            if self._sum % 2**64 != expected:
                raise self._refusal(
                    f"is from another job: items {start} to {position} of its source were not "
                    "the same as now, or not in the same order"
                )
            self._sum = 0
            self._unchecked.popleft()
            self.flush()
        return True

    def check_length(self, length: int) -> None:
        if self._unchecked:
            raise self._refusal(
                f"is from another job: its source had at least {self._unchecked[-1].stop} items, "
                f"but this one has {length}"
            )

    def add(self, position: int, digest: int) -> None:
        """Note that an item is done, for `flush` to write. It never blocks."""
        self._unwritten.append(Stretch(position, position + 1, digest))

    def flush(self) -> None:
        with self._lock:
            # Until the source has proved to be the same, the file may be another job's.
            if self._unchecked or not self._unwritten or self._file.closed:
                return
            items = [self._unwritten.popleft() for _ in range(len(self._unwritten))]
            self._done += items
            self._appended += len(items)
            if self._appended > MAX_APPENDED:
                self._file.close()
                self._file = self._write_anew()
            else:
                self._file.write(b"".join(_line(b"[%d, %d]" % (i.start, i.digest)) for i in items))
                self._file.flush()

    def close(self) -> None:
        with self._lock:
            self._file.close()
            if not self._is_refused and (self._appended or self._unwritten):
                self._done += self._unwritten
                self._write_anew().close()

    def _write_anew(self) -> BinaryIO:
        """Replace the file, and open it for more lines."""
        self._done, self._appended = _joined(self._done), 0
        summary = json.dumps({"stages": self._stages, "done": self._done}).encode()
        unfinished = self._path.with_name(f"{self._path.name}.partial")
        with unfinished.open("wb") as file:
            file.write(b"%s %d\n%s" % (FORMAT, VERSION, _line(summary)))
            flush_to_disk(file)
        replace(unfinished, self._path)
        return self._path.open("ab")


def _line(text: bytes) -> bytes:
    return b"%08x %s\n" % (zlib.crc32(text), text)


def _joined(stretches: Iterable[Stretch]) -> list[Stretch]:
    """In order, with neighbours made one. An item that is there twice counts once."""
    joined: list[Stretch] = []
    for stretch in sorted(stretches):
        if not joined or joined[-1].stop < stretch.start:
            joined.append(stretch)
        elif joined[-1].stop == stretch.start:
            start, _, digest = joined[-1]
            joined[-1] = Stretch(start, stretch.stop, (digest + stretch.digest) % 2**64)
    return joined
