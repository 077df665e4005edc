"""A hash of all that a value holds, which is the same in every process.

Checkpoints store these, so a change to one needs a new version of their format.
"""

import copyreg
import dataclasses
import datetime
import enum
import numbers
import os
import uuid
from collections.abc import Mapping, Sequence, Set
from types import FunctionType
from typing import Any

import numpy as np
from xxhash import xxh3_128_digest

_SHOWN_WHOLE = (numbers.Number, datetime.date, datetime.time, datetime.timedelta, uuid.UUID, range)

_Known = dict[int, tuple[bytes, Any]]
"""The digests of the parts so far, by id. Each part is kept, so that no other gets its id."""


class Incomparable(Exception):
    """Some of a value cannot be read, so it could pass for another."""


def digest(value: Any, known: _Known | None = None) -> bytes:
    """16 bytes. A path has those of its text, and a NumPy integer those of Python's."""
    if isinstance(value, str):
        return xxh3_128_digest(value.encode("utf-8", "surrogatepass"))
    if isinstance(value, int):
        return xxh3_128_digest(b"%x" % value, 1)
    known = {} if known is None else known
    if id(value) not in known:
        known[id(value)] = b"itself", value
        try:
            known[id(value)] = _digest_of_object(value, known), value
        except Incomparable:
            raise
        except Exception as error:
            raise Incomparable(f"a {type(value).__name__} cannot be read ({error})") from error
    return known[id(value)][0]


def _digest_of_object(value: Any, known: _Known) -> bytes:
    def joined(kind: str, parts: Any, is_ordered: bool = True) -> bytes:
        digests = [digest(part, known) for part in parts]
        return xxh3_128_digest(
            digest(kind) + b"".join(digests if is_ordered else sorted(digests)), 2
        )

    name = type(value).__qualname__
    if isinstance(value, tuple | list):
        return joined("sequence", value)
    if isinstance(value, Mapping):
        pairs = [digest(key, known) + digest(part, known) for key, part in value.items()]
        return xxh3_128_digest(b"".join(sorted(pairs)), 3)
    if isinstance(value, bytes | bytearray | memoryview):
        return xxh3_128_digest(bytes(value), 4)
    if isinstance(value, os.PathLike):
        return digest(os.fspath(value))
    if isinstance(value, numbers.Integral) and not isinstance(value, np.timedelta64):
        return digest(int(value))
    if value is None or isinstance(value, _SHOWN_WHOLE):
        return joined("shown", [str(value)])
    # The pickle of a PyTorch tensor holds its address.
    if isinstance(value, np.ndarray | np.generic) or hasattr(type(value), "__torch_function__"):
        return joined("array", _parts_of_array(value))
    if isinstance(value, Set):
        return joined("set", value, is_ordered=False)
    if isinstance(value, Sequence):
        return joined("sequence", value)
    if isinstance(value, enum.Enum):
        return joined(name, [value.name])
    if isinstance(value, type | FunctionType):
        if isinstance(value, FunctionType) and "<" in value.__qualname__:
            raise Incomparable(f"the function {value.__qualname__} has no name of its own")
        return joined("name", [value.__qualname__])
    if dataclasses.is_dataclass(value):
        return joined(name, [getattr(value, each.name) for each in dataclasses.fields(value)])
    return joined(name, _pickled_parts(value))


def _parts_of_array(value: Any) -> list[Any]:
    array = np.asarray(value)
    # Other elements hold addresses or padding.
    is_plain = array.dtype.kind in "biufcmMSU" and array.dtype.char not in "gG"
    if is_plain:
        elements = xxh3_128_digest(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    layout = [array.dtype.str, array.dtype.names, array.shape]
    return [*layout, elements if is_plain else array.tolist(), getattr(value, "mask", None)]


def _pickled_parts(value: Any) -> list[Any]:
    """What pickle would save of an object. Its own bytes depend on addresses and on hash seeds."""
    reducer = copyreg.dispatch_table.get(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return [reduced]
    arguments = reduced[1]
    state, elements, pairs = (*reduced[2:], None, None, None)[:3]
    if state is elements is pairs is None and all(isinstance(each, type) for each in arguments):
        raise Incomparable(f"one {type(value).__name__} shows nothing that tells it from another")
    return [arguments, state, list(elements or ()), list(pairs or ())]
