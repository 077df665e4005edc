"""All that leans on another project's internals. Each module's `holds` checks its assumptions."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")


def cached_property(compute: Callable[[Any], T]) -> "functools.cached_property[T]":
    """functools' own, but with no lock. In Python 3.11 that is one lock for all instances, so one
    slow instance would hold up the others, and for good in a child that is forked meanwhile.
    """
    cached = functools.cached_property(compute)
    vars(cached)["lock"] = contextlib.nullcontext()
    return cached


def ownership_test(lock: Any) -> Callable[[], bool]:
    """A function that says whether the calling thread holds a `threading.RLock`."""
    test: Callable[[], bool] = lock._is_owned
    return test


def start_without_waiting(thread: threading.Thread) -> None:
    """`thread.start()`, but return before the thread has run. The collector may run finalizers on
    a thread as it starts, and those may need a lock that its starter holds.
    """
    thread._started.wait = bool  # type: ignore[attr-defined]
    thread.start()


def _starts_without_waiting() -> bool:
    thread = threading.Thread(target=int)
    waits: list[None] = []
    thread._started.wait = lambda: waits.append(None)  # type: ignore[attr-defined]
    thread.start()
    return bool(waits)


ARRAY_DATA_OFFSET = object.__basicsize__
"""NumPy's C ABI puts the address of the elements first in an array."""


def _array_layout_holds() -> bool:
    array = np.arange(3)[1:]
    return ctypes.c_size_t.from_address(id(array) + ARRAY_DATA_OFFSET).value == array.ctypes.data


def holds() -> bool:
    """Whether Python's threads are as this module takes them to be."""
    from concurrent.futures import ThreadPoolExecutor

    lock = threading.RLock()
    is_owned = ownership_test(lock)
    with lock, ThreadPoolExecutor(1) as other:
        return is_owned() and not other.submit(is_owned).result() and _starts_without_waiting()


# Kernels would read wild addresses, so this one is not left to the tests.
if not _array_layout_holds():
    raise ImportError(f"Timelane does not know the layout of arrays in NumPy {np.__version__}")
