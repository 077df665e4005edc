"""What containers and records hold, and copies of the arrays among that."""

import array
import contextlib
import copy
import dataclasses
import enum
import functools
import types
from collections import UserDict, UserList, deque
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import numpy as np

MAX_DEPTH = 64
"""How far into nested containers and records arrays are looked for."""


class _Buffer(NamedTuple):
    """How to copy a kind of memory that its owner may fill again."""

    copy: Callable[[Any], Any]
    nbytes: Callable[[Any], int]


class _Holder(NamedTuple):
    """How to read a kind of container or record, and to make one like it with other parts."""

    parts: Callable[[Any], Collection[Any]]
    refill: Callable[[Any, list[Any]], Any]


def attributes_of(value: Any) -> dict[str, Any]:
    """An object's own attributes, whether they are in its `__dict__` or in slots."""
    found = dict(getattr(value, "__dict__", ()))
    for slot in _slots_of(value.__class__):
        with contextlib.suppress(AttributeError):
            found[slot.__name__] = slot.__get__(value)
    return found


@functools.lru_cache(maxsize=1024)
def _slots_of(kind: type) -> list[types.MemberDescriptorType]:
    classes = (vars(each) for each in kind.__mro__ if "__slots__" in vars(each))
    members = (member for each in classes for member in each.values())
    return [member for member in members if isinstance(member, types.MemberDescriptorType)]


def refill_tuple(original: Any, parts: Iterable[Any]) -> Any:
    """One of the same class. Those of named tuples and such each have their own constructor."""
    made = tuple.__new__(type(original), parts)
    if hasattr(original, "__dict__"):
        made.__dict__.update(original.__dict__)
    return made


def _refill_items(original: Any, parts: list[Any]) -> Any:
    made = copy.copy(original)
    keys = original if isinstance(original, dict) else range(len(parts))
    for key, part in zip(keys, parts, strict=True):
        made[key] = part
    return made


def _refill_attributes(original: Any, parts: list[Any]) -> Any:
    made = copy.copy(original)
    for name, part in zip(attributes_of(original), parts, strict=True):
        object.__setattr__(made, name, part)  # The record may be frozen.
    return made


def _is_record(kind: Any) -> bool:
    """Whether a class only holds data. Another object may be one that all items are to share."""
    if dataclasses.is_dataclass(kind) or issubclass(kind, UserDict | UserList):
        return True
    if hasattr(kind, "__attrs_attrs__") or hasattr(kind, "__pydantic_fields__"):
        return True
    if issubclass(kind, type | enum.Enum | types.FunctionType | types.ModuleType):
        return False
    if not (kind.__dictoffset__ or _slots_of(kind)):
        return False
    names = (name for name in dir(kind) if name[0] != "_" or name in ("__call__", "__del__"))
    return not any(callable(getattr(kind, name, None)) for name in names)


@functools.lru_cache(maxsize=1024)
def _treatment(kind: type) -> _Buffer | _Holder | None:
    if issubclass(kind, np.ndarray):
        return _Buffer(lambda value: value.copy(), lambda value: value.nbytes)
    if issubclass(kind, bytearray | array.array):
        return _Buffer(copy.copy, lambda value: memoryview(value).nbytes)
    if kind is memoryview:
        return _Buffer(lambda value: np.array(value).data, lambda value: value.nbytes)
    if hasattr(kind, "__torch_function__") and hasattr(kind, "clone"):
        return _Buffer(lambda value: value.clone(), lambda value: value.numel() * value.itemsize)
    if issubclass(kind, tuple):
        return _Holder(lambda value: value, refill_tuple)
    if issubclass(kind, list | deque):
        return _Holder(lambda value: value, _refill_items)
    if issubclass(kind, dict):
        return _Holder(lambda value: value.values(), _refill_items)
    if _is_record(kind):
        return _Holder(lambda value: attributes_of(value).values(), _refill_attributes)
    return None


def _may_hold_arrays(parts: Collection[Any]) -> bool:
    return any(map(_treatment, set(map(type, parts))))


def array_bytes(value: Any) -> int:
    """How much `snapshot` would copy."""
    return _count(value, set(), MAX_DEPTH)


def _count(value: Any, seen: set[int], depth: int) -> int:
    if (treatment := _treatment(value.__class__)) is None or id(value) in seen:
        return 0
    seen.add(id(value))
    if isinstance(treatment, _Buffer):
        return treatment.nbytes(value)
    if not depth or not _may_hold_arrays(parts := treatment.parts(value)):
        return 0
    return sum(_count(part, seen, depth - 1) for part in parts)


def snapshot(value: Any) -> Any:
    """`value` with its arrays copied. What holds no array stays the same object."""
    return _copy(value, {}, MAX_DEPTH)


def _copy(value: Any, copies: dict[int, Any], depth: int) -> Any:
    if (treatment := _treatment(value.__class__)) is None:
        return value
    if (identity := id(value)) not in copies:
        copies[identity] = value  # This ends the walk of a value that holds itself.
        if isinstance(treatment, _Buffer):
            copies[identity] = treatment.copy(value)
        elif depth and _may_hold_arrays(parts := treatment.parts(value)):
            copied = [_copy(part, copies, depth - 1) for part in parts]
            if any(new is not old for new, old in zip(copied, parts, strict=True)):
                copies[identity] = treatment.refill(value, copied)
    return copies[identity]
