"""Caches the scheduled form of a file's program: parsing and scheduling are most of a warm load.

Unlike a saved module, an entry here is a pickle. It never leaves the user's own cache, which holds
machine code too, and is used only by the very source files that wrote it.
"""

import bisect
import contextlib
import io
import pickle
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ...cache import Shelf, digest, source_digest
from ...errors import CompileError
from ...frontends.carry import Wanted, with_carry
from ...progress import report
from ...scheduler.compile import Lowering, Options, schedule
from ...scheduler.ir.program import BYTE, Array, Program, walk
from ..tlm.container import Container, Contents, write_container
from ..tlm.contents import read_program

MAX_CACHED_BYTES = 2 << 30
_PICKLE = "pickle"
_SMALL_BYTES = 4096


def scheduler_digest() -> str | None:
    return source_digest("frontends", "scheduler", "kernels", "runtime/tlm", "runtime/saving")


def read_and_schedule(
    contents: Contents, options: Options, lowering: Lowering, carry: Wanted = ()
) -> tuple[Program, Program]:
    """The program of a file, and its scheduled form."""
    compiler = scheduler_digest()
    versions = compiler, np.__version__, sys.version
    key = digest(contents.checksum, options, carry, lowering.name, *versions)
    shelf = Shelf("schedules", MAX_CACHED_BYTES)
    if (made := _cached(shelf, key)) is not None:
        programs: tuple[Program, Program] = _Unpickler({**contents.arrays, **made}).load()
        return programs
    report("scheduling")
    source = with_carry(read_program(contents), carry)
    programs = source, schedule(source, options, lowering)
    if compiler is not None:
        with contextlib.suppress(OSError, RecursionError), shelf.drafts() as folder:
            arrays = _Pickler(contents.arrays).to_arrays(programs)
            write_container(folder / key, arrays)
            shelf.keep(folder / key, key)
            _use_copies(programs, arrays, _cached(shelf, key) or {})
    return programs


def _cached(shelf: Shelf, key: str) -> Mapping[str, Array] | None:
    try:
        with shelf.open(key) as file:
            return Container(file, key).read().arrays
    except (OSError, CompileError):
        return None


def _use_copies(
    programs: Iterable[Program], arrays: Mapping[str, Array], stored: Mapping[str, Array]
) -> None:
    """Read back, the weights that passes have made are out of resident memory like the others."""
    names = {id(array): name for name, array in arrays.items()}
    for function in (each for program in programs for each in program.functions.values()):
        for op in walk(function.body):
            if (name := names.get(id(op.attrs.get("value")), "")) in stored:
                op.attrs["value"] = stored[name]


class _Pickler(pickle.Pickler):
    """Refers to the file's own weights, and to views of them, instead of copying them."""

    def __init__(self, weights: Mapping[str, Array]) -> None:
        self._stream = io.BytesIO()
        super().__init__(self._stream, pickle.HIGHEST_PROTOCOL)
        self._bounds = sorted((*byte_bounds(a), name) for name, a in weights.items() if a.size)
        self._made: dict[str, Array] = {}
        self._places: dict[int, tuple[Any, ...]] = {}

    def to_arrays(self, item: object) -> dict[str, Array]:
        self.dump(item)
        return {_PICKLE: np.frombuffer(self._stream.getbuffer(), BYTE), **self._made}

    def persistent_id(self, item: Any) -> tuple[Any, ...] | None:
        if not isinstance(item, np.ndarray) or item.nbytes <= _SMALL_BYTES:
            return None
        if id(item) not in self._places:
            self._places[id(item)] = self._place(item)
        return self._places[id(item)]

    def _place(self, array: Array) -> tuple[Any, ...]:
        low, high = byte_bounds(array)
        if found := bisect.bisect_right(self._bounds, low, key=lambda bounds: bounds[0]):
            start, stop, name = self._bounds[found - 1]
            if high <= stop:
                return name, array.shape, array.dtype.str, array.ctypes.data - start, array.strides
        self._made[name := f"made {len(self._made)}"] = array
        return name, array.shape, array.dtype.str, 0, None


class _Unpickler(pickle.Unpickler):
    def __init__(self, arrays: Mapping[str, Array]) -> None:
        super().__init__(io.BytesIO(arrays[_PICKLE].data))
        self._arrays = arrays
        self._views: dict[tuple[Any, ...], Array] = {}

    def persistent_load(self, place: tuple[Any, ...]) -> Array:
        if place not in self._views:
            name, shape, dtype, offset, strides = place
            self._views[place] = np.ndarray(shape, dtype, self._arrays[name], offset, strides)
        return self._views[place]
