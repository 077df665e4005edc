"""Tensors as the Open Inference Protocol writes them: as JSON, or as little-endian bytes."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import InputError
from .json_reader import ArrayPiece, UnreadArray
from .pacing import pace
from .refusals import Refusal
from .replies import NUMBERS_IN_A_PIECE, STRINGS_IN_A_PIECE, Part, Reply, to_json

Array = NDArray[Any]
DType = np.dtype[Any]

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
_BOOLS_IN_A_PIECE = 1 << 20


async def from_json(
    name: str, data: list[Any] | UnreadArray, shape: Sequence[int], dtype: DType
) -> Array:
    """`data` is flat, or nested like `shape`. Given a list, which is short, it never waits."""
    size = math.prod(shape)
    if isinstance(data, list):
        flat = _Flattener(name, shape, dtype).flatten(ArrayPiece(data))
        return flat.reshape(shape)
    flattener, filled = _Flattener(name, shape, dtype), 0
    if size > data.nbytes:
        raise flattener.mismatch()
    flat = np.empty(size, dtype)
    for piece in data:
        values = flattener.flatten(piece)
        if filled + len(values) > size:
            raise flattener.mismatch()
        flat[filled : filled + len(values)] = values
        filled += len(values)
        await pace()
    return flat.reshape(shape)


class _Flattener:
    """Takes the pieces of one array in order, and checks the length of each list as it ends."""

    def __init__(self, name: str, shape: Sequence[int], dtype: DType) -> None:
        self._name, self._shape, self._dtype = name, shape, dtype
        self._open_lengths: dict[int, int] = {}
        """For each depth, the items so far of the list that the last piece left open."""

    def flatten(self, piece: ArrayPiece) -> Array:
        if not piece.open_before:
            is_nested = len(self._shape) > 1 and piece.items and type(piece.items[0]) is list
            self._nesting = self._shape if is_nested else [math.prod(self._shape)]
        items: list[Any] = [piece.items]
        for depth, size in enumerate(self._nesting):
            if not set(map(type, items)) <= {list}:
                raise self.mismatch()
            lengths = list(map(len, items))
            if depth < piece.open_before:
                first_item_has_begun = depth + 1 < piece.open_before
                lengths[0] += self._open_lengths[depth] - first_item_has_begun
            if depth < piece.open_after:
                self._open_lengths[depth] = lengths.pop()
            if lengths.count(size) != len(lengths):
                raise self.mismatch()
            items = items[0] if len(items) == 1 else list(itertools.chain.from_iterable(items))
        return self._converted(items)

    def mismatch(self) -> InputError:
        return InputError(
            f"input {self._name!r} has shape {self._shape}, "
            f"but its data is neither {math.prod(self._shape)} elements nor nested like that"
        )

    def _converted(self, items: list[Any]) -> Array:
        try:
            # NumPy would truncate fractions, and parse strings.
            if not set(map(type, items)) <= _JSON_TYPES[self._dtype.kind]:
                raise ValueError("it has an element of another type")
            with np.errstate(over="raise"):
                return np.fromiter(items, self._dtype, len(items))
        except (ValueError, ArithmeticError) as error:
            problem = f"the data of input {self._name!r} is not {DATATYPES[self._dtype]}: {error}"
            raise InputError(problem) from None


async def from_binary(name: str, data: memoryview, shape: Sequence[int], dtype: DType) -> Array:
    """For numbers and bools. It is a view of `data`."""
    if len(data) != (size := math.prod(shape) * dtype.itemsize):
        raise InputError(f"input {name!r} of shape {shape} takes {size} bytes, not {len(data)}")
    if dtype.kind == "b":  # Kernels rely on a bool being 0 or 1.
        for start in range(0, size, _BOOLS_IN_A_PIECE):
            await pace(size)
            piece = np.frombuffer(data[start : start + _BOOLS_IN_A_PIECE], np.uint8)
            np.not_equal(piece, 0, out=piece.view(bool))
    return np.frombuffer(data, dtype).reshape(shape)


async def strings_from_binary(
    name: str, data: memoryview, shape: Sequence[int], max_length: int
) -> Array:
    count = math.prod(shape)
    mismatch = f"the data of input {name!r} is not {count} strings with their lengths"
    words, end = np.empty(count, object), 0
    for index in range(count):
        await pace(len(data))
        start = end + _LENGTH_BYTES
        end = start + int.from_bytes(data[end:start], "little")
        if end > len(data):
            raise InputError(mismatch)
        if end - start > max_length:
            problem = f"string {index} of input {name!r} is over the limit of {max_length} bytes"
            raise Refusal(413, problem)
        try:
            words[index] = str(data[start:end], "utf-8")
        except UnicodeError:
            raise InputError(f"string {index} of input {name!r} is not UTF-8") from None
    if end != len(data):
        raise InputError(mismatch)
    return words.reshape(shape)


def as_tensor(result: Array | list[Any]) -> Array:
    """A classifier's list of dicts, for which the protocol has no type, becomes JSON strings."""
    if not isinstance(result, list):
        return np.asarray(result)
    strings = np.empty(len(result), object)
    while result:  # Freeing them all at once would hold the GIL for long.
        row = result.pop()
        strings[len(result)] = to_json(row).decode()
    return strings


async def to_binary(array: Array) -> list[Part]:
    flat = array.reshape(-1)
    if array.dtype.kind != "O":
        return [flat.view(np.uint8).data]
    parts: list[Part] = []
    for start in range(0, flat.size, STRINGS_IN_A_PIECE):
        if start:
            await pace()
        words = (word.encode() for word in flat[start : start + STRINGS_IN_A_PIECE])
        parts.append(b"".join(len(word).to_bytes(_LENGTH_BYTES, "little") + word for word in words))
    return parts


async def add_as_json(reply: Reply, array: Array) -> None:
    flat = array.reshape(-1)
    step = STRINGS_IN_A_PIECE if array.dtype.kind == "O" else NUMBERS_IN_A_PIECE
    await reply.add_array(flat.size, step, lambda piece: flat[piece].tolist())
