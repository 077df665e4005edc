"""Takes every row down every tree at once, one level at a time.

Each step is the same few lookups whatever the data, so it runs in vectors with no branch to
mispredict. A row that has reached a leaf stays there.
"""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from .....scheduler.ir.program import Array
from ....capture.builder import require
from ....capture.tracer import as_dim, lift
from ....numpy_api.arranging import full
from ....numpy_api.control import while_loop

LEQ, LT, GTE, GT, EQ, NEQ = range(6)
_MISSING = 2**31 - 1
MAX_UNROLLED_LEVELS = 48
"""Deeper trees are walked in a loop, which ends once every row is at a leaf."""


@dataclass(frozen=True)
class Forest:
    """The tests of all trees, by number. A reference is a test's number, or `~leaf`."""

    features: Array
    modes: Array
    thresholds: Array
    missing_is_true: Array
    if_true: Array
    if_false: Array
    roots: Array
    leaves: int

    def __post_init__(self) -> None:
        count = len(self.features)
        columns = (self.modes, self.thresholds, self.missing_is_true, self.if_true, self.if_false)
        if any(column.shape != (count,) for column in columns) or not len(self.roots):
            raise ValueError("it has no tree, or its lists of nodes differ in length")
        references = np.concatenate([self.roots, self.if_true, self.if_false])
        if references.min() < -self.leaves or references.max() >= count:
            raise ValueError("a tree refers to a node that it does not have")
        if count and not (self.features.min() >= 0 and self.features.max() < 2**28):
            raise ValueError("a tree tests a feature that is out of range")
        if not np.isin(self.modes, range(6)).all():
            raise ValueError("a node of a tree has an unknown mode")

    @functools.cached_property
    def levels(self) -> list[Array]:
        """The tests, each in a later level than its parents. Raises `ValueError` for a cycle."""
        children = np.stack([self.if_true, self.if_false], 1)
        parents = np.bincount(children[children >= 0], minlength=len(children))
        level, levels = np.flatnonzero(parents == 0), []
        while len(level):
            levels.append(level)
            below = children[level]
            below, counts = np.unique(below[below >= 0], return_counts=True)
            parents[below] -= counts
            level = below[parents[below] == 0]
        if sum(map(len, levels)) < len(children):
            raise ValueError("a tree is cyclic")
        return levels


def _ordered(x: Any, nan: int) -> Any:
    """Integers that compare as the float32 `x` does: its bits, which the IR has no op to get."""
    size, exponent = np.minimum(abs(x).astype(np.float64), 2.0**128) * 2.0**149, 0.0
    for step in (128, 64, 32, 16, 8, 4, 2, 1):
        large = size >= 2.0 ** (23 + step)
        size, exponent = np.where(large, size * 2.0**-step, size), exponent + large * float(step)
    return np.where(x != x, nan, np.copysign(exponent * 2**23 + size, x)).astype(np.int32)


def reach_leaves(forest: Forest, x: Any) -> tuple[Any, Array]:
    """For each row and tree, the slot that it ends in. Also the leaf that each slot holds, or -1.

    The children of test `i` are copied to the slots `2 * i` and `2 * i + 1`, and the roots follow.
    A row moves to the first child if its feature is at most the threshold.
    """
    depth, modes = len(forest.levels), forest.modes
    x = x if x.dtype == np.float64 else x.astype(np.float32)
    features = int(forest.features.max(initial=-1)) + 1
    require(as_dim(x.shape[1]) - features, ">=", f"the trees need {features} features")
    swapped = np.isin(modes, (GTE, GT, NEQ))
    children = np.stack([forest.if_true, forest.if_false], 1)
    slots = np.append(np.where(swapped[:, None], children[:, ::-1], children), forest.roots)
    is_test = slots >= 0

    def by_slot(column: Array, at_leaf: Any) -> Any:
        return np.where(is_test, np.append(column, column.dtype.type(0))[slots * is_test], at_leaf)

    with np.errstate(over="ignore"):
        limits = forest.thresholds.astype(x.dtype)
        below = np.where(limits == -np.inf, np.nan, np.nextafter(limits, -np.inf))
    # No feature is at most NaN, so a leaf always moves to its "second child", which is itself.
    limits = by_slot(np.where(np.isin(modes, (LT, GTE)), below, limits), np.nan)
    equals = np.isin(modes, (EQ, NEQ))
    nan_first = (forest.missing_is_true.astype(bool) | (modes == NEQ)) != swapped
    bits = features.bit_length() + 2
    words = by_slot(forest.features << 2 | equals << 1 | nan_first, 0)
    words |= by_slot(2 * np.arange(len(modes)) + 1, np.arange(len(slots))) << bits
    # Lookups are nearly all the cost, so where it fits, one word holds the threshold too.
    packs = x.dtype == np.float32 and words.max() < 2**31
    if packs:
        x = _ordered(x, _MISSING)
        words |= _ordered(limits, -_MISSING).astype(np.int64) << 32
    records, thresholds = lift(words), None if packs else lift(limits)
    rows = np.broadcast_to(x[:, None], (x.shape[0], len(forest.roots), x.shape[1]))

    def descend(at: Any, levels: int) -> Any:
        for _ in range(levels):
            record = records[at]
            if thresholds is None:
                record, threshold = record.astype(np.int32), (record >> 32).astype(np.int32)
            else:
                threshold = thresholds[at]
            column = np.broadcast_to((record & (2**bits - 1)) >> 2, rows.shape[:2])
            value = np.take_along_axis(rows, column[..., None], 2)[..., 0]
            first = value <= threshold
            if equals.any():
                first = np.where((record & 2) != 0, value == threshold, first)
            if nan_first.any():
                missing = value == _MISSING if packs else value != value
                first = first | (missing & ((record & 1) != 0))
            at = (record >> bits) - first.astype(record.dtype)
        return at

    # The first step is the same for all rows, so its lookup is made once, at load.
    at = lift(np.arange(2 * len(modes), len(slots)))
    if not depth:
        at = full(rows.shape[:2], at)
    elif depth <= MAX_UNROLLED_LEVELS:
        at = descend(at, depth)
    else:
        tests = lift(is_test)
        at = while_loop(lambda at: np.any(tests[at]), lambda at: descend(at, 8), descend(at, 1))
    return at, np.where(is_test, -1, ~slots)
