"""Refuses a function whose module would not do what the function does.

Python runs only while a function is traced. That is wrong if it draws random numbers, reads a
clock, or changes something that the next call would see. Filling a cache looks just the same, so a
function that is suspect is traced again: by then a cache is full.
"""

import contextlib
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

from ...errors import CompileError
from ...scheduler.ir.ops import SOURCES, VIEWS
from ...scheduler.ir.program import Block, Program, Value, walk
from ...support.parameter_files import is_parameter
from .blame import Blame
from .builder import Capture, package_of
from .dataflow import Node
from .liveness import ancestors, constant_value, first_difference, live_ops
from .nondeterminism import Source
from .observer import Observer
from .side_effects import Change, Effect
from .tracer import Size, Tracer
from .trees import leaves, rebuild

MAX_REPEATS, MAX_UNROLLED_OPS = 500, 2000
"""A loop counts as unrolled if one line computes this often, in a function of this many ops."""

MAX_RERUNS = 2
"""The second is for what the first trace made, such as a generator in a cache."""

_FETCHES = ("global.load", "host_call", "call")
_VARYING = (Source.RANDOM, Source.CLOCK, Source.DOUBTFUL)
_FROZEN = {
    Source.RANDOM: "these random numbers would be drawn once, now, and every call would use the "
    "same ones. Use `tl.uniform` or `tl.normal`, or pass them as an argument; if they are weights, "
    "draw them beforehand, or from a generator that the function makes with a fixed seed",
    Source.CLOCK: "this clock would be read once, now, and every call would use the same time. "
    "Pass the time as an argument, or read it in a `tl.host_call`; for random numbers, use "
    "`tl.uniform` or `tl.normal`",
    Source.HASH: "this number is known only when the module runs, so Python cannot look it up in "
    "a set or a dict. Use `np.isin`, `np.where` or `tl.cond`, or give a size a fixed value in its "
    "Spec",
    Source.TEXT: "a traced value has no text yet, so this string can be printed or logged, but "
    "cannot decide a result. Use the value itself, with `tl.cond` or `np.where`",
}
_CHANGING = (
    "a module runs no Python, so this would change {} once, now, and not in each call. Keep it in "
    "a `tl.State`, or pass it in and return it"
)
_LOST = (
    "a module runs no Python, so what this stores in {} would be lost. Return it, or keep it in "
    "a `tl.State`; if nothing needs it, leave the line out"
)
_IN_BODY = (
    "a loop body and both arms of a branch are traced once, whichever would run and however often, "
    "so they cannot change {}. Pass it in and return it; for random numbers, use `tl.uniform` or "
    "`tl.normal`"
)
_LATE = (
    "this host call would see {} as the function leaves it, and not as it is here. Pass it to "
    "`tl.host_call` as an argument"
)
_STALE = (
    "this plain array does not see what was written to its `tl.asarray`. Use only the array that "
    "`tl.asarray` returned"
)
_UNSTABLE = (
    "this came out differently when the function was traced again, so it depends on something "
    "that changes between calls, such as random numbers, a clock or a counter. Pass that as an "
    "argument, keep it in a `tl.State`, or use `tl.uniform` or `tl.normal`"
)


def _refusal(place: str, message: str) -> CompileError:
    return CompileError(f"{place}: {message}")


