"""Stand-ins for `type`, `isinstance`, `hasattr`, `getattr` and `len`, which answer for a traced
value as for what it stands for. For anything else they are the builtins.
"""

import types
from collections.abc import Callable
from typing import Any

from .traced import Traced
from .tracer import Tracer


def _asking(builtin: Callable[[Any, Any], bool]) -> Callable[[Any, Any], bool]:
    def stand_in(item: Any, asked: Any, /) -> bool:
        if not issubclass(type(item), Traced):
            return builtin(item, asked)
        answer: bool = item.ask(lambda example: builtin(example, asked))
        return answer

    return stand_in


_hasattr = _asking(hasattr)


def _getattr(item: Any, name: str, /, *default: Any) -> Any:
    if default and issubclass(type(item), Traced) and not _hasattr(item, name):
        return default[0]
    return getattr(item, name, *default)


def _len(item: Any, /) -> Any:
    """Python's own can give nothing but an int, and so no size that varies."""
    return item.shape[0] if type(item) is Tracer and item.ndim else len(item)


class _Type:
    """`type` is also a class, which code may test for, derive from or name in an annotation."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and issubclass(type(args[0]), Traced):
            return args[0].ask(type)
        found = type(*args, **kwargs)
        return self if found is type else found

    def __getattribute__(self, name: str) -> Any:
        return (lambda bases: (type,)) if name == "__mro_entries__" else getattr(type, name)

    def __instancecheck__(self, item: object) -> bool:
        return isinstance(item, type)

    def __subclasscheck__(self, kind: Any) -> bool:
        return kind is self or issubclass(kind, type)

    def __eq__(self, other: object) -> bool:
        return other is self or other is type

    def __hash__(self) -> int:
        return hash(type)

    def __getitem__(self, item: Any) -> Any:
        return types.GenericAlias(type, item)

    def __or__(self, other: Any) -> Any:
        return type | other

    __ror__ = __or__

    def __repr__(self) -> str:
        return repr(type)


STAND_INS: dict[str, object] = {
    "type": _Type(),
    "isinstance": _asking(isinstance),
    "hasattr": _hasattr,
    "getattr": _getattr,
    "len": _len,
}
