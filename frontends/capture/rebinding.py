"""Binds a global name of the user's to a stand-in, for as long as any capture needs it."""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator
from typing import Any

_lock = threading.Lock()
_users: Counter[tuple[int, str]] = Counter()
_stand_ins: dict[int, object] = {}


def is_stand_in(item: object) -> bool:
    return id(item) in _stand_ins


@contextlib.contextmanager
def rebound(namespace: dict[str, Any], name: str, stand_in: object, real: Any) -> Iterator[None]:
    """`real` is what to put back. It is None for a builtin, which the stand-in only hides."""
    key = id(namespace), name
    with _lock:
        _stand_ins[id(stand_in)] = namespace[name] = stand_in
        _users[key] += 1
    try:
        yield
    finally:
        with _lock:
            _users[key] -= 1
            if not _users[key]:
                del _users[key]
            if key not in _users and namespace.get(name) is stand_in:
                if real is None:
                    del namespace[name]
                else:
                    namespace[name] = real
