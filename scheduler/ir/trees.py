"""Decision trees as a table, and what a walk down them means in NumPy.

Each line of the table is a slot: a word, and the bits of a threshold of the rows' own dtype. The
low `bits` of the word are a feature, and the rest are a slot. A row moves to that slot if its
feature is at most the threshold, and otherwise to the one after. The first `trees` slots are the
roots. A leaf has a threshold of NaN, and so names the slot before itself.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...errors import CompileError
from . import dims
from .program import Array, Op, TensorType


def _columns(table: Array, bits: int) -> tuple[Array, Array, Array]:
    """The features, first children and thresholds."""
    words, thresholds = table[:, 0], table[:, 1].view(f"f{table.itemsize}")
    return words & (2**bits - 1), words >> bits, thresholds


def is_sound(table: Array, bits: int, features: int) -> bool:
    """Whether every walk stays within the table and the row, and ends."""
    chosen, firsts, thresholds = _columns(table, bits)
    slots = np.arange(len(table))
    is_leaf = np.isnan(thresholds) & (firsts == slots - 1)
    descends = (firsts > slots) & (firsts < len(table) - 1)
    return bool((is_leaf | descends).all() and chosen.max() < features)


def check_trees(op: Op) -> None:
    """A kernel follows the table without looking at any bound."""
    (rows, table), bits = op.operands, op.attrs["bits"]
    features, constant = dims.evaluate(rows.shape[1], {}), table.made_by("constant")
    if constant is None or not is_sound(constant.attrs["value"], bits, features):
        raise CompileError(f"{op.location}: its trees are cyclic, out of range, or not constant")


def run_descend(arrays: Sequence[Array], attrs: Mapping[str, Any], result: TensorType) -> Array:
    rows, table = arrays
    features, firsts, thresholds = _columns(table, attrs["bits"])
    at: Array = np.broadcast_to(np.arange(attrs["trees"]), (len(rows), attrs["trees"]))
    while True:
        values = np.take_along_axis(rows, features[at], 1)
        before, at = at, firsts[at] + ~(values <= thresholds[at])
        if not (at > before).any():
            return at