class _Run:
    """One trace of the functions, and what it did."""

    def __init__(self, functions: Sequence[Callable[..., Any]], suspects: Sequence[Change]) -> None:
        self._observer = Observer(functions)
        self.found, self.graph = self._observer.found, self._observer.graph
        self.blame = Blame(self._observer, suspects)
        self.capture = Capture(self._observer)
        self._influential: set[Hashable] | None = None
        self.stored: dict[Change, list[Tracer | Size]] = {}
        """The changes that left traced values outside the function."""
        self.left_arrays = False
        """Whether some of those were made arrays, for which a later run has other ops."""

    def trace(self, build: Callable[[Capture], None]) -> None:
        try:
            with self._observer.watching(), self.blame.watching():
                build(self.capture)
        except CompileError:
            raise
        except Exception as error:  # Such as the KeyError of a look-up by a size.
            if hashes := self.sources(Source.HASH):
                raise _refusal(hashes[-1].place, _FROZEN[Source.HASH]) from error
            raise
        finally:
            stored = ((change, change.traced_values()) for change in self.found.changes)
            self.stored = {change: values for change, values in stored if values}

    def matters(self, nodes: Iterable[Node]) -> Node | None:
        """The first of `nodes` that can influence the program."""
        for node in nodes:
            if self._influential is None:
                emitters, live = self.found.emitters, live_ops(self.capture.program)
                sinks = (emitters[op] for op in live if op in emitters)
                self._influential = self.graph.influential(sinks)
            if node in self._influential:
                return node
        return None

    def sources(self, *kinds: Source) -> list[Node]:
        return [node for kind, node in self.found.sources if kind in kinds]

    def is_read(self, change: Change) -> bool:
        return self.matters(self.graph.readers(change.is_named_by)) is not None

    def is_outside(self, change: Change) -> bool:
        """Whether what changed was there before the function ran."""
        return self._observer.snapshots.holds(change.snapshot.holder)

    def suspects(self) -> list[Change]:
        """The changes that are wrong, if the function made them and does so in every run."""
        always = (Effect.DRAW, Effect.ARRAY_WRITE)
        return [
            *(c for c in self.found.changes if c.snapshot.effect in always or self.is_read(c)),
            *(c for c, _ in self.found.body_changes if self.is_outside(c)),
        ]

    def place_of(self, change: Change) -> str:
        graph = self.graph
        nodes = self.blame.steps(change) or graph.writers(change.is_named_by)
        return next(iter(nodes or graph.readers(change.is_named_by) or graph.nodes())).place

    def refuse_sources(self, *kinds: Source) -> None:
        for kind in kinds:
            if node := self.matters(self.sources(kind)):
                raise _refusal(node.place, _FROZEN[kind])

    def data_stores(self) -> list[Change]:
        """The rest of `stored` are tables, which depend on nothing but sizes."""
        if not self.stored:
            return []
        inputs: set[Value] = set()
        for function in self.capture.program.of_kind("public"):
            inputs.update(function.body.arguments)
            fetches = (op for op in walk(function.body) if op.name in _FETCHES)
            inputs.update(value for op in fetches for value in op.results)

        def is_data(change: Change) -> bool:
            tensors = [x.last_value for x in self.stored[change] if isinstance(x, Tracer)]
            is_count = isinstance(change.new, Size) and change.snapshot.effect is Effect.ASSIGNMENT
            return is_count or not inputs.isdisjoint(ancestors(tensors))

        return list(filter(is_data, self.stored))

    def settle_tables(self) -> None:
        """Leave arrays where the function stored traced constants, and else what was there."""
        data = self.data_stores()
        for change in [each for each in self.stored if each not in data]:
            values = self.stored.pop(change)
            arrays = {id(x): constant_value(x.last_value) for x in values if isinstance(x, Tracer)}
            plain = [arrays.get(id(leaf), leaf) for leaf in leaves(change.new)]
            is_nest = len(arrays) == len(values) and arrays.keys() <= set(
                map(id, leaves(change.new))
            )
            is_whole = is_nest and all(array is not None for array in arrays.values())
            self.left_arrays |= is_whole
            if not change.replace(rebuild(change.new, plain) if is_whole else change.old):
                self.found.changes.remove(change)


def trace_checked(
    build: Callable[[Capture], None], functions: Sequence[Callable[..., Any]]
) -> Program:
    """The program that `build` makes by calling `functions`, if it does what they do."""
    first = _Run(functions, ())
    with _undone_on_failure(first):
        first.trace(build)
        temporaries = _refuse_what_one_run_shows(first)
        if not first.suspects() and not first.matters(first.sources(*_VARYING)):
            return first.capture.program
        run = first
        for _ in range(MAX_RERUNS):
            suspects = run.suspects()
            with _undone_on_failure(run := _Run(functions, suspects)):
                _trace_again(first, run, build, temporaries)
                _refuse_what_recurs(run, suspects)
                if all(map(run.blame.covers, run.suspects())):
                    break
        with _undone_on_failure(run):
            _refuse_another_program(first, run, suspects)
    return first.capture.program


@contextlib.contextmanager
def _undone_on_failure(run: _Run) -> Iterator[None]:
    """So that the user's objects still work on arrays."""
    try:
        yield
    except BaseException:
        for change in run.stored:
            change.replace(change.old)
        raise


