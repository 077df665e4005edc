"""Turns decision trees into the table that a `descend` walks, in which all tests are alike."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .....scheduler.ir.program import Array, DType
from ....capture.builder import emit, require
from ....capture.shaping import conform, constant
from ....capture.tracer import Tracer, as_dim

LEQ, LT, GTE, GT, EQ, NEQ = range(6)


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

    @property
    def levels(self) -> list[Array]:
        return _levels(np.stack([self.if_true, self.if_false], 1))


def _as_thresholds(forest: Forest, dtype: DType) -> tuple[Array, Array, Array, Array]:
    """Each test as "at most", which NaN fails: features, whether negated, limits and children."""
    modes, nan_is_true = forest.modes, forest.missing_is_true.astype(bool) | (forest.modes == NEQ)
    children = np.stack([forest.if_true, forest.if_false], 1)
    with np.errstate(over="ignore"):
        limits = forest.thresholds.astype(dtype)
    # A test that NaN passes is the opposite of one that it fails. One of NaN itself holds for no
    # number, so its opposite holds for all.
    opposite = np.array([GT, GTE, LT, LEQ, NEQ, EQ])[modes]
    always = np.isnan(limits) & nan_is_true & (modes != NEQ)
    modes = np.where(always, LEQ, np.where(nan_is_true, opposite, modes))
    children = np.where(nan_is_true[:, None], children[:, ::-1], children)
    limits[always] = np.inf

    # "Equal" is at most and then at least, and "unequal" is less or else greater.
    twice, count = np.flatnonzero(modes >= EQ), len(modes)
    is_equal, seconds = modes[twice] == EQ, children[twice]
    children[twice, np.where(is_equal, 0, 1)] = count + np.arange(len(twice))
    modes[twice] = np.where(is_equal, LEQ, LT)
    modes = np.append(modes, np.where(is_equal, GTE, GT))
    features, limits = (np.append(each, each[twice]) for each in (forest.features, limits))

    negated = np.isin(modes, (GTE, GT))
    limits = np.where(negated, -limits, limits)
    with np.errstate(over="ignore"):
        below = np.where(limits == -np.inf, np.nan, np.nextafter(limits, -np.inf))
    limits = np.where(np.isin(modes, (LT, GT)), below, limits)
    return features, negated, limits, np.concatenate([children, seconds])


def _levels(children: Array) -> list[Array]:
    """The tests, each in a later level than its parents. Raises `ValueError` for a cycle."""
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


def reach_leaves(forest: Forest, x: Any) -> tuple[Any, Array]:
    """For each row and tree, the slot that it ends in. Also the leaf that each slot holds, or -1.

    The roots come first, and then the two children of each test, level by level.
    """
    x = x if x.dtype == np.float64 else x.astype(np.float32)
    features, negated, limits, children = _as_thresholds(forest, x.dtype)
    count, trees = int(features.max(initial=0)) + 1, len(forest.roots)
    require(as_dim(x.shape[1]) - count, ">=", f"the trees need {count} features")
    x = x[:, :count]
    if negated.all():
        x = -x
    elif negated.any():
        x, features, count = np.concatenate([x, -x], 1), features + negated * count, 2 * count

    order = np.concatenate([np.zeros(0, np.int64), *_levels(children)])
    slots, firsts = np.append(forest.roots, children[order]), trees + 2 * np.argsort(order)
    is_test, bits = slots >= 0, (count - 1).bit_length()
    words, thresholds = (np.arange(len(slots)) - 1) << bits, np.full(len(slots), np.nan)
    words[is_test] = (firsts << bits | features)[slots[is_test]]
    thresholds[is_test] = limits[slots[is_test]]
    real = x.dtype if words.max() < 2**31 else np.dtype(np.float64)
    word = np.dtype(f"i{real.itemsize}")
    table = np.stack([words.astype(word), thresholds.astype(real).view(word)], 1)
    rows = conform(x.astype(real).value, (x.value.shape[0], count), "the features")
    ends = emit("descend", [rows, constant(table)], trees=trees, bits=bits)
    return Tracer(ends), np.where(is_test, -1, ~slots)
