"""From what users pass as an input to an array of the right dtype and layout."""

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ...errors import InputError, OutOfMemory
from ...queues.memory.allocator import DeviceTensor
from ...scheduler.ir.program import Array, DType

TINY_BYTES = 1024
"""A copy no larger than this is less than the call's own objects, so it is made without asking."""

_FLOAT_LIMITS = {np.dtype(kind): float(np.finfo(kind).max) for kind in "efd"}


class HostInput:
    """An input that has been checked, and must be copied before a kernel can read it."""

    __slots__ = ("name", "shape", "dtype", "nbytes", "_fetch", "_array")

    def __init__(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: DType,
        fetch: Callable[[], Array],
        array: Array | None = None,
    ) -> None:
        """`fetch` gives its contents, and `array` is what it has given, if it has been called."""
        self.name, self.shape, self.dtype = name, shape, dtype
        self.nbytes: int = math.prod(shape) * dtype.itemsize
        self._fetch, self._array = fetch, array

    def let_go(self) -> None:
        """Hold no copy while waiting: reading a list, say, has made one."""
        self._array = None

    def array(self) -> Array:
        array = self._array
        if array is None:
            array = self._array = self._fetch()
            if array.shape != self.shape:
                raise InputError(f"input {self.name!r} changed its shape while it was borrowed")
        return array


def on_host(item: Array | HostInput | DeviceTensor) -> Array:
    """The contents of an input that has been accepted."""
    if isinstance(item, DeviceTensor):
        return item.on_host()
    return item.array() if isinstance(item, HostInput) else item


def with_axis_first(name: str, item: Array | HostInput | DeviceTensor, axis: int) -> HostInput:
    shape = (item.shape[axis], *item.shape[:axis], *item.shape[axis + 1 :])
    return HostInput(name, shape, item.dtype, lambda: np.moveaxis(on_host(item), axis, 0))


def is_usable(array: Array, dtype: DType) -> bool:
    """Whether a kernel can read `array` as it is."""
    return array.dtype == dtype and array.flags.c_contiguous and array.flags.aligned


def read(name: str, item: Any, dtype: DType) -> Array:
    """`item` as an array of a kind that converts to `dtype`. It is a view where it can be."""
    # A plain number that fits needs none of the checks below, which cost more than a small call.
    if type(item) is float and abs(item) <= _FLOAT_LIMITS.get(dtype, -1):
        return np.array(item, dtype)
    if type(item) is int and dtype.kind == "i" and item.bit_length() < 8 * dtype.itemsize:
        return np.array(item, dtype)
    # `np.ma` would import it, which is slow, and hangs the child of a fork that comes meanwhile.
    if isinstance(item, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
        raise InputError(f"input {name!r} is a masked array: pass `.filled(value)` instead")
    array = _as_array(name, item, dtype)
    kinds = {"b": "b", "i": "iu", "u": "iu", "f": "f"}[dtype.kind]
    # Python's own numbers have no dtype to keep: 1 may be a float, and [] may be anything.
    untyped = isinstance(item, list | tuple | range | int) and (
        array.size == 0 or (dtype.kind == "f" and array.dtype.kind in "iu")
    )
    if array.dtype.kind not in kinds and not untyped:
        raise InputError(f"input {name!r} must be {dtype}, but is {_describe(item, array)}")
    return array


def convert_into(name: str, array: Array, target: Array) -> None:
    with np.errstate(all="ignore"):
        target[...] = array
    if (lost := _overflowing(array, target)) is not None:
        raise InputError(
            f"input {name!r} must be {target.dtype}, but is {array.dtype.name}, and holds {lost}, "
            "which does not fit"
        )


def room_for(name: str, shape: tuple[int, ...], dtype: DType) -> Array:
    try:
        return np.empty(shape, dtype)
    except (MemoryError, ValueError) as error:
        raise OutOfMemory(f"there is no room for a copy of input {name!r}: {error}") from None


def converted(name: str, array: Array, dtype: DType) -> Array:
    """A C-contiguous copy."""
    if array.dtype == dtype and array.nbytes <= TINY_BYTES:
        return array.copy()
    convert_into(name, array, target := room_for(name, array.shape, dtype))
    return target


def _as_array(name: str, item: Any, dtype: DType) -> Array:
    try:
        if isinstance(item, np.ndarray | np.generic) or not hasattr(item, "__dlpack__"):
            array = np.asarray(item)
            # The short floats of ml_dtypes, such as bfloat16, are of no kind that NumPy knows.
            short = array.dtype.kind == "V" and "float" in array.dtype.name
            return array.astype(np.float32) if short and dtype.kind == "f" else array
        if hasattr(item, "resolve_neg"):
            # PyTorch negates some views lazily, and DLPack would lose that sign.
            short = str(item.dtype) == "torch.bfloat16" and dtype.kind == "f"
            return np.from_dlpack(item.float().resolve_neg() if short else item.resolve_neg())
        return np.from_dlpack(item)
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        given = type(item).__name__ + (f" of {item.dtype}" if hasattr(item, "dtype") else "")
        raise InputError(
            f"input {name!r} must be an array of {dtype}, but this {given} cannot be read as "
            f"one: {error}"
        ) from None


def _describe(item: Any, array: Array) -> str:
    if array.dtype.kind in "biufc" or isinstance(item, np.ndarray):
        return array.dtype.name
    if not array.ndim and not isinstance(item, int):
        return "None" if item is None else f"a {type(item).__name__}"
    odd = next((each for each in array.flat if not isinstance(each, int | float)), 0)
    if isinstance(odd, int):
        return "an integer of more than 64 bits"
    return f"a {type(item).__name__} that holds {type(odd).__name__.rstrip('_')}"


def _overflowing(array: Array, converted: Array) -> Any:
    """An element of `array` that the type of `converted` cannot hold, or None."""
    if not array.size or np.can_cast(array.dtype, converted.dtype):
        return None
    if converted.dtype.kind != "f":
        limits = np.iinfo(converted.dtype)
        ends = int(array.min()), int(array.max())
        return next((end for end in ends if not limits.min <= end <= limits.max), None)
    infinite = np.isinf(converted)
    return next(iter(array[infinite & np.isfinite(array)]), None) if infinite.any() else None
