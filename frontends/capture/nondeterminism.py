"""Recognises the calls whose results differ from one run of a function to the next."""

import datetime
import enum
import os
import random
import time
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from .builder import package_of
from .closure_scan import is_library
from .dataflow import UNKNOWN, Node, Role, resolve


class Source(enum.Enum):
    """A kind of value that holds for this run alone."""

    RANDOM = enum.auto()
    CLOCK = enum.auto()
    DOUBTFUL = enum.auto()
    """A library read a clock or the system's entropy, most likely for its own purposes."""
    HASH = enum.auto()
    """Of a size that varies."""
    TEXT = enum.auto()
    """Of a traced value."""


_TIMERS = ("time", "monotonic", "perf_counter", "process_time", "thread_time", "clock_gettime")
_CLOCKS = (*_TIMERS, *(f"{name}_ns" for name in _TIMERS))
_CALENDARS = ("localtime", "gmtime", "ctime", "asctime", "strftime")
"""These read the clock unless they are given a time."""
_PRESENT = ("now", "utcnow", "today")
_ENTROPY = ("urandom", "getrandom")
_FOREIGN_DRAWS = ("rand", "randn", "randint", "randperm", "normal", "bernoulli", "multinomial")
"""Those of a library such as PyTorch, whose generator cannot be watched."""
_UUIDS = ("uuid1", "uuid6", "uuid7", "uuid8")

BUILTIN_NAMES = frozenset((*_CLOCKS, *_CALENDARS, *_PRESENT, *_ENTROPY, *_FOREIGN_DRAWS, "times"))
GLOBAL_GENERATORS: tuple[Any, ...] = tuple(
    draw.__self__  # type: ignore[attr-defined]
    for draw in (np.random.rand, random.random)
)

StepOf = Callable[[types.FrameType], Node]


def of_builtin(builtin: Any, frame: types.FrameType, step_of: StepOf) -> Source | None:
    """What `frame` gets by calling `builtin`, whose name is among `BUILTIN_NAMES`."""
    name, owner = builtin.__name__, builtin.__self__
    if owner is time and name in _CALENDARS:
        is_given = len(step_of(frame).operands) > 1 + (name == "strftime")
        return Source.DOUBTFUL if is_given else Source.CLOCK
    is_date = isinstance(owner, type) and issubclass(owner, datetime.date)
    if owner is time or builtin is os.times or (is_date and name in _PRESENT):
        return Source.CLOCK
    if name in _ENTROPY:
        return _use_of_entropy(frame, step_of)
    is_foreign = builtin.__module__ is not None and not is_library(package_of(builtin.__module__))
    return Source.DOUBTFUL if is_foreign and name in _FOREIGN_DRAWS else None


def _use_of_entropy(frame: types.FrameType, step_of: StepOf) -> Source | None:
    """NumPy fetches entropy for a seeded `RandomState` too, and for a copy, and then drops it."""
    while frame.f_back and frame.f_globals.get("__name__") == "random":
        frame = frame.f_back
    if frame.f_globals.get("__name__") == "numpy.random._pickle":
        return None
    call = step_of(frame)
    if call.role is Role.CALL and len(call.operands) > 1:
        callee, seed = (resolve(operand, frame) for operand in call.operands[:2])
        if callee is np.random.RandomState and seed is not None:
            return Source.DOUBTFUL if seed is UNKNOWN else None
    return Source.RANDOM


def may_be_source(frame: types.FrameType) -> bool:
    """Whether `of_function` needs to see the calls of the library function in `frame`."""
    module, name = frame.f_globals.get("__name__"), frame.f_code.co_name
    return (module, name) == ("random", "seed") or (module == "uuid" and name in _UUIDS)


def of_function(frame: types.FrameType) -> Source | None:
    """`random.seed` takes its entropy natively, if its argument `a` is None."""
    is_seeded = frame.f_code.co_name == "seed" and frame.f_locals.get("a") is not None
    return None if is_seeded else Source.RANDOM


def is_native_clock(node: Node, frame: types.FrameType, is_users: Callable[[Any], bool]) -> bool:
    """Such as `np.datetime64("now")` and `pd.Timestamp.now()`, which no hook is told of."""
    if node.role is not Role.CALL:
        return False
    callee, *arguments = node.operands
    by_name = callee.role is Role.ATTRIBUTE and callee.name in _PRESENT
    by_word = any(each.role is Role.CONSTANT and each.argument in _PRESENT for each in arguments)
    if not (by_name or by_word):
        return False
    kind = resolve(callee.operands[0] if by_name else callee, frame)
    is_class = issubclass(type(kind), type) and not is_users(kind)
    return is_class and kind not in (datetime.date, datetime.datetime, str)
