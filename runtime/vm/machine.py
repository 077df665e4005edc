"""The VM: what its translated routines act on, and how they are made ready to run."""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping, Sequence
from types import CodeType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from ...errors import InputError
from ...kernels.backend import Overwrite, Recording
from ...queues.memory.allocator import Allocator
from ...queues.memory.storage import Storage
from ...queues.timeline.base import Points, are_reached
from ...scheduler.ir.program import Array

if TYPE_CHECKING:
    from ...frontends.numpy_api.helpers import HostFunction

Shapes = tuple[tuple[int, ...], ...]
Types = Sequence[tuple[tuple[int, ...], str]]
Frames = Generator[Points, None, tuple[tuple[Storage, ...], Shapes]]
"""A running routine. It yields what it waits for, and ends with its results and their shapes."""


class Machine(Protocol):
    """What a routine acts on. A tensor is a `Storage`, and a fence is some points."""

    def hold(self, *tensors: Storage) -> None:
        """One more register has each of these."""

    def release(self, *tensors: Storage | None) -> None: ...

    def alloca(self, nbytes: Sequence[int], pooled: Sequence[bool], wait: Points) -> Sequence[Any]:
        """Gives the tensors, each held once, and the fence at which they have memory."""

    def execute(
        self,
        recording: Recording,
        sizes: Sequence[int],
        tensors: Sequence[Storage],
        wait: Points,
        overwrites: Sequence[Overwrite],
    ) -> Points: ...

    def host_call(
        self, fn: HostFunction, tensors: Sequence[Storage], wait: Points, takes: Types, gives: Types
    ) -> Sequence[Any]:
        """Gives the results, each held once, and their fence."""

    def fetch(self, tensor: Storage, dtype: str) -> Points:
        """What to wait for before `item`."""

    def item(self, tensor: Storage, dtype: str) -> int: ...

    def load(self, name: str) -> Storage: ...

    def store(self, name: str, tensor: Storage) -> None:
        """Takes effect only if the whole call succeeds."""

    def pace(self) -> Points:
        """Once an iteration: what to wait for, so as not to run far ahead or hog the thread."""


class Translation(NamedTuple):
    """It defines `routine`. Of its `names`, those of the next three kinds need linking."""

    code: CodeType
    names: Mapping[str, object]


class Constant(NamedTuple):
    array: Array


class Callee(NamedTuple):
    name: str


class Commands(NamedTuple):
    name: str


def link(
    translations: Mapping[str, Translation],
    recordings: Mapping[str, Recording],
    allocator: Allocator,
) -> dict[str, Callable[..., Frames]]:
    """`translations` must come callees first. No cycle holds the result, so it frees its weights.

    Each function takes a `Machine`, and then the routine's parameters.
    """
    functions: dict[str, Callable[..., Frames]] = {}

    def linked(item: object) -> object:
        match item:
            case Constant(array):
                return Storage(array.nbytes, None, allocator.upload(np.ascontiguousarray(array)))
            case Callee(name):
                return functions[name]
            case Commands(name):
                return recordings[name]
        return item

    for name, (code, given) in translations.items():
        names: dict[str, Any] = {key: linked(item) for key, item in given.items()}
        names.update(violated=_violated, reached=are_reached, join=_join, overwrites=_overwrites)
        exec(code, names)
        functions[name] = names.pop("routine")
    return functions


def _violated(*message: object) -> InputError:
    return InputError("".join(map(str, message)))


def _join(*fences: Points) -> Points:
    return tuple({p: None for points in fences for p in points if p[0].value < p[1]})


def _overwrites(writes: Sequence[Sequence[Any]]) -> list[Overwrite]:
    made = []
    for wave, (target, saved, *indices), shape, part, dtype, attrs in writes:
        place = {key: attr for key, attr in attrs if key != "combine"}
        made.append(
            Overwrite(wave, target, saved, tuple(indices), shape, part, np.dtype(dtype), place)
        )
    return made