def _refuse_what_one_run_shows(run: _Run) -> list[Change]:
    """Gives the changes that store a traced value which the function reads back."""
    for error in run.found.refusals:
        if _is_swallowed(error):
            error.add_note(
                "The function caught this error, and so went another way than on arrays."
            )
            raise error
    run.refuse_sources(Source.HASH, Source.TEXT)
    if node := run.matters(run.found.stale_reads):
        raise _refusal(node.place, _STALE)
    temporaries = run.data_stores()
    for change in temporaries:
        if not run.is_read(change):
            raise _refusal(run.place_of(change), _LOST.format(_title(change)))
    run.settle_tables()
    for change in run.found.changes:
        is_array = change.snapshot.effect is Effect.ARRAY_WRITE
        if is_array and run.graph.writers(change.is_named_by) and not run.is_read(change):
            raise _refusal(run.place_of(change), _LOST.format(_title(change)))
    for change, call in run.found.body_changes:
        if not run.is_outside(change) and run.is_read(change):
            raise _refusal(call.place, _IN_BODY.format(_title(change)))
    for change, call in run.found.late_changes:
        if change.is_certain and not run.is_outside(change):
            raise _refusal(call.place, _LATE.format(_title(change)))
    return temporaries


def _is_swallowed(error: CompileError) -> bool:
    """Timelane, NumPy and `logging` may try something on a value to learn whether it works."""
    if error.__traceback__ is None:
        return False
    catcher = package_of(error.__traceback__.tb_frame.f_globals.get("__name__"))
    return catcher not in ("timelane", "numpy", "logging")


def _trace_again(
    first: _Run, second: _Run, build: Callable[[Capture], None], temporaries: Sequence[Change]
) -> None:
    try:
        second.trace(build)
    except Exception as error:
        # Most likely it read a traced value that the first run left behind.
        causes = temporaries or [each for each in first.found.changes if first.is_read(each)]
        if not causes:
            raise
        raise _refusal(first.place_of(causes[0]), _CHANGING.format(_title(causes[0]))) from error
    second.settle_tables()


def _refuse_what_recurs(run: _Run, suspects: Sequence[Change]) -> None:
    changed = {change.part for change in run.found.changes}
    for draw in (each for each in suspects if each.snapshot.effect is Effect.DRAW):
        # A generator that ends as it began was given a seed, which may have come from a clock.
        for earlier, later in pairwise(() if draw.part in changed else run.blame.steps(draw)):
            run.graph.link(earlier, later)
    run.refuse_sources(Source.CLOCK, Source.RANDOM)
    recurring = set(run.suspects())
    for change in filter(run.blame.steps, run.found.changes):
        # A traced value that is stored anew in each run, before it is read, does no harm.
        piles_up = change.grew if change in run.stored else change in recurring
        if change.snapshot.effect is Effect.DRAW:
            if step := run.matters(run.blame.steps(change)):
                raise _refusal(step.place, _FROZEN[Source.RANDOM])
        elif piles_up:
            raise _refusal(run.place_of(change), _CHANGING.format(_title(change)))
    for change, call in run.found.body_changes:
        steps = run.blame.steps(change)
        if steps and (run.matters(steps) or run.is_read(change)):
            raise _refusal(call.place, _IN_BODY.format(_title(change)))


def _refuse_another_program(first: _Run, last: _Run, suspects: Sequence[Change]) -> None:
    if first.left_arrays:
        return
    if op := first_difference(first.capture.program, last.capture.program):
        places = [step.place for change in suspects for step in last.blame.steps(change)]
        places += [node.place for node in first.sources(*_VARYING)]
        places += [first.place_of(change) for change in first.suspects()]
        raise _refusal([*places, op.location][0], _UNSTABLE)


def _title(change: Change) -> str:
    names = sorted(name for name in change.names if name)
    return f"`{names[0]}`" if names else "an object outside the function"


def warn_of_unrolling(body: Block) -> None:
    ops = list(walk(body))
    if any(is_parameter(op.attrs.get("value")) for op in ops):
        return  # A model's layers cannot be a scan, and it is compiled only once.
    free = (*SOURCES, *VIEWS, "constant", "require", "define", "yield")
    counts = Counter((op.location, op.name) for op in ops if op.location and op.name not in free)
    for (place, _), count in counts.most_common(1):
        if count >= MAX_REPEATS and len(ops) >= MAX_UNROLLED_OPS:
            file, _, line = place.rpartition(":")
            message = (
                f"{place}: a Python loop round this line was unrolled into {len(ops)} operations, "
                "which are slow to compile. Use `tl.scan` or `tl.while_loop`, or work on whole "
                "arrays"
            )
            warnings.warn_explicit(message, RuntimeWarning, file, int(line))
