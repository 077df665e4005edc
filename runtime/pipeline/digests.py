"""A number for each source item that is the same in every process, so that a checkpoint can tell
its own source from another.
"""

import dataclasses
import datetime
import numbers
import os
import uuid
from collections.abc import Mapping, Set
from typing import Any

import numpy as np
import xxhash

MAX_DEPTH = 6
"""How far into nested containers it looks, which also ends the walk of one that holds itself."""

_SHOWN_WHOLE = (numbers.Number, np.generic, datetime.date, uuid.UUID, range)


def digest(position: int, value: Any) -> int:
    """An object of another type than those that `_bytes_of` knows counts only by its type."""
    return xxhash.xxh3_64_intdigest(_bytes_of(value, MAX_DEPTH), seed=position)


def _bytes_of(value: Any, depth: int) -> bytes:
    if isinstance(value, str):
        return value.encode(errors="surrogatepass")
    if isinstance(value, int):
        return hex(value).encode()  # `str` refuses a long one.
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
            return b"".join(_digest_of(part, depth - 1) for part in value)
        if isinstance(value, Mapping | Set):  # Their order may differ from run to run.
            parts = value.items() if isinstance(value, Mapping) else value
            return b"".join(sorted(_digest_of(part, depth - 1) for part in parts))
    return type(value).__name__.encode()


def _digest_of(value: Any, depth: int) -> bytes:
    return xxhash.xxh3_64_digest(_bytes_of(value, depth))
