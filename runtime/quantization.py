"""`tl.quantize`: rounds matrices to a few bits, and caches the result."""

import contextlib
import math
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import BinaryIO, Literal, NamedTuple

import ml_dtypes
import numpy as np
import xxhash

from ..errors import CompileError, InputError
from ..frontends.numpy_api.quantized import BlockWeight, QuantizedMatrix
from ..queues.memory.blocks import ALIGNMENT
from ..scheduler.ir.encodings import packed_fields
from ..scheduler.ir.program import BYTE, Array
from ..support.disk_cache import DiskCache, digest
from ..support.parallel import on_every_core
from ..support.parameter_files import ParameterFile, check_unchanged, release

Width = Literal["int8", "int4"]

BITS = {"int8": 8, "int4": 4}
BLOCK = 32
"""So many neighbours in a row share a scale."""
MAX_CACHED_BYTES = 16 << 30

_VERSION = 1
"""Of the rounding and of the entries in the cache."""
_SCALE = np.dtype(ml_dtypes.bfloat16)
_PEAK_LEVELS = {8: (127.0,), 4: (7.0, 7.5, 8.0, 8.5)}
"""The levels to try for a block's largest element. The one with the least error is kept."""
_ELEMENTS_AT_ONCE = 1 << 17
_READ_BYTES = 8 << 20
_CHECKSUM_BYTES = 16


class _Placed(NamedTuple):
    """A matrix, and where its values and its scales start in the entry."""

    name: str
    matrix: Array
    values: int
    scales: int


