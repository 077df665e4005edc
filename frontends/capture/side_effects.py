"""Snapshots of the Python state that a function can reach, to see what running it changed."""

from __future__ import annotations

import contextlib
import enum
import io
import operator
import pickle
import random
import types
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from .closure_scan import ATOMS, Reach, Reached, attributes
from .dataflow import Node, Role, is_local
from .rebinding import is_stand_in
from .tracer import Size, Tracer

MAX_WATCHED_BYTES = 1 << 30
"""A larger array is likely a mapped file, of which the function reads little."""

_GENERATORS = (np.random.Generator, np.random.RandomState, np.random.SeedSequence)
_ABSENT = object()


class Effect(enum.Enum):
    DRAW = enum.auto()
    ARRAY_WRITE = enum.auto()
    ASSIGNMENT = enum.auto()
    """Of a variable or an attribute."""
    UPDATE = enum.auto()
    """Of a container or an iterator."""


class Snapshot:
    """The parts of one object, as they were when this was made."""

    effect: Effect

    def __init__(self, holder: Any, names: set[str]) -> None:
        self.holder, self.names = holder, names
        self.before = self.read()

    def read(self) -> Mapping[Any, Any]:
        raise NotImplementedError

    def put(self, key: Any, value: Any) -> None:
        """Set one part, or remove it. Only what can hold a traced value needs to."""
        raise NotImplementedError

    def changes(self, before: Mapping[Any, Any] | None = None) -> list[Change]:
        old, new = self.before if before is None else before, self.read()
        if len(old) == len(new) and all(map(operator.is_, old.values(), new.values())):
            return []
        pairs = ((key, old.get(key, _ABSENT), new.get(key, _ABSENT)) for key in {**old, **new})
        return [Change(self, key, was, now) for key, was, now in pairs if not _same(was, now)]


@dataclass(eq=False)
class Change:
    snapshot: Snapshot
    key: Any
    old: Any
    new: Any

    @property
    def names(self) -> set[str]:
        """The variables and attributes through which code gets at what changed."""
        is_named = self.snapshot.effect is Effect.ASSIGNMENT and self.key is not None
        return {self.key} if is_named else self.snapshot.names

    @property
    def part(self) -> tuple[int, Any]:
        """Tells what changed, from one run to the next."""
        is_named = self.snapshot.effect is Effect.ASSIGNMENT
        return id(self.snapshot.holder), self.key if is_named else None

    @property
    def grew(self) -> bool:
        if isinstance(self.snapshot, _Elements):
            return len(self.new) > len(self.old)
        return self.snapshot.effect is Effect.UPDATE and self.old is _ABSENT

    @property
    def is_certain(self) -> bool:
        """Whether something that had a value is known to have another."""
        return not isinstance(self.snapshot, _Iterator) and self.old is not _ABSENT

    def replace(self, value: Any) -> bool:
        """Store `value` in place of the new one. Gives whether that is still a change."""
        self.new = value
        self.snapshot.put(self.key, value)
        return not _same(self.old, value)

    def is_named_by(self, node: Node) -> bool:
        if node.name not in self.names:
            return False
        is_attribute = node.role in (Role.ATTRIBUTE, Role.STORE_ATTRIBUTE)
        if isinstance(self.snapshot, _Attributes):
            return is_attribute
        if self.snapshot.effect is Effect.ASSIGNMENT:
            return not is_attribute and not is_local(node.code, node.argument)
        is_another_item = type(self.key) is str and node.item != self.key
        return not (is_another_item and node.item is not None and node.item in self.snapshot.before)

    def traced_values(self) -> list[Tracer | Size]:
        """Those that were stored. A size counts only as a key, or as a variable's value."""
        if type(self.new) is Size and self.snapshot.effect is Effect.ASSIGNMENT:
            return [self.new]
        stored = self.new
        if isinstance(self.snapshot, _Elements):
            kept = set(map(id, self.old))
            stored = [item for item in self.new if id(item) not in kept]
        return [*_within(self.key, (Tracer, Size)), *_within(stored, (Tracer,))]


def _within(root: object, kinds: tuple[type, ...]) -> list[Any]:
    if type(root) in ATOMS:
        return []
    found = Reach(root, mentioned=["vars"], opens_functions=False).objects.values()
    return [each.item for each in found if type(each.item) in kinds and not each.depth]


class _Items(Snapshot):
    effect = Effect.UPDATE

    def read(self) -> Mapping[Any, Any]:
        return dict(dict.items(self.holder))

    def put(self, key: Any, value: Any) -> None:
        if value is _ABSENT:
            self.holder.pop(key, None)
        else:
            self.holder[key] = value


class _Globals(_Items):
    effect = Effect.ASSIGNMENT


