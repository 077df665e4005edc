"""Watches the user's Python while it is traced, through the profiling hook of this thread alone."""

import contextlib
import inspect
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...errors import CompileError
from ...scheduler.ir.dims import Dim
from ...scheduler.ir.program import Array, Op
from ...support.parameter_files import is_parameter
from . import nondeterminism
from .builder import package_of
from .closure_scan import MEMOISER, Reach, is_library
from .dataflow import Node, Role, resolve
from .nondeterminism import BUILTIN_NAMES, GLOBAL_GENERATORS, Source, of_builtin
from .rebinding import rebound
from .side_effects import Change, Snapshots
from .taint import TaintGraph
from .traced import Traced
from .tracer import is_traced
from .type_tests import STAND_INS

MAX_VISITS = 16
"""How often one call site is examined. After that a Python loop costs little more to watch."""

_INSTALLED = ("site-packages", "dist-packages")


@dataclass
class Findings:
    """What one run did besides emitting ops."""

    sources: list[tuple[Source, Node]] = field(default_factory=list)
    emitters: dict[Op, Node] = field(default_factory=dict)
    refusals: list[CompileError] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    body_changes: list[tuple[Change, Node]] = field(default_factory=list)
    """Those that a branch or a loop body made, with the call that traced it."""
    late_changes: list[tuple[Change, Node]] = field(default_factory=list)
    """Those made to what a host function uses, after the `host_call` that goes with each."""
    stale_reads: list[Node] = field(default_factory=list)
    """Of plain arrays, after a write that only their traced forms took."""


