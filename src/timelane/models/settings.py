"""Reads a model's settings, so that none is ignored in silence."""

import math
from collections.abc import Container, Mapping
from typing import Any, NoReturn, TypeVar, overload

from .. import CompileError

T = TypeVar("T")


class Settings:
    """A JSON object that remembers which of its settings have been read.

    A setting whose value is null counts as absent. `place` names the object in errors.
    """

    def __init__(self, values: Mapping[str, Any], place: str) -> None:
        self.values = {name: value for name, value in values.items() if value is not None}
        self.place = place
        self._read: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def __bool__(self) -> bool:
        return bool(self.values)

    def take(self, name: str) -> Any:
        """The value, of any type, or None. The caller now answers for it."""
        self._read.add(name)
        return self.values.get(name)

    @overload
    def get(self, name: str, kind: type[T]) -> T | None: ...
    @overload
    def get(self, name: str, kind: type[T], default: T) -> T: ...
    def get(self, name: str, kind: type[Any], default: Any = None) -> Any:
        if (value := self.take(name)) is None:
            return default
        is_whole = type(value) is int or (type(value) is float and value.is_integer())
        if kind in (int, float) and is_whole:
            return kind(value)
        if type(value) is not kind:
            raise self.refusal(name, f"must be of type {kind.__name__}")
        return value

    def size(self, name: str) -> int | None:
        if (value := self.get(name, int)) is not None and value < 1:
            raise self.refusal(name, "must be at least 1")
        return value

    def count(self, name: str) -> int:
        """A size that must be given."""
        return self.size(name) or self._missing(name)

    def positive(self, name: str, default: float | None = None) -> float:
        if (value := self.get(name, float)) is not None and not 0 < value < math.inf:
            raise self.refusal(name, "must be above 0")
        return value or default or self._missing(name)

    def _missing(self, name: str) -> NoReturn:
        raise CompileError(f"{self.place} lacks the setting {name}")

    def section(self, name: str) -> "Settings":
        return Settings(self.get(name, dict, {}), f"{name} in {self.place}")

    def require(self, name: str, *supported: object) -> None:
        """Refuse the setting unless it is absent or has one of these values."""
        if self.take(name) not in (None, *supported):
            raise self.refusal(name, f"is supported only as {' or '.join(map(repr, supported))}")

    def refuse_unread(self, no_effect: Container[str] = ()) -> None:
        """Refuse all that is not read, not switched off, and not known to change no answer."""
        for name, value in self.values.items():
            is_off = value is False or value in ("", [], {})
            if not (name in self._read or name in no_effect or is_off):
                raise self.refusal(name)

    def refusal(self, name: str, problem: str = "is not supported") -> CompileError:
        return CompileError(
            f"{self.place} sets {name} to {self.values.get(name)!r:.80}, which {problem}. "
            "To load the model without that setting, remove it from a copy of the model's folder"
        )