class _Attributes(Snapshot):
    effect = Effect.ASSIGNMENT

    def read(self) -> Mapping[Any, Any]:
        return attributes(self.holder)

    def put(self, key: Any, value: Any) -> None:
        # Past the class's own `__setattr__`, which may refuse, as a frozen dataclass does.
        base = next(kind for kind in type(self.holder).__mro__ if _sets_natively(kind))
        if value is _ABSENT:
            vars(base)["__delattr__"](self.holder, key)
        else:
            vars(base)["__setattr__"](self.holder, key, value)


def _sets_natively(kind: type) -> bool:
    return isinstance(vars(kind).get("__setattr__"), types.WrapperDescriptorType)


class _Cell(Snapshot):
    effect = Effect.ASSIGNMENT

    def read(self) -> Mapping[Any, Any]:
        with contextlib.suppress(ValueError):  # It is not assigned yet.
            return {None: self.holder.cell_contents}
        return {}

    def put(self, key: Any, value: Any) -> None:
        self.holder.cell_contents = None if value is _ABSENT else value


class _Elements(Snapshot):
    effect = Effect.UPDATE

    def read(self) -> Mapping[Any, Any]:
        return {None: tuple(self.holder)}

    def put(self, key: Any, value: Any) -> None:
        self.holder.clear()
        fill = self.holder.update if isinstance(self.holder, set) else self.holder.extend
        fill(value)


class _Array(Snapshot):
    effect = Effect.ARRAY_WRITE

    def read(self) -> Mapping[Any, Any]:
        elements = np.asarray(self.holder).ravel("K")
        return {None: xxhash.xxh3_64_intdigest(elements.view(np.uint8).data)}


class _Generator(Snapshot):
    effect = Effect.DRAW

    def read(self) -> Mapping[Any, Any]:
        holder = self.holder
        if isinstance(holder, random.Random):
            return {None: pickle.dumps(random.Random.getstate(holder))}
        if isinstance(holder, np.random.RandomState):
            return {None: pickle.dumps(holder.get_state(legacy=False))}
        bits = getattr(holder, "bit_generator", holder)
        children = getattr(getattr(bits, "seed_seq", bits), "n_children_spawned", None)
        return {None: pickle.dumps((bits.state, children))}


class _Iterator(Snapshot):
    """Few iterators show their state, so each counts as changed if a line uses it."""

    effect = Effect.UPDATE

    def read(self) -> Mapping[Any, Any]:
        return {None: _Unequal()}


class _Unequal:
    pass


def _same(old: Any, new: Any) -> bool:
    """Whether code that is given `new` in place of `old` does the same."""
    kind = type(old)
    if old is new or is_stand_in(old) or is_stand_in(new):
        return True
    if kind is not type(new) or kind in (Tracer, Size, _Unequal):
        return False
    if kind in (list, tuple):
        return len(old) == len(new) and all(map(_same, old, new))
    if kind in (types.FunctionType, types.MethodType):  # Made anew by the same line, or not.
        return old.__code__ is new.__code__
    try:
        return pickle.dumps(old) == pickle.dumps(new)
    except Exception:  # Pickling runs the user's code, which may raise anything.
        return False


def _kinds_for(item: Any, depth: int, is_users: bool) -> Iterator[type[Snapshot]]:
    kind = type(item)
    if issubclass(kind, (*_GENERATORS, np.random.BitGenerator, random.Random)):
        yield from [] if issubclass(kind, random.SystemRandom) else [_Generator]
    elif depth:
        return
    elif issubclass(kind, np.ndarray):
        is_plain = item.flags.writeable and not item.dtype.hasobject
        yield from [_Array] if is_plain and item.nbytes <= MAX_WATCHED_BYTES else []
    elif kind is types.CellType:
        yield _Cell
    elif issubclass(kind, dict | list | deque | set):
        yield _Items if issubclass(kind, dict) else _Elements
    elif not is_users and hasattr(kind, "__next__") and not issubclass(kind, io.IOBase):
        yield _Iterator
    if is_users:
        yield _Attributes


class Snapshots:
    """Of all that is in a `Reach`."""

    def __init__(self, reach: Reach) -> None:
        self._reach = reach
        self._taken: dict[tuple[int, type], Snapshot] = {}
        self._seen: set[Reached] = set()
        self.extend()

    def extend(self) -> None:
        """Take those that are missing, after the reach has grown."""
        reach = self._reach
        for reached in [each for each in reach.objects.values() if each not in self._seen]:
            self._seen.add(reached)
            for kind in _kinds_for(reached.item, reached.depth, reach.is_users(reached.item)):
                self._add(kind, reached.item, reached.names)
        for namespace in reach.globals.values():
            self._add(_Globals, namespace, set())

    def _add(self, kind: type[Snapshot], holder: Any, names: set[str]) -> None:
        if (id(holder), kind) not in self._taken:
            self._taken[id(holder), kind] = kind(holder, names)

    def holds(self, holder: object) -> bool:
        return any(each.holder is holder for each in self._taken.values())

    def changes(self) -> list[Change]:
        return [change for snapshot in self._taken.values() for change in snapshot.changes()]