def quantize(matrices: Mapping[str, Array], width: Width) -> dict[str, QuantizedMatrix]:
    """Each matrix of floats, rounded to "int8" or "int4" with a scale for every 32 along a row.

    A traced `x @ matrix.T` reads only those bits, and rounds `x` to int8 in the same blocks. The
    result is cached on disk, and counts as parameters. Blocks.
    """
    if not isinstance(width, str) or width not in BITS:
        raise InputError(f"weights are quantised to one of {list(BITS)}, but got {width!r}")
    if not isinstance(matrices, Mapping):
        raise InputError(f"expected matrices by name, but got {type(matrices).__name__}")
    for name, matrix in matrices.items():
        is_matrix = isinstance(matrix, np.ndarray) and matrix.ndim == 2 and matrix.size
        if not (is_matrix and (matrix.dtype.kind == "f" or matrix.dtype == _SCALE)):
            raise InputError(f"only a matrix of floats can be quantised, and {name} is not one")
    check_unchanged(matrices.values())
    bits, counts = BITS[width], [len(each) * _blocks(each) for each in matrices.values()]
    sizes = (size for n in counts for size in (n * BLOCK * bits // 8, n * _SCALE.itemsize))
    *starts, size = 0, *accumulate(size + -size % ALIGNMENT for size in sizes)
    placed = list(map(_Placed, matrices, matrices.values(), starts[::2], starts[1::2]))
    key = digest(_VERSION, bits, _digests([each.matrix for each in placed]))
    cache = DiskCache("quantized", MAX_CACHED_BYTES)
    entry = _cached(cache, key, size) or _made(cache, key, size, placed, bits)
    return {each.name: _mapped(entry, each, bits) for each in placed}


def _blocks(matrix: Array) -> int:
    return math.ceil(len(matrix[0]) / BLOCK)


def _mapped(entry: ParameterFile, placed: _Placed, bits: int) -> QuantizedMatrix:
    (rows, depth), blocks = placed.matrix.shape, _blocks(placed.matrix)
    values = np.ndarray((rows, blocks, BLOCK * bits // 8), BYTE, entry, placed.values)
    scales = np.ndarray((rows, blocks), _SCALE, entry, placed.scales)
    return QuantizedMatrix(BlockWeight(depth, bits, values, scales, None))


def _parts(array: Array, elements: int) -> Iterator[Array]:
    """Some rows at a time, so that little of a mapped array is resident at once."""
    count = max(elements * len(array) // max(array.size, 1), 1)
    for start in range(0, len(array), count):
        yield (part := array[start : start + count])
        release(part)


def _checksum(array: Array) -> bytes:
    state = xxhash.xxh3_128(f"{array.dtype}{array.shape}".encode())
    for part in _parts(array, _READ_BYTES // array.itemsize):
        state.update(np.ascontiguousarray(part).view(BYTE).data)
    return state.digest()


def _digests(arrays: Sequence[Array]) -> list[bytes]:
    digests = [b""] * len(arrays)

    def read(number: int) -> None:
        digests[number] = _checksum(arrays[number])

    on_every_core("reading weights", read, range(len(arrays)))
    return digests


def _cached(cache: DiskCache, key: str, size: int) -> ParameterFile | None:
    """An entry has `size` bytes, and then their checksum."""
    with contextlib.suppress(OSError, ValueError), cache.open(key) as file:
        entry = ParameterFile.of(file, None)
        is_whole = len(entry) == size + _CHECKSUM_BYTES
        if is_whole and _checksum(np.ndarray(size, BYTE, entry)) == entry[size:]:
            return entry
    return None


def _made(
    cache: DiskCache, key: str, size: int, placed: Sequence[_Placed], bits: int
) -> ParameterFile:
    with contextlib.suppress(OSError), cache.staging() as folder:
        with (folder / key).open("w+b") as file:
            _write(file, size, placed, bits)
        cache.keep(folder / key, key)
        if entry := _cached(cache, key, size):
            return entry
    try:
        with tempfile.TemporaryFile() as temporary:
            _write(temporary, size, placed, bits)
            return ParameterFile.of(temporary, None)
    except OSError as error:
        raise CompileError(f"cannot store the quantised weights: {error}") from error


def _write(file: BinaryIO, size: int, placed: Sequence[_Placed], bits: int) -> None:
    writing = threading.Lock()

    def write(each: _Placed) -> None:
        places = [each.values, each.scales]
        for part in _parts(each.matrix, _ELEMENTS_AT_ONCE):
            for number, array in enumerate(_rounded(each.name, part, bits)):
                with writing:
                    file.seek(places[number])
                    places[number] += file.write(array.view(BYTE).data)

    file.truncate(size + _CHECKSUM_BYTES)
    on_every_core("quantising", write, sorted(placed, key=lambda each: -each.matrix.size))
    check_unchanged(each.matrix for each in placed)
    file.seek(size)
    file.flush()
    file.write(_checksum(np.ndarray(size, BYTE, ParameterFile.of(file, None))))
    file.flush()


def _rounded(name: str, rows: Array, bits: int) -> tuple[Array, Array]:
    """The packed values and the scales. The largest element of a block gets a negative level."""
    padded = np.zeros((len(rows), _blocks(rows) * BLOCK), np.float32)
    padded[:, : rows.shape[1]] = rows
    blocks = np.ascontiguousarray(padded.reshape(-1, BLOCK).T)  # NumPy is slow along short axes.
    low, high, middle = blocks.min(0), blocks.max(0), 2 ** (bits - 1)
    peaks = np.where(high > -low, high, low)
    if not np.isfinite(peaks).all():
        raise CompileError(f"{name} cannot be quantised, because it holds a NaN or an infinity")

    def levels_for(scales: Array) -> Array:
        levels: Array = blocks / np.where(scales == 0, 1, scales)
        return np.clip(np.rint(levels, out=levels), -middle, middle - 1, out=levels)

    first, *others = (peaks / np.float32(-level) for level in _PEAK_LEVELS[bits])
    scales, best = first, np.zeros_like(peaks)
    with np.errstate(all="ignore"):
        for tried in [first, *others] if others else ():
            # For these levels, least squares gives a scale, and how much of the block it explains.
            levels = levels_for(tried)
            product = np.einsum("ij,ij->j", levels, blocks)
            fitted = product / np.einsum("ij,ij->j", levels, levels)
            scales = np.where(fitted * product > best, fitted, scales)
            best = np.fmax(best, fitted * product)
        stored = scales.astype(_SCALE)
        fields = (levels_for(stored.astype(np.float32)) + middle).astype(BYTE)
    return np.ascontiguousarray(packed_fields(fields.T, bits)), stored
