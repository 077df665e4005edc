"""Tensors as the Open Inference Protocol writes them: as JSON, or as little-endian bytes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...errors import InputError
from ...scheduler.ir.program import Array, DType
from .exchange import to_json

DTYPES: dict[str, DType] = {
    "BOOL": np.dtype(bool),
    **{f"UINT{bits}": np.dtype(f"<u{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    "BYTES": np.dtype(object),
}
DATATYPES = {dtype: name for name, dtype in DTYPES.items()}

_JSON_TYPES: dict[str, set[type]] = {
    "b": {bool},
    "i": {int},
    "u": {int},
    "f": {int, float},
    "O": {str},
}
_LENGTH_BYTES = 4
"""In binary data, each string follows its length."""


def from_json(name: str, data: list[Any], shape: Sequence[int], dtype: DType) -> Array:
    """`data` is flat, or nested like `shape`."""
    try:
        # As objects, or NumPy would truncate fractions, and parse strings.
        values = np.array(data, object)
        if not set(map(type, values.reshape(-1))) <= _JSON_TYPES[dtype.kind]:
            raise ValueError("it is ragged, or has an element of another type")
        with np.errstate(over="raise"):
            array = values.astype(dtype)
    except (ValueError, ArithmeticError) as error:
        raise InputError(f"the data of input {name!r} is not {DATATYPES[dtype]}: {error}") from None
    if array.ndim > 1 and array.size and array.shape != tuple(shape):
        raise InputError(f"input {name!r} has shape {shape}, but is nested as {list(array.shape)}")
    return _shaped(name, array, shape)


def from_binary(name: str, data: memoryview, shape: Sequence[int], dtype: DType) -> Array:
    if dtype.kind == "O":
        return _shaped(name, _strings(name, data, math.prod(shape)), shape)
    if len(data) != (size := math.prod(shape) * dtype.itemsize):
        raise InputError(f"input {name!r} of shape {shape} takes {size} bytes, not {len(data)}")
    # Kernels rely on a bool being 0 or 1.
    flat = np.frombuffer(data, np.uint8) != 0 if dtype.kind == "b" else np.frombuffer(data, dtype)
    return flat.reshape(shape)


def as_tensor(result: Array | list[Any]) -> Array:
    """A classifier's list of dicts, for which the protocol has no type, becomes JSON strings."""
    if isinstance(result, list):
        return np.array([to_json(row).decode() for row in result], object)
    return np.asarray(result)


def to_binary(array: Array) -> bytes:
    if array.dtype.kind != "O":
        return array.tobytes()
    words = (word.encode() for word in array.flat)
    return b"".join(len(word).to_bytes(_LENGTH_BYTES, "little") + word for word in words)


def _shaped(name: str, array: Array, shape: Sequence[int]) -> Array:
    if array.size != math.prod(shape):
        raise InputError(f"input {name!r} has shape {shape}, but {array.size} elements")
    return array.reshape(shape)


def _strings(name: str, data: memoryview, count: int) -> Array:
    words: list[str] = []
    end = 0
    while end < len(data) and len(words) < count:
        start = end + _LENGTH_BYTES
        end = start + int.from_bytes(data[end:start], "little")
        try:
            words.append(str(data[start:end], "utf-8"))
        except UnicodeError:
            raise InputError(f"string {len(words)} of input {name!r} is not UTF-8") from None
    if end != len(data):
        raise InputError(f"the data of input {name!r} is not {count} strings with their lengths")
    return np.array(words, object)
