"""Finds the user's code and objects that a function can get at, without running any of it."""

import argparse
import contextlib
import contextvars
import functools
import gc
import sys
import threading
import types
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from .builder import LIBRARIES, package_of

MAX_OBJECTS = 50_000
MAX_ITEMS = 4096
"""How many items of one container are looked at."""
MAX_LIBRARY_DEPTH = 3
"""How far into a library's object the search goes. A distribution holds its generator two deep."""

ATOMS = frozenset((type(None), bool, int, float, complex, str, bytes))
CONTAINERS = (list, tuple, dict, set, frozenset, deque)
_RECORDS = (types.SimpleNamespace, argparse.Namespace, threading.local)
"""Library classes whose attributes are the user's own."""
MEMOISER: Any = type(functools.cache(len))
_REFLECTION = frozenset(("getattr", "vars", "__dict__", "attrgetter"))


def is_library(package: str) -> bool:
    return package in LIBRARIES or package in sys.stdlib_module_names


@dataclass(eq=False)
class Reached:
    item: Any
    depth: int
    """How many of a library's objects lie on the way to it."""
    names: set[str] = field(default_factory=set)
    """The variables and attributes that hold it, or a container that it is in."""


class Reach:
    """An attribute of the user's is followed only if some function on the way mentions its name."""

    def __init__(
        self,
        root: object,
        is_users: Callable[[str], bool] = lambda package: not is_library(package),
        mentioned: Iterable[str] = (),
        opens_functions: bool = True,
    ) -> None:
        self.functions: list[types.FunctionType] = []
        self.objects: dict[int, Reached] = {}
        self.globals: dict[int, dict[str, Any]] = {}
        """The namespaces of the functions, by id."""
        self._is_users, self._opens_functions = is_users, opens_functions
        self._mentioned = {"__call__", "__wrapped__", *mentioned}
        self._unmentioned: dict[str, list[Any]] = defaultdict(list)
        self._queue: deque[tuple[str, Any, int]] = deque([("", root, 0)])
        self._search()

    def add_code(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        """Take in a function that turned out to run."""
        self._open_code(code, namespace)
        self._search()

    def add_package(self, package: str) -> None:
        """Go through the objects of a package that now counts as the user's."""
        for reached in list(self.objects.values()):
            if _package_of_object(reached.item) == package:
                reached.depth = MAX_LIBRARY_DEPTH + 1  # So that it is met as if for the first time.
                self._queue += [(name, reached.item, 0) for name in reached.names]
        self._search()

    def is_users(self, item: object) -> bool:
        return issubclass(type(item), _RECORDS) or self._is_users(_package_of_object(item))

    def overlaps(self, array: Any) -> bool:
        """Whether `array` may share memory with one that was reached."""
        items = (each.item for each in self.objects.values())
        arrays = (item for item in items if issubclass(type(item), np.ndarray))
        return any(np.may_share_memory(array, each) for each in arrays)

    def _search(self) -> None:
        while self._queue and len(self.objects) < MAX_OBJECTS:
            name, item, depth = self._queue.popleft()
            known = self.objects.get(id(item))
            if known is None or depth < known.depth:
                known = self.objects[id(item)] = Reached(item, depth)
                self._open(name, item, depth)
            elif name not in known.names and issubclass(type(item), CONTAINERS):
                self._open(name, item, depth)
            if depth == known.depth:
                known.names.add(name)

    def _follow(self, named: Iterable[tuple[str, Any]], depth: int) -> None:
        self._queue += [(name, item, depth) for name, item in named if type(item) not in ATOMS]

    def _open(self, name: str, item: Any, depth: int) -> None:
        kind = type(item)
        self._follow(((name, part) for part in _parts(item)), depth)
        if kind is types.FunctionType:
            self._open_function(item)
        elif self.is_users(item):
            is_class = issubclass(kind, type)
            for owner in item.__mro__[1:] if is_class else kind.__mro__:
                self._follow([("", owner)] if self.is_users(owner) else [], 0)
            self._offer(attributes(item))
        elif depth < MAX_LIBRARY_DEPTH and not _is_opaque(item):
            self._follow(((name, each) for each in attributes(item).values()), depth + 1)

    def _open_function(self, function: types.FunctionType) -> None:
        self._offer(vars(function))
        if not self._opens_functions or not self.is_users(function):
            return
        self.functions.append(function)
        code = function.__code__
        self._open_code(code, function.__globals__)
        self._follow(zip(code.co_freevars, function.__closure__ or (), strict=True), 0)
        parameters = reversed(code.co_varnames[: code.co_argcount])
        self._follow(zip(parameters, reversed(function.__defaults__ or ()), strict=False), 0)
        self._follow((function.__kwdefaults__ or {}).items(), 0)

    def _open_code(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        names = names_in(code)
        self.globals[id(namespace)] = namespace
        self._mentioned.update(names)
        for name in names if self._mentioned.isdisjoint(_REFLECTION) else list(self._unmentioned):
            self._follow(((name, each) for each in self._unmentioned.pop(name, ())), 0)
        self._follow(((name, namespace[name]) for name in names if name in namespace), 0)
        # The function may import these itself.
        self._follow(((name, sys.modules.get(name)) for name in names), 0)

    def _offer(self, offered: Mapping[str, Any]) -> None:
        reflects = not self._mentioned.isdisjoint(_REFLECTION)
        for name, item in offered.items():
            # Python calls special methods without naming them.
            is_special = name.startswith("__") and type(item) is types.FunctionType
            if name in self._mentioned or is_special or (reflects and not name.startswith("__")):
                self._follow([(name, item)], 0)
            else:
                self._unmentioned[name].append(item)


def _package_of_object(item: Any) -> str:
    kind = type(item)
    if kind is types.FunctionType:
        return package_of(item.__globals__.get("__name__"))
    if issubclass(kind, types.ModuleType):
        return package_of(vars(item).get("__name__"))
    return package_of(getattr(item if issubclass(kind, type) else kind, "__module__", "builtins"))


def _is_opaque(item: Any) -> bool:
    return issubclass(type(item), type | types.ModuleType) or _package_of_object(item) == "timelane"


def _parts(item: Any) -> Iterable[Any]:
    """What one of Python's own containers or wrappers holds."""
    kind = type(item)
    if issubclass(kind, dict):
        return *islice(dict.keys(item), MAX_ITEMS), *islice(dict.values(item), MAX_ITEMS)
    for container in CONTAINERS:
        if issubclass(kind, container):
            return tuple(islice(container.__iter__(item), MAX_ITEMS))
    if kind in (types.MethodType, types.BuiltinMethodType):
        return item.__self__, getattr(item, "__func__", None)
    if kind in (staticmethod, classmethod):
        return (item.__func__,)
    if kind is property:
        return item.fget, item.fset
    if kind is functools.cached_property:  # noqa: TID251
        return (item.func,)
    if kind is MEMOISER:
        return gc.get_referents(item)
    if kind is functools.partial:
        return item.func, item.args, *item.keywords.values()
    if kind is contextvars.ContextVar:
        with contextlib.suppress(LookupError):
            return (item.get(),)
    if kind is types.CellType:
        with contextlib.suppress(ValueError):  # It is not assigned yet.
            return (item.cell_contents,)
    return ()


def attributes(item: Any) -> dict[str, Any]:
    """Those in an object's `__dict__` and in its slots."""
    kind, found = type(item), {}
    if issubclass(kind, type | threading.local):
        found.update(vars(item))
    elif kind.__dictoffset__:
        with contextlib.suppress(AttributeError):  # A native class may keep its dict to itself.
            found.update(object.__getattribute__(item, "__dict__"))
    for owner in (owner for owner in kind.__mro__ if "__slots__" in vars(owner)):
        for name, slot in vars(owner).items():
            if type(slot) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):
                    found[name] = slot.__get__(item)
    return {name: each for name, each in found.items() if type(name) is str}


def names_in(code: types.CodeType) -> list[str]:
    """The globals and attributes that `code` mentions, in the functions within it too."""
    return [name for each in _codes(code) for name in each.co_names]


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _codes(inner)
