"""Reads the checkpoints of version 1, which release 0.2 wrote.

They are text. The first line names the format and its version. Each other line is a CRC-32 in hex,
a space, and JSON. The second line holds the names of the stages and the stretches of the source
that are done, each as [start, stop, digest]. Each line after it adds one item, as [position,
digest], and a kill may have cut the last one short. A stretch's digest is the sum of its items'.
"""

import dataclasses
import datetime
import json
import numbers
import os
import re
import uuid
import zlib
from collections import deque
from collections.abc import Callable, Mapping, Set
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from .stamps import files_of

FORMAT = b"timelane checkpoint "
MAX_DEPTH = 6

_CUT_SHORT = re.compile(rb"([0-9a-f]{0,8}|[0-9a-f]{8} (\[[0-9, ]*\]?\r?)?)\0*")
"""The start of an item's line. A power cut can leave zeros where lines were to be."""
_SHOWN_WHOLE = (numbers.Number, np.generic, datetime.date, uuid.UUID, range)


class Version1:
    def __init__(self, path: Path, refusal: Callable[[str], Exception]) -> None:
        self._refusal = refusal
        self._written = path.stat().st_mtime_ns
        first, _, body = path.read_bytes().partition(b"\n")
        if not (version := first.removeprefix(FORMAT).strip()).isdigit():
            raise refusal("is damaged at line 1")
        if version != b"1":
            raise refusal(f"has version {version.decode()} of a format that had only 1")
        *lines, rest = body.split(b"\n")
        if not lines or not _CUT_SHORT.fullmatch(rest):
            raise refusal(f"is damaged at line {len(lines) + 2}")
        summary, *added = (self._parse(line, number) for number, line in enumerate(lines, 2))
        self.stages: list[str] = summary["stages"]
        self._unchecked: deque[list[int]] = deque()
        """The stretches from the reader's position on."""
        for stretch in sorted([*summary["done"], *([at, at + 1, digest] for at, digest in added)]):
            if not self._unchecked or self._unchecked[-1][1] <= stretch[0]:
                self._unchecked.append(stretch)
        self.length = self._unchecked[-1][1] if self._unchecked else 0
        """How many items its source had, at least."""
        self._sum = 0

    def _parse(self, line: bytes, number: int) -> Any:
        text = line[9:].removesuffix(b"\r")
        if line[:9] != b"%08x " % zlib.crc32(text):
            raise self._refusal(f"is damaged at line {number}")
        return json.loads(text)

    @property
    def is_checked(self) -> bool:
        return not self._unchecked

    def was_done(self, position: int, value: Any) -> bool:
        """Ask this of each item in turn. It raises at the end of a stretch that does not match.

        An item does not count if the digest left some of it out, or if it names a newer file.
        """
        if not self._unchecked or position < self._unchecked[0][0]:
            return False
        start, stop, expected = self._unchecked[0]
        left_out: list[Any] = []
        self._sum += xxhash.xxh3_64_intdigest(_bytes_of(value, MAX_DEPTH, left_out), seed=position)
        if position + 1 == stop:
            if self._sum % 2**64 != expected:
                raise self._refusal(
                    f"is from another job: items {start} to {position} of its source were not "
                    "the same as now, or not in the same order"
                )
            self._sum = 0
            self._unchecked.popleft()
        is_newer = any(file and file.st_mtime_ns > self._written for file in files_of(value))
        return not is_newer and all(part is None for part in left_out)


def _bytes_of(value: Any, depth: int, left_out: list[Any]) -> bytes:
    """What was hashed. The parts that counted only by their types are added to `left_out`."""

    def digest_of(part: Any) -> bytes:
        return xxhash.xxh3_64_digest(_bytes_of(part, depth - 1, left_out))

    if isinstance(value, str):
        return value.encode(errors="surrogatepass")
    if isinstance(value, int):
        return hex(value).encode()
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if isinstance(value, os.PathLike):
        return os.fsencode(value)
    if isinstance(value, _SHOWN_WHOLE):
        return str(value).encode()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufcSU":
        elements = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        return f"{value.dtype}{value.shape}".encode() + xxhash.xxh3_64_digest(elements.data)
    if depth:
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = [getattr(value, each.name) for each in dataclasses.fields(value)]
        if isinstance(value, tuple | list):
            return b"".join(map(digest_of, value))
        if isinstance(value, Mapping | Set):
            parts = value.items() if isinstance(value, Mapping) else value
            return b"".join(sorted(map(digest_of, parts)))
    left_out.append(value)
    return type(value).__name__.encode()
