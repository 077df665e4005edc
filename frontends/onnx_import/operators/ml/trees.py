"""Ensembles of decision trees, in both forms that the standard has given them."""

import itertools
from typing import Any

import numpy as np

from .....scheduler.ir.program import Array
from ....capture.tracer import lift
from ...node import Node
from .forest import EQ, Forest, reach_leaves
from .scores import (
    TRANSFORMS,
    as_rows,
    both_classes,
    class_labels,
    labelled,
    ml_operator,
    transformed,
)

MAX_WEIGHTS = 2**28
"""The most leaves times targets, where a leaf has weights for several."""
_MODES = [f"BRANCH_{name}" for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
_MEMBER = 6
_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")


def _integers(node: Node, name: str, count: int | None = None) -> Array:
    array = np.array(node.get(name) or [0] * (count or 0), np.int64)
    if count not in (None, len(array)):
        raise ValueError(f"its `{name}` should have {count} elements")
    return array


def _reals(node: Node, name: str) -> Array:
    return np.array(node.get(f"{name}_as_tensor", node.get(name, ())), np.float64).reshape(-1)


def _scores(
    forest: Forest, x: Any, votes: tuple[Array, Array, Array], targets: int, aggregate: str
) -> Any:
    """Each of `votes` has a leaf, a target and a weight."""
    leaves, chosen, weights = votes
    if not len(leaves) == len(chosen) == len(weights):
        raise ValueError("its lists of leaves differ in length")
    if not 0 < targets <= MAX_WEIGHTS or not ((chosen >= 0) & (chosen < targets)).all():
        raise ValueError("a leaf votes for a target that is out of range")
    slots, leaf_of = reach_leaves(forest, as_rows(x))
    dtype = np.float64 if x.dtype == np.float64 else np.float32
    combine = {"MIN": np.minimum, "MAX": np.maximum}.get(aggregate, np.add)
    neutral = {"MIN": np.inf, "MAX": -np.inf}.get(aggregate, 0)
    routes = _target_of_each_tree(forest, leaves, chosen) if combine is np.add else None
    columns = targets if routes is None else 1
    if max(len(leaf_of) * columns, len(forest.roots) * targets) > MAX_WEIGHTS:
        raise ValueError(f"its leaves times its targets are more than {MAX_WEIGHTS}")
    table = np.full((columns, forest.leaves + 1), neutral, dtype)
    combine.at(table, (chosen % columns, leaves), weights.astype(dtype))
    found = lift(table[:, leaf_of])[:, slots]
    if routes is not None:
        scores = found[0] @ (routes[:, None] == np.arange(targets)).astype(dtype)
    else:
        # In float64 the order of the sum cannot break a tie between classes.
        scores = combine.reduce(found.astype(np.float64), 2).T.astype(dtype)
    if aggregate == "AVERAGE":
        return scores / len(forest.roots)
    return np.where(scores == neutral, 0, scores) if neutral else scores


def _target_of_each_tree(forest: Forest, leaves: Array, targets: Array) -> Array | None:
    """None unless each tree votes for one target only, as a boosted one does."""
    low, high = np.full(forest.leaves, 2**62), np.full(forest.leaves, -1)
    np.minimum.at(low, leaves, targets)
    np.maximum.at(high, leaves, targets)
    # With the leaves last and backwards, a reference is an index.
    low, high = (
        np.append(np.full(len(forest.modes), n), x[::-1]) for n, x in ((2**62, low), (-1, high))
    )
    for level in reversed(forest.levels):
        low[level] = np.minimum(low[forest.if_true[level]], low[forest.if_false[level]])
        high[level] = np.maximum(high[forest.if_true[level]], high[forest.if_false[level]])
    return high[forest.roots] if (low[forest.roots] >= high[forest.roots]).all() else None


def _from_ids(node: Node, side: str) -> tuple[Forest, tuple[Array, Array, Array]]:
    """The older form, in which a node is known by its tree and its id within that."""
    trees = _integers(node, "nodes_treeids")
    count = len(trees)
    keys = zip(trees.tolist(), _integers(node, "nodes_nodeids", count).tolist(), strict=True)
    numbers = {key: number for number, key in enumerate(keys)}
    codes = {name: code for code, name in enumerate(_MODES)} | {"LEAF": -1}
    modes = np.array([codes.get(name, _MEMBER) for name in node["nodes_modes"]], np.int64)
    thresholds = _reals(node, "nodes_values")
    if not len(numbers) == len(modes) == len(thresholds) == count:
        raise ValueError("two nodes of a tree share an id, or its lists of nodes differ in length")
    tests = modes >= 0
    references = np.where(tests, np.cumsum(tests) - 1, -np.cumsum(~tests, dtype=np.int64))

    def find(owners: Array, ids: Array) -> Array:
        found = [numbers.get(key, -1) for key in zip(owners.tolist(), ids.tolist(), strict=True)]
        if -1 in found:
            raise ValueError("a tree refers to a node that it does not have")
        return references[np.array(found, np.int64)]

    def column(name: str) -> Array:
        return _integers(node, f"nodes_{name}", count)[tests]

    forest = Forest(
        features=column("featureids"),
        modes=modes[tests],
        thresholds=thresholds[tests],
        missing_is_true=column("missing_value_tracks_true"),
        if_true=find(trees[tests], column("truenodeids")),
        if_false=find(trees[tests], column("falsenodeids")),
        roots=references[np.sort(np.unique(trees, return_index=True)[1])],
        leaves=int(np.sum(~tests)),
    )
    voters = find(_integers(node, f"{side}_treeids"), _integers(node, f"{side}_nodeids"))
    targets, weights = _integers(node, f"{side}_ids"), _reals(node, f"{side}_weights")
    at_leaf = voters < 0  # Old converters gave weights to inner nodes too, which count for nothing.
    return forest, (~voters[at_leaf], targets[at_leaf], weights[at_leaf])


def _with_base(node: Node, scores: Any) -> Any:
    base = _reals(node, "base_values").astype(scores.dtype)
    return scores + base if len(base) else scores


@ml_operator("TreeEnsembleRegressor")
def tree_regressor(node: Node, x: Any) -> Any:
    forest, votes = _from_ids(node, "target")
    if (aggregate := node["aggregate_function"]) not in _AGGREGATES:
        raise ValueError(f"it cannot combine trees by {aggregate!r}")
    scores = _scores(forest, x, votes, node["n_targets"], aggregate)
    return transformed(node, _with_base(node, scores))


@ml_operator("TreeEnsembleClassifier")
def tree_classifier(node: Node, x: Any) -> Any:
    forest, (leaves, chosen, weights) = _from_ids(node, "class")
    classes = len(class_labels(node))
    if classes != 2 or set(chosen.tolist()) not in ({0}, {1}):
        scores = _with_base(node, _scores(forest, x, (leaves, chosen, weights), classes, "SUM"))
        return [labelled(node, np.argmax(scores, 1)), transformed(node, scores)]
    # Converters give two classes one score, which is the second's whichever it is listed for.
    score = _scores(forest, x, (leaves, chosen * 0, weights), 1, "SUM")
    score = score + float(_reals(node, "base_values")[-1:].sum())
    is_chance = bool(weights.min() >= 0) and node["post_transform"] != "LOGISTIC"
    label = labelled(node, (score[:, 0] > (0.5 if is_chance else 0)).astype(int))
    return [label, both_classes(node, score, is_chance)]


@ml_operator("TreeEnsemble")
def tree_ensemble(node: Node, x: Any) -> Any:
    features = _integers(node, "nodes_featureids")
    count, weights = len(features), _reals(node, "leaf_weights")

    def references(side: str) -> Array:
        ids = _integers(node, f"nodes_{side}nodeids", count)
        if ids.min(initial=0) < 0:
            raise ValueError("a tree refers to a node that it does not have")
        return np.where(_integers(node, f"nodes_{side}leafs", count), ~ids, ids)

    columns = [features, node["nodes_modes"].astype(np.int64), _reals(node, "nodes_splits")]
    columns += [_integers(node, "nodes_missing_value_tracks_true", count)]
    columns += [references("true"), references("false")]
    tests = _without_sets([list(row) for row in zip(*columns, strict=True)], node)
    roots = _integers(node, "tree_roots")
    if (
        roots.min(initial=0) < 0
        or max(each.max(initial=-1) for each in (roots, *columns[4:])) >= count
    ):
        raise ValueError("a tree refers to a node that it does not have")
    features, modes, thresholds, missing, if_true, if_false = map(
        np.array, zip(*tests, strict=True)
    )
    forest = Forest(features, modes, thresholds, missing, if_true, if_false, roots, len(weights))
    votes = np.arange(len(weights)), _integers(node, "leaf_targetids"), weights
    scores = _scores(forest, x, votes, node["n_targets"], _AGGREGATES[node["aggregate_function"]])
    return list(TRANSFORMS.values())[node["post_transform"]](scores)


def _without_sets(tests: list[list[Any]], node: Node) -> list[list[Any]]:
    """A test of membership becomes a chain of tests of equality. A NaN ends each set."""
    members = iter(_reals(node, "membership_values").tolist())
    for test in [test for test in tests if test[1] == _MEMBER]:
        values = list(itertools.takewhile(lambda value: value == value, members)) or [np.nan]
        test[1:3] = EQ, values[0]
        for value in values[1:]:
            tests.append([*test[:2], value, *test[3:]])
            test[5], test = len(tests) - 1, tests[-1]
    return tests
