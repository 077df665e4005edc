"""Warns where a module will not do what its function does."""

import contextlib
import dis
import itertools
import pickle
import random
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...scheduler.ir.ops import SOURCES, VIEWS
from ...scheduler.ir.program import Block, Value, walk
from .reach import Reach, names_in

MAX_REPEATS, MAX_UNROLLED_OPS = 500, 2000
"""A loop counts as unrolled if one line computes this often, in a function of this many ops."""
_GENERATORS = ("default_rng", "RandomState", "Random", "SystemRandom")


def _warn(place: str, message: str) -> None:
    file, _, line = place.rpartition(":")
    warnings.warn_explicit(f"{place}: {message}", RuntimeWarning, file, int(line))


@contextlib.contextmanager
def watching_for_draws(reach: Reach) -> Iterator[None]:
    """Warns if the block draws from a generator that the code in `reach` can get at."""
    kinds = (np.random.Generator, np.random.RandomState, random.Random)
    watched = [pair for pair in reach.objects.values() if issubclass(type(pair[0]), kinds)]
    watched += [(np.random, {"random", "rvs"}), (random, {"random"})]
    before = [_state(generator) for generator, _ in watched]
    yield
    pairs = zip(watched, before, strict=True)
    names = {name for (each, own), was in pairs if _state(each) != was for name in own}
    if (place := _first_draw(reach, names)) is not None:
        _warn(
            place,
            "these random numbers are drawn once, now, and every call will use the same ones. "
            "Use `tl.uniform` or `tl.normal`; or, if they are weights, draw them beforehand",
        )


def _state(generator: Any) -> bytes | None:
    if isinstance(generator, random.SystemRandom):
        return None
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    return pickle.dumps((getattr(generator, "get_state", None) or generator.getstate)())


def _first_draw(reach: Reach, names: set[str]) -> str | None:
    """Where one of `names` is read, or a generator is made without a seed."""
    mentioned = {name for each in reach.functions for name in names_in(each)}
    # What a host call runs is free to make a generator.
    makers = set() if "host_call" in mentioned else mentioned.intersection(_GENERATORS)
    if not names and not makers:
        return None
    for file, instructions in reach.instructions():
        steps = [each for each in instructions if each.opname not in ("PUSH_NULL", "PRECALL")]
        seeds = any("seed" in _loaded(each) for each in steps)
        for step, following in itertools.pairwise(steps):
            unseeded = (following.opname, following.arg) == ("CALL", 0)
            drawn = not seeds and not names.isdisjoint(_loaded(step))
            if step.positions and (drawn or (unseeded and makers.intersection(_loaded(step)))):
                return f"{file}:{step.positions.lineno or 0}"
    return None


def _loaded(step: dis.Instruction) -> Sequence[Any]:
    if not step.opname.startswith("LOAD_") or "CONST" in step.opname:
        return ()
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)


def warn_of_lost_writes(body: Block, arguments: Sequence[Value]) -> None:
    """`arguments` are the values that the function left in its arguments."""
    effects = (op.name in ("host_call", "global.store", "call") for op in walk(body))
    written = [value.op for value in arguments if value.op is not None]
    if written and not body.ops[-1].operands and not any(effects):
        _warn(
            written[0].location,
            "a module never changes its caller's arrays, and this function returns nothing, so "
            "it does nothing. Return the array, or keep it in a `tl.State`",
        )


def warn_of_unrolling(body: Block) -> None:
    ops = list(walk(body))
    free = (*SOURCES, *VIEWS, "constant", "require", "define", "yield")
    counts = Counter((op.location, op.name) for op in ops if op.location and op.name not in free)
    for (place, _), count in counts.most_common(1):
        if count >= MAX_REPEATS and len(ops) >= MAX_UNROLLED_OPS:
            _warn(
                place,
                f"a Python loop round this line was unrolled into {len(ops)} operations, which "
                "are slow to compile. Use `tl.scan` or `tl.while_loop`, or work on whole arrays",
            )
