"""Makes the draft of a command buffer ready to run, by filling in the addresses of this process."""

from array import array
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from ....errors import OutOfMemory
from ....internals import cached_property
from ....parallel import on_every_core
from ....queues.memory.blocks import Block
from ....scheduler.ir.commands import bind_sizes, violation
from ....scheduler.ir.dims import MAX_WORD, Dim
from ....scheduler.ir.program import Array, Op, Program, walk
from ...codegen.launch_args import LaunchArgs
from ...codegen.linking import Image, Library, link
from ..packing import Packing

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


class Draft(NamedTuple):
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
    drafts: Sequence[Draft]


class Form:
    """A constant as kernels read it. It keeps its sources, whose addresses identify it."""

    def __init__(self, weight: Weight) -> None:
        if weight.packing is None:
            form: Array | Block = np.ascontiguousarray(weight.arrays[0])
            memory = np.asarray(form)
        else:
            form = weight.packing.pack(*weight.arrays)
            memory = form.bytes
        self.address: int = memory.ctypes.data
        self.end = self.address + memory.nbytes
        self._held = weight, form


# Constants are never written, so a module shares these with one that it was inlined into.
_forms: WeakValueDictionary[tuple[object, ...], Form] = WeakValueDictionary()


def _forms_for(draft: Draft) -> dict[int, Form]:
    """By the `id` of each weight."""
    weights = {id(place): place for _, place in draft.places if isinstance(place, Weight)}
    keys = {number: weight.key for number, weight in weights.items()}
    forms = {key: form for key in keys.values() if (form := _forms.get(key)) is not None}
    missing = {key: weights[number] for number, key in keys.items() if key not in forms}

    def make(key: tuple[object, ...], thread: int = 0) -> None:
        forms[key] = Form(missing[key])

    large = [key for key, weight in missing.items() if weight.arrays[0].nbytes >= LARGE_BYTES]
    on_every_core("preparing weights", make, large)
    for key in missing.keys() - forms.keys():
        make(key)
    _forms.update(forms)
    return {number: forms[key] for number, key in keys.items()}


class NativeRecording:
    def __init__(self, draft: Draft, program: Callable[[], Program]) -> None:
        """`program` gives the scheduled one, which only traces need."""
        self.checks, self._draft, self._program = draft.checks, draft, program
        self._forms, self._libraries = _forms_for(draft), set[Library]()
        self._table = draft.words[:]
        for position, place in draft.places:
            self._table[position] += self._address(place)
        self._words = eval(draft.launch_words)
        self._all_work = None if draft.all_work is None else eval(draft.all_work)

    def _address(self, place: Place) -> int:
        if place is None:
            return self._table.buffer_info()[0]
        if isinstance(place, Export):
            self._libraries.add(library := link(place.image))
            return library.addresses[place.name]
        if isinstance(place, End):
            return self._forms[id(place.weight)].end
        return self._forms[id(place)].address

    @cached_property
    def dispatches(self) -> dict[int, tuple[str, str]]:
        """The title and source location of each dispatch, by the address of its record."""
        from ..passes.titles import title_of

        program, table = self._program(), self._address(None)
        ops = list(walk(program.functions[self._draft.name].body))
        return {
            table + 8 * word: (title_of(ops[number], program), ops[number].location)
            for word, number in self._draft.dispatches.items()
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
        first = self._address(None) + 8 * self._draft.first_command
        args[LaunchArgs.RECORDING] = args[LaunchArgs.COMMAND] = first
        return args

    def takes_less_than(self, work: int, sizes: Sequence[int]) -> bool:
        """Whether a launch surely does, with all the steps of its loops."""
        return self._all_work is not None and self._all_work(*sizes)[0] < work

    def violation(self, number: int, sizes: Sequence[int]) -> Exception:
        return violation(self._draft.requires[number], bind_sizes(self._draft.sizes, sizes))