class Observer:
    """An installed package counts as the user's code once it computes with a traced value."""

    def __init__(self, functions: Sequence[Callable[..., Any]]) -> None:
        self.found = Findings()
        self.graph = TaintGraph()
        self._packages: dict[str, bool] = {}
        self.reach = Reach([*functions, *GLOBAL_GENERATORS], self._is_users_package)
        self.snapshots = Snapshots(self.reach)
        self._handlers: dict[int, tuple[types.CodeType, Callable[..., None] | None]] = {}
        """By the id of a code object: what to do when it is called or returns."""
        self._users_code: set[int] = set()
        self._visits: dict[tuple[int, ...], int] = {}
        self._hashed: dict[tuple[int, Dim | None], list[Node]] = {}
        self._mentions: set[str] = set()
        """The names in all the code that ran, but for Timelane's own."""
        self._errors = np.geterr()
        self._undo = contextlib.ExitStack()
        self._top: types.FrameType | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._top = sys._getframe(2)
        previous: Any = sys.getprofile()
        try:
            with self._undo:
                sys.setprofile(self._on_event)
                try:
                    yield
                finally:
                    _resume_profiler(previous)
        finally:
            self._top = None
            self._finish()

    def _finish(self) -> None:
        found = self.found
        for (_, size), steps in self._hashed.items():
            # A table that is looked in and then added to is a cache, and a miss does no harm.
            if size is None or all(step.role is not Role.STORE_SUBSCRIPT for step in steps):
                found.sources += [(Source.HASH, step) for step in steps]
        for memoiser in (each.item for each in self.reach.objects.values()):
            if type(memoiser) is MEMOISER and _holds_traced(memoiser):
                memoiser.cache_clear()
        found.changes = list(filter(self._may_be_ours, self.snapshots.changes()))

    def _may_be_ours(self, change: Change) -> bool:
        """It was another thread that drew, if no code that ran here can have."""
        holder = change.snapshot.holder
        if any(holder is each for each in GLOBAL_GENERATORS) and not any(change.names):
            return not self._mentions.isdisjoint(name for name in dir(holder) if name[0] != "_")
        return True

    def _is_users_package(self, package: str) -> bool:
        if package not in self._packages:
            module = sys.modules.get(package)
            place = str(getattr(module, "__file__", None) or getattr(module, "__path__", ""))
            is_installed = any(folder in place for folder in _INSTALLED)
            self._packages[package] = not is_library(package) and not is_installed
        return self._packages[package]

    def frames(self, frame: types.FrameType | None) -> Iterator[tuple[types.FrameType, str]]:
        """From `frame` out to the start of the trace, each with its package."""
        while frame is not None and frame is not self._top:
            yield frame, _package(frame)
            frame = frame.f_back

    def users_frame(self, frame: types.FrameType | None) -> types.FrameType | None:
        while frame is not None and frame is not self._top:
            if id(frame.f_code) in self._users_code:
                return frame
            frame = frame.f_back
        return None

    def _on_event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        if event == "c_call":
            if argument.__name__ in BUILTIN_NAMES:
                self._add_source(of_builtin(argument, frame, self.graph.step_of), frame)
        elif event in ("call", "return"):
            known = self._handlers.get(id(frame.f_code)) or self._classify(frame)
            if known[1] is not None:
                known[1](frame, event)

    def _classify(self, frame: types.FrameType) -> tuple[Any, Callable[..., None] | None]:
        code, package = frame.f_code, _package(frame)
        handler: Callable[..., None] | None = None
        if package != "timelane":
            self._mentions.update(code.co_names)
        if self._is_users_package(package):
            handler = self._on_users_code
            self._users_code.add(id(code))
            self.reach.add_code(code, frame.f_globals)
            self.snapshots.extend()
            self._hide_builtins(frame)
        elif not is_library(package):
            handler = self._on_installed_code
        elif nondeterminism.may_be_source(frame):
            handler = self._on_library_code
        self._handlers[id(code)] = code, handler
        return code, handler

    def _hide_builtins(self, frame: types.FrameType) -> None:
        is_function = frame.f_code.co_flags & inspect.CO_OPTIMIZED
        for name in STAND_INS.keys() & frame.f_code.co_names if is_function else ():
            if frame.f_globals.get(name, STAND_INS[name]) is STAND_INS[name]:
                self._undo.enter_context(rebound(frame.f_globals, name, STAND_INS[name], None))

    def _is_fresh(self, *site: int) -> bool:
        count = self._visits[site] = self._visits.get(site, 0) + 1
        return count <= MAX_VISITS

    def _on_users_code(self, frame: types.FrameType, event: str) -> None:
        if event == "call":
            caller = self.users_frame(frame.f_back)
            site = (id(caller.f_code), caller.f_lasti) if caller else ()
            if self._is_fresh(id(frame.f_code), *site):
                self.graph.enter(frame, caller)
        elif self._is_fresh(id(frame.f_code), frame.f_lasti):
            self.graph.leave(frame)
            for node in self.graph.flow_of(frame.f_code).nodes:
                if nondeterminism.is_native_clock(node, frame, self.reach.is_users):
                    self.found.sources.append((Source.CLOCK, node))

    def _on_installed_code(self, frame: types.FrameType, event: str) -> None:
        if event != "call" or not self._is_fresh(id(frame.f_code)):
            return
        caller = self.users_frame(frame.f_back)
        if caller is not None:
            is_given_traced = any(map(is_traced, list(frame.f_locals.values())))
            if not is_given_traced or self.graph.is_dropped(self.graph.step_of(caller)):
                return
        self._packages[_package(frame)] = True
        self.reach.add_package(_package(frame))
        self._handlers = {
            key: known
            for key, known in self._handlers.items()
            if known[1] != self._on_installed_code
        }
        self._on_event(frame, event, None)

    def _on_library_code(self, frame: types.FrameType, event: str) -> None:
        if event == "call":
            self._add_source(nondeterminism.of_function(frame), frame)

    def _add_source(self, source: Source | None, frame: types.FrameType) -> None:
        """Blame the nearest line of the user's, unless it is Timelane that asked."""
        for each, package in self.frames(frame):
            if source is None or package == "timelane":
                return
            if self._is_users_package(package):
                if source is Source.CLOCK and each is not frame:
                    source = Source.DOUBTFUL
                if self._is_fresh(id(each.f_code), each.f_lasti, id(source)):
                    self.found.sources.append((source, self.graph.step_of(each)))
                return

    # What tracers and the builder report. See `builder.Listener`.

    def is_users(self, frame: types.FrameType) -> bool:
        return self._is_users_package(_package(frame))

    def is_outside(self, array: Array) -> bool:
        return is_parameter(array) or self.reach.overlaps(array)

    def is_formatting(self, frame: types.FrameType) -> bool:
        step = self.graph.step_of(frame)
        if step.role is not Role.REMAINDER:
            return False
        return isinstance(resolve(step.operands[0], frame), str)

    def note_op(self, op: Op) -> None:
        if (frame := self.users_frame(sys._getframe())) is not None:
            self.found.emitters[op] = self.graph.step_of(frame)

    def note_refusal(self, error: CompileError) -> None:
        self.found.refusals.append(error)

    def note_text(self, asker: types.FrameType) -> None:
        self._add_source(Source.TEXT, asker)

    def note_hash(self, size: Dim | None, asker: types.FrameType) -> None:
        if _package(asker) == "timelane" or (frame := self.users_frame(asker)) is None:
            return
        step = self.graph.step_of(frame)
        if step.role is not Role.CALL or type(resolve(step.operands[0], frame)) is not MEMOISER:
            self._hashed.setdefault((id(frame.f_code), size), []).append(step)

    def note_write(self, plain: Array) -> None:
        for frame, package in self.frames(sys._getframe()):
            if self._is_users_package(package):
                self.found.stale_reads += self._later_reads(frame, plain)

    def _later_reads(self, frame: types.FrameType, plain: Array) -> list[Node]:
        nodes = self.graph.flow_of(frame.f_code).nodes
        later = nodes[nodes.index(self.graph.step_of(frame)) :]
        assigned = {node.name for node in later if node.role in (Role.STORE, Role.STORE_ATTRIBUTE)}
        reads = (node for node in later if node.role in (Role.LOAD, Role.ATTRIBUTE))
        return [
            node
            for node in reads
            if node.name not in assigned
            and isinstance(held := resolve(node, frame), np.ndarray)
            and np.may_share_memory(held, plain)
        ]

    def raises_float_errors(self) -> bool:
        return any(mode == "raise" for _, mode in np.geterr().items() - self._errors.items())

    def note_host_call(self, fn: Callable[..., Any]) -> None:
        self._undo.enter_context(self._changes_to(fn, self.found.late_changes))

    def watching_body(self, body: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
        return self._changes_to([body, *GLOBAL_GENERATORS], self.found.body_changes)

    @contextlib.contextmanager
    def _changes_to(self, root: object, found: list[tuple[Change, Node]]) -> Iterator[None]:
        """Adds what the block changes within reach of `root`, with the user's present step."""
        caller = self.users_frame(sys._getframe())
        step = None if caller is None else self.graph.step_of(caller)
        snapshots = Snapshots(Reach(root, self._is_users_package))
        yield
        if step is not None:
            found += [(change, step) for change in filter(self._may_be_ours, snapshots.changes())]


def _package(frame: types.FrameType) -> str:
    return package_of(frame.f_globals.get("__name__"))


def _holds_traced(memoiser: object) -> bool:
    reached = Reach(memoiser, opens_functions=False).objects.values()
    return any(isinstance(each.item, Traced) for each in reached)


def _resume_profiler(profiler: Any) -> None:
    """Before Python 3.12, cProfile sets a hook that only it can set again."""
    if profiler is None or callable(profiler):
        sys.setprofile(profiler)
    else:
        sys.setprofile(None)
        getattr(profiler, "enable", bool)()
