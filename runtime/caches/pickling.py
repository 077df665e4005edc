"""Programs as pickles that refer to their weights, for the entries of the cache.

Unlike a saved module, such an entry never leaves the user's own cache, which holds machine code
too, and is used only by the very source files that wrote it. A pickle loads several times faster
than text is parsed and checked.
"""

import bisect
import io
import marshal
import pickle
from collections.abc import Mapping, Sequence
from functools import partial
from types import CodeType
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ...scheduler.ir.program import BYTE, Array
from ...support.parameter_files import is_parameter

Arrays = Mapping[str, Array]

_PICKLE = "pickle"
_SMALL_BYTES = 256


def dump(item: object, earlier: Sequence[Arrays] = ()) -> dict[str, Array]:
    """The arrays of an entry. Those of `earlier` entries, and views of them, are not copied."""
    bounds = sorted(
        (*byte_bounds(array), number, name)
        for number, arrays in enumerate(earlier)
        for name, array in arrays.items()
        if array.size
    )
    own: dict[str, Array] = {}

    def reduce_array(array: Array) -> Any:
        if array.nbytes <= _SMALL_BYTES and not is_parameter(array):
            return _copy, (array.shape, array.dtype.str, array.tobytes())
        low, high = byte_bounds(array)
        if found := bisect.bisect_right(bounds, low, key=lambda each: each[0]):
            start, stop, number, name = bounds[found - 1]
            if high <= stop:
                layout = array.ctypes.data - start, array.strides
                return _view, (number, name, array.shape, array.dtype.str, *layout)
        own[name := str(len(own))] = array
        return _view, (len(earlier), name, array.shape, array.dtype.str)

    pickler = pickle.Pickler(stream := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = {
        np.ndarray: reduce_array,
        CodeType: lambda code: (marshal.loads, (marshal.dumps(code),)),
    }
    pickler.dump(item)
    return {_PICKLE: np.frombuffer(stream.getbuffer(), BYTE), **own}


def load(entries: Sequence[Arrays]) -> Any:
    """What is in the last of `entries`. The others are those that `dump` was given."""
    return _Unpickler(entries).load()


class _Unpickler(pickle.Unpickler):
    def __init__(self, entries: Sequence[Arrays]) -> None:
        super().__init__(io.BytesIO(entries[-1][_PICKLE].data))
        self._view = partial(_view, entries)

    def find_class(self, module: str, name: str) -> Any:
        is_view = (module, name) == (__name__, _view.__name__)
        return self._view if is_view else super().find_class(module, name)


def _copy(shape: tuple[int, ...], dtype: str, data: bytes) -> Array:
    return np.ndarray(shape, dtype, data).copy()


def _view(
    entries: Sequence[Arrays], number: int, name: str, shape: Any, dtype: str, *layout: Any
) -> Array:
    """A pickle leaves out the first argument."""
    return np.ndarray(shape, dtype, entries[number][name], *layout)
