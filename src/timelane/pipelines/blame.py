"""Errors as the consumer gets them: with a note of which stage failed, and on which item."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import reprlib
import uuid
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from ..support.nests import attributes_of

MAX_LENGTH, MAX_PARTS = 200, 8
"""How much is shown of a text, and of a container."""
MAX_LABELS = 3

_SMALL = (int, float, type(None), PurePath, uuid.UUID)
_shortener = reprlib.Repr()
_shortener.maxlevel = 3
_shortener.maxstring = _shortener.maxother = MAX_LENGTH
_shortener.maxdict = _shortener.maxlist = _shortener.maxtuple = MAX_PARTS


class Label(NamedTuple):
    """A source item."""

    position: int
    key: Any
    value: Any

    def __str__(self) -> str:
        key = "" if self.key is None else f", with the key {shown(self.key)}"
        return f"item {self.position} of the source{key}: {shown(self.value)}"


class Blame(NamedTuple):
    stage: str
    labels: Sequence[Label]
    """Of all the source items that went into what the stage had."""

    def __str__(self) -> str:
        start = f"In the pipeline's stage {self.stage}, on"
        if len(self.labels) == 1:
            return f"{start} {self.labels[0]}"
        lines = [*map(str, self.labels[:MAX_LABELS])]
        if len(self.labels) > MAX_LABELS:
            lines[-1:] = "...", str(self.labels[-1])
        return "\n  ".join([f"{start} a batch from {len(self.labels)} items:", *lines])


def raisable(error: BaseException, culprit: str) -> BaseException:
    """A `StopIteration` would end the consumer's loop as if all had gone well."""
    if not isinstance(error, StopIteration | StopAsyncIteration):
        return error
    wrapped = RuntimeError(f"{culprit} raised {type(error).__name__}")
    wrapped.__cause__ = error
    return wrapped


def add_note(error: BaseException, note: object) -> None:
    """Without the lock, unless `note` is text. An error that takes no note is raised without."""
    with contextlib.suppress(Exception):
        error.add_note(str(note))


def shown(value: Any) -> str:
    return _shortener.repr(value)


class _Omitted(NamedTuple):
    kind: type

    def __repr__(self) -> str:
        return f"<{self.kind.__name__}>"


def abridged(value: Any, depth: int = 1) -> Any:
    """Enough of an item to know it by, in little memory. It runs none of the item's code."""
    if (kind := type(value)) in (str, bytes):
        return value[:MAX_LENGTH]
    if issubclass(kind, _SMALL):
        return value
    if depth and issubclass(kind, dict):
        pairs = itertools.islice(dict.items(value), MAX_PARTS)
        return {name: abridged(part, 0) for name, part in pairs}
    if depth and issubclass(kind, tuple):
        return tuple(abridged(part, 0) for part in tuple.__getitem__(value, slice(MAX_PARTS)))
    if depth and dataclasses.is_dataclass(kind):
        return abridged(attributes_of(value))
    return _Omitted(kind)
