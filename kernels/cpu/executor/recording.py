"""Makes a command table ready to run, by filling in the addresses of this process."""

from array import array
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from ....errors import OutOfMemory
from ....queues.memory.blocks import Block
from ....scheduler.ir.commands import bind_sizes, violation
from ....scheduler.ir.dims import MAX_WORD, Dim
from ....scheduler.ir.program import Array, Op, Program, walk
from ....support.internals import cached_property
from ....support.parallel import on_every_core
from ....support.parameter_files import is_parameter, private_copy, private_views, release
from ...codegen.launch_args import LaunchArgs
from ...codegen.linking import Image, Library, link
from ..packing import InPlace, Packing

LARGE_BYTES = 256 << 10
"""Threads that pack smaller weights would only take turns with the GIL."""


class Weight(NamedTuple):
    """One array to be made contiguous, or else those that are packed together."""

    arrays: Sequence[Array]
    packing: Packing | None = None

    @property
    def key(self) -> tuple[object, ...]:
        return (*((a.ctypes.data, a.shape, a.strides, a.dtype) for a in self.arrays), self.packing)


class Export(NamedTuple):
    image: Image
    name: str


class End(NamedTuple):
    weight: Weight


Place = Weight | End | Export | None
"""What has an address only in a process. None is the recording's own table."""


class CommandTable(NamedTuple):
    """The tables that the native executor walks for one command buffer, as plain data."""

    name: str
    words: "array[int]"
    places: Sequence[tuple[int, Place]]
    """The words to which an address is added."""
    first_command: int
    sizes: Sequence[Dim]
    launch_words: CodeType
    """A lambda from the values of `sizes` to the words of a launch."""
    all_work: CodeType | None
    """One to the work of a launch with all the steps of its loops, if the sizes tell that."""
    checks: Sequence[str]
    requires: Sequence[Op]
    dispatches: Mapping[int, int]
    """From the first word of a record, to the number of its op in a walk of the commands."""


class NativeCode(NamedTuple):
    dispatcher: Image
    tables: Sequence[CommandTable]


class PreparedWeight:
    """A constant as kernels read it. It keeps its sources, whose addresses identify it."""

    def __init__(self, weight: Weight, private_view: Array | None) -> None:
        """Calls never read a parameter's own file, which someone may overwrite. So one that they
        read in place needs a `private_view`.
        """
        if weight.packing is None:
            contiguous = private_copy if is_parameter(weight.arrays[0]) else np.ascontiguousarray
            held: Array | Block = contiguous(weight.arrays[0])
            memory = np.asarray(held)
        else:
            held = weight.packing.pack(*(weight.arrays if private_view is None else [private_view]))
            memory = held.bytes
        for source in weight.arrays:
            release(source)
        self.address: int = memory.ctypes.data
        self.end = self.address + memory.nbytes
        self._held = weight, held, private_view


# Constants are never written, so a module shares these with one that it was inlined into.
_prepared: WeakValueDictionary[tuple[object, ...], PreparedWeight] = WeakValueDictionary()


def _prepare_weights(table: CommandTable) -> dict[int, PreparedWeight]:
    """By the `id` of each weight."""
    weights = {id(place): place for _, place in table.places if isinstance(place, Weight)}
    keys = {number: weight.key for number, weight in weights.items()}
    prepared = {key: held for key in keys.values() if (held := _prepared.get(key)) is not None}
    missing = {key: weights[number] for number, key in keys.items() if key not in prepared}
    in_place = {
        key: weight.arrays[0]
        for key, weight in missing.items()
        if isinstance(weight.packing, InPlace) and is_parameter(weight.arrays[0])
    }
    views = dict(zip(in_place, private_views([*in_place.values()]), strict=True))

    def make(key: tuple[object, ...]) -> None:
        prepared[key] = PreparedWeight(missing[key], views.get(key))

    large = [key for key, weight in missing.items() if weight.arrays[0].nbytes >= LARGE_BYTES]
    # The largest first, while there is least else in memory beside its source.
    large.sort(key=lambda key: -missing[key].arrays[0].nbytes)
    on_every_core("preparing weights", make, large)
    for key in missing.keys() - prepared.keys():
        make(key)
    _prepared.update(prepared)
    return {number: prepared[key] for number, key in keys.items()}


class NativeRecording:
    def __init__(self, table: CommandTable, program: Callable[[], Program]) -> None:
        """`program` gives the scheduled one, which only traces need."""
        self.checks, self._table, self._program = table.checks, table, program
        self._prepared, self._libraries = _prepare_weights(table), set[Library]()
        self._filled = table.words[:]
        for position, place in table.places:
            self._filled[position] += self._address(place)
        self._words = eval(table.launch_words)
        self._all_work = None if table.all_work is None else eval(table.all_work)

    def _address(self, place: Place) -> int:
        if place is None:
            return self._filled.buffer_info()[0]
        if isinstance(place, Export):
            self._libraries.add(library := link(place.image))
            return library.addresses[place.name]
        if isinstance(place, End):
            return self._prepared[id(place.weight)].end
        return self._prepared[id(place)].address

    @cached_property
    def dispatches(self) -> dict[int, tuple[str, str]]:
        """The title and source location of each dispatch, by the address of its record."""
        from ..passes.titles import title_of

        program, start = self._program(), self._address(None)
        ops = list(walk(program.functions[self._table.name].body))
        return {
            start + 8 * word: (title_of(ops[number], program), ops[number].location)
            for word, number in self._table.dispatches.items()
        }

    def launch_args(self, sizes: Sequence[int]) -> "array[int]":
        """The words of a launch for one submission, but for its bindings."""
        words = self._words(*sizes)
        if words[LaunchArgs.WORK] > MAX_WORD:
            raise OutOfMemory(
                f"with the sizes {list(sizes)}, the work of this call cannot be counted in 64 bits"
            )
        try:
            args = array("q", words)
        except OverflowError:  # Such words belong to a branch that these sizes rule out.
            args = array("q", [word if abs(word) <= MAX_WORD else 0 for word in words])
        first = self._address(None) + 8 * self._table.first_command
        args[LaunchArgs.RECORDING] = args[LaunchArgs.COMMAND] = first
        return args

    def takes_less_than(self, work: int, sizes: Sequence[int]) -> bool:
        """Whether a launch surely does, with all the steps of its loops."""
        return self._all_work is not None and self._all_work(*sizes)[0] < work

    def violation(self, number: int, sizes: Sequence[int]) -> Exception:
        return violation(self._table.requires[number], bind_sizes(self._table.sizes, sizes))
