"""Nests of tuples, lists and dicts with arrays as their leaves."""

from collections.abc import Callable, Iterable
from typing import Any


def map_tree(change: Callable[[Any], Any], tree: Any) -> Any:
    if tree is None:
        return None
    if isinstance(tree, dict):
        return {key: map_tree(change, item) for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        items = [map_tree(change, item) for item in tree]
        if hasattr(tree, "_make"):
            return tree._make(items)
        return items if isinstance(tree, list) else tuple(items)
    return change(tree)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_tree(found.append, tree)
    return found


def rebuild(tree: Any, new_leaves: Iterable[Any]) -> Any:
    remaining = iter(new_leaves)
    return map_tree(lambda _: next(remaining), tree)


def matching_leaves(model: Any, tree: Any) -> list[Any] | None:
    """The leaves of `tree` in the order of those of `model`, or None if they are nested unlike."""
    if isinstance(model, dict):
        if not isinstance(tree, dict) or model.keys() != tree.keys():
            return None
        model, tree = list(model.values()), [tree[key] for key in model]
    if not isinstance(model, list | tuple):
        alike = (model is None) == (tree is None) and not isinstance(tree, list | tuple | dict)
        return leaves(tree) if alike else None
    if not isinstance(tree, list | tuple) or len(model) != len(tree):
        return None
    parts = [matching_leaves(left, right) for left, right in zip(model, tree, strict=True)]
    return None if any(part is None for part in parts) else [x for p in parts for x in p or ()]


def outline(tree: Any) -> str:
    return str(map_tree(lambda _: "array", tree)).replace("'array'", "array")
