"""Finds the steps that change some Python state, which another thread may be changing too.

A step is blamed if what it is given leads to the state, and the state changes while it runs.
"""

import contextlib
import inspect
import sys
import types
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .builder import package_of
from .closure_scan import Reach
from .dataflow import UNKNOWN, Node, Role, resolve
from .observer import Observer
from .side_effects import Change, Effect, Snapshot

MAX_VISITS = 64
"""How often one step is examined."""

_PASSIVE = (Role.CONSTANT, Role.LOAD, Role.CLOSURE, Role.ATTRIBUTE, Role.DISCARD, Role.RETURN)


class Blame:
    def __init__(self, observer: Observer, suspects: Sequence[Change]) -> None:
        self._observer, self._suspects = observer, suspects
        self._visits: Counter[tuple[int, int]] = Counter()
        self._running: dict[int, list[tuple[Snapshot, Mapping[Any, Any], Node]]] = {}
        """By frame: each object that its step can reach, how that was before, and what to blame."""
        self._blamed: dict[tuple[int, Any], list[Node]] = defaultdict(list)

    def covers(self, change: Change) -> bool:
        return any(suspect.part == change.part for suspect in self._suspects)

    def steps(self, change: Change) -> list[Node]:
        """Those that made a change like this one, in the order in which they ran."""
        return self._blamed.get(change.part, [])

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        if not self._suspects:
            yield
            return
        previous = sys.gettrace()
        sys._getframe().f_trace_opcodes = True  # Python 3.12 needs to be told beforehand.
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(previous)

    def _on_call(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        if self._observer.is_users(frame):
            if not frame.f_code.co_flags & inspect.CO_GENERATOR:
                self._running.pop(id(frame.f_back), None)  # Its own steps will tell.
        else:
            # A library can draw from a global generator unasked. All else it has to be handed.
            package = package_of(frame.f_globals.get("__name__"))
            draws = any(suspect.snapshot.effect is Effect.DRAW for suspect in self._suspects)
            if not draws or package == "timelane" or package in sys.stdlib_module_names:
                return None
        frame.f_trace, frame.f_trace_lines, frame.f_trace_opcodes = self._on_step, False, True
        return self._on_step

    def _on_step(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        for snapshot, before, step in self._running.pop(id(frame), ()):
            for change in snapshot.changes(before):
                self._blamed[change.part].append(step)
        self._visits[site := (id(frame.f_code), frame.f_lasti)] += 1
        if event == "opcode" and self._visits[site] <= MAX_VISITS:
            step, users = self._observer.graph.step_of(frame), self._observer.users_frame(frame)
            if step.role not in _PASSIVE and users is not None:
                reached = {each.snapshot for each in self._suspects if _reaches(step, frame, each)}
                blamed = self._observer.graph.step_of(users)
                self._running[id(frame)] = [(each, each.read(), blamed) for each in reached]
        return self._on_step


def _reaches(step: Node, frame: types.FrameType, suspect: Change) -> bool:
    holder = suspect.snapshot.holder
    if step.role in (Role.STORE, Role.STORE_ATTRIBUTE):
        return suspect.snapshot.effect is Effect.ASSIGNMENT and suspect.is_named_by(step)
    # In `get_generator().normal()`, it is the function that leads to the generator.
    is_method = step.role is Role.CALL and step.operands[0].name in dir(holder)
    through_calls = is_method or (step.role is Role.CALL and step.operands[0].role is Role.CALL)
    inputs = [each for operand in step.operands for each in _inputs(operand, frame, through_calls)]
    # These two lead to NumPy's global generator without holding it.
    values = [
        np.random.rand if value is np.random or value is np.random.seed else value
        for _, value in inputs
    ]
    reach = Reach(values, mentioned=[name for name, _ in inputs], opens_functions=is_method)
    return reach.overlaps(holder) if isinstance(holder, np.ndarray) else id(holder) in reach.objects


def _inputs(node: Node, frame: types.FrameType, through_calls: bool) -> Iterator[tuple[str, Any]]:
    """The variables and attributes that the value of `node` comes from."""
    if node.name is not None:
        yield node.name, resolve(node, frame)
    if node.role is Role.ATTRIBUTE:
        owner = resolve(node.operands[0], frame)
        if owner is not UNKNOWN and isinstance(owner, types.ModuleType):
            return
    if node.role in (Role.ATTRIBUTE, Role.SUBSCRIPT, Role.TUPLE, Role.JOIN) or (
        node.role is Role.CALL and through_calls
    ):
        for operand in node.operands:
            yield from _inputs(operand, frame, through_calls)
