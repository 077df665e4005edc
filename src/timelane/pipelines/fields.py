"""`take=` and `into=`, and how the result of a batch is cut into one for each member."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

from ..errors import InputError
from ..support.nests import refill_tuple

Names = str | Sequence[str]


def checked_names(option: str, names: Names | None) -> str | tuple[str, ...] | None:
    if names is None or isinstance(names, str):
        return names
    is_list = isinstance(names, tuple | list) and all(isinstance(each, str) for each in names)
    if not is_list or not names:
        raise InputError(f"{option}= takes a field's name, or a list of names, but got {names!r}")
    if option == "into" and len(set(names)) < len(names):
        raise InputError(f"into= names a field twice: {list(names)}")
    return tuple(names)


def names_of(value: Any) -> Sequence[str]:
    """Those of a named tuple's parts, or of a module's outputs."""
    return getattr(value, "_fields", ()) if isinstance(value, tuple) else ()


def check_positions(names: Sequence[str], receivers: Sequence[str], what: str) -> None:
    """Refuse to pass values by position where their names say otherwise."""
    for name, receiver in zip(names, receivers, strict=False):
        if name != receiver and name in receivers:
            raise InputError(
                f"by position, {name!r} would go to the {what} {receiver!r}, as {list(names)} are "
                f"not the names {list(receivers)}; rename them, or give a plain tuple or a dict"
            )


@dataclass(frozen=True)
class Fields:
    """What a stage reads of an item, and where its result goes. A list is a batch of items.

    Its methods may run users' code, so they are not for a step.
    """

    take: tuple[str, ...] | None = None
    into: str | tuple[str, ...] | None = None

    def arguments(self, item: Any) -> tuple[Any, ...]:
        if self.take is None:
            return (item,)
        if isinstance(item, list):
            return tuple([_field(member, name) for member in item] for name in self.take)
        return tuple(_field(item, name) for name in self.take)

    def merged(self, item: Any, result: Any) -> Any:
        """What goes on. The item itself is left as it is."""
        if self.into is None:
            return result
        if not isinstance(item, list):
            return self.added(item, result)
        results = split(result, len(item))
        if error := next((each for each in results if isinstance(each, Exception)), None):
            raise error
        return [*map(self.added, item, results)]

    def added(self, item: Any, result: Any) -> Any:
        """The same, for what is no batch."""
        if self.into is None:
            return result
        if not hasattr(item, "keys"):
            raise InputError(f"into= adds to a dict, but the item is a {type(item).__name__}")
        if isinstance(self.into, str):
            return {**item, self.into: result}
        return {**item, **dict(zip(self.into, _unpacked(result, self.into), strict=True))}


def _field(item: Any, name: str) -> Any:
    if not hasattr(item, "keys"):
        raise InputError(f"take= reads a dict, but the item is a {type(item).__name__}")
    if name not in (names := item.keys()):
        raise InputError(f"take= names the field {name!r}, but the item has only {list(names)}")
    return item[name]


def _unpacked(result: Any, into: tuple[str, ...]) -> list[Any]:
    """One value for each name: by name if the result has them all, and else by position."""
    named = _named_parts(result)
    if named is not None and set(into) <= set(named):
        return [named[name] for name in into]
    if isinstance(result, Mapping):
        raise InputError(f"into= names {list(into)}, but the result has {list(result)}")
    check_positions(names_of(result), into, "field")
    return _listed(result, len(into), "name of into=")


def split(result: Any, count: int) -> list[Any]:
    """A dict, a named tuple or a module's outputs hold columns, and so each part is cut."""
    if not (named := _named_parts(result)):
        return _listed(result, count, "member of the batch")
    columns = (_listed(part, count, f"member in {name!r}") for name, part in named.items())
    rows = zip(*columns, strict=True)
    if isinstance(result, Mapping):
        return [dict(zip(named, row, strict=True)) for row in rows]
    return [refill_tuple(result, row) for row in rows]


def _named_parts(result: Any) -> Mapping[str, Any] | None:
    if isinstance(result, Mapping):
        return result
    return dict(zip(names, result, strict=True)) if (names := names_of(result)) else None


def _listed(result: Any, count: int, what: str) -> list[Any]:
    # Iterating over these would give letters, names or columns, or no certain order.
    is_misleading = isinstance(result, str | bytes | Set | Mapping) or hasattr(result, "columns")
    if is_misleading or not isinstance(result, Iterable) or getattr(result, "ndim", 1) == 0:
        raise InputError(
            f"expected a list or an array with a value for each {what}, "
            f"but got a {type(result).__name__}"
        )
    if len(values := list(result)) != count:
        raise InputError(f"expected {count} values, one for each {what}, but got {len(values)}")
    return values
