"""Finds the user's code and objects that a function can get at, without running any of it."""

import contextlib
import dis
import functools
import sys
import types
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from .builder import LIBRARIES

MAX_OBJECTS = 5000
MAX_ITEMS = 256
"""How many items of one container are looked at."""


class Reach:
    """An attribute is followed only if some function on the way mentions its name."""

    def __init__(self, root: object) -> None:
        self.functions: list[types.FunctionType] = []
        self.objects: dict[int, tuple[Any, set[str]]] = {}
        """By id: each object, and the names that lead to it."""
        self._mentioned = {"__call__", "__wrapped__"}
        self._unmentioned: dict[str, list[Any]] = defaultdict(list)
        self._queue: deque[tuple[str, Any]] = deque([("", root)])
        while self._queue and len(self.objects) < MAX_OBJECTS:
            name, item = self._queue.popleft()
            if id(item) not in self.objects:
                self.objects[id(item)] = (item, set())
                self._open(name, item)
            self.objects[id(item)][1].add(name)

    def instructions(self) -> Iterator[tuple[str, list[dis.Instruction]]]:
        """The file and the instructions of each function, and of those defined within it."""
        for code in (code for each in self.functions for code in _codes(each.__code__)):
            yield code.co_filename, list(dis.get_instructions(code))

    def _open(self, name: str, item: Any) -> None:
        kind = type(item)
        if kind is types.FunctionType:
            self._open_function(item)
        elif kind in (types.MethodType, types.BuiltinMethodType):
            self._queue += [(name, item.__self__), (name, getattr(item, "__func__", None))]
        elif kind in (staticmethod, classmethod, property):
            self._queue.append((name, item.fget if kind is property else item.__func__))
        elif kind is functools.partial:
            self._queue += [(name, item.func), (name, item.args), *item.keywords.items()]
        elif kind in (list, tuple, dict):
            items = item.values() if kind is dict else item
            self._queue += [(name, each) for each in tuple(islice(items, MAX_ITEMS))]
        elif kind is types.ModuleType:
            self._offer({} if _is_library(item.__name__) else vars(item))
        elif (
            kind is types.SimpleNamespace
            or issubclass(kind, type)
            or not _is_library(kind.__module__)
        ):
            for owner in item.__mro__ if issubclass(kind, type) else kind.__mro__:
                self._offer({} if _is_library(owner.__module__) else vars(owner))
            if kind.__dictoffset__ and not issubclass(kind, type):
                self._offer(object.__getattribute__(item, "__dict__"))

    def _open_function(self, function: types.FunctionType) -> None:
        self._offer(vars(function))
        if _is_library(function.__globals__.get("__name__")):
            return
        self.functions.append(function)
        code = function.__code__
        for name in names_in(function):
            self._mentioned.add(name)
            self._queue += [(name, each) for each in self._unmentioned.pop(name, ())]
            if name in function.__globals__:
                self._queue.append((name, function.__globals__[name]))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It is not assigned yet.
                self._queue.append((name, cell.cell_contents))
        parameters = reversed(code.co_varnames[: code.co_argcount])
        self._queue += zip(parameters, reversed(function.__defaults__ or ()), strict=False)
        self._queue += (function.__kwdefaults__ or {}).items()

    def _offer(self, attributes: Mapping[str, Any]) -> None:
        for name, item in list(attributes.items()):
            if name in self._mentioned:
                self._queue.append((name, item))
            else:
                self._unmentioned[name].append(item)


def names_in(function: types.FunctionType) -> list[str]:
    """The globals and attributes that `function` mentions."""
    return [name for code in _codes(function.__code__) for name in code.co_names]


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _codes(inner)


def _is_library(module: object) -> bool:
    top = str(module).partition(".")[0]
    return top in LIBRARIES or top in sys.stdlib_module_names
