"""Loaded machine code, shared among the modules of a process."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence

from .target import Library, Target, host, machine_code

MAX_LOADED = 512
"""How many kernels stay loaded for later modules to share, beyond those that modules hold."""

_loaded: OrderedDict[str, Library] = OrderedDict()
_loaded_lock = threading.Lock()


def load(
    key: str,
    write: Callable[[Target], str],
    exports: Sequence[str],
    imports: Sequence[Library] = (),
) -> Library:
    """The library that `write` makes for this CPU. `key` must determine what that is."""
    with _loaded_lock:
        library = _loaded.pop(key, None)
    if library is None:
        library = Library(machine_code(write(host()), host()), exports, imports)
    with _loaded_lock:
        _loaded[key] = library
        evicted = [_loaded.popitem(last=False) for _ in range(len(_loaded) - MAX_LOADED)]
    del evicted
    return library
