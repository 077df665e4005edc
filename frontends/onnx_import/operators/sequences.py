"""Sequences of a length that is fixed, and optional values. Both exist only during import."""

from typing import Any

import numpy as np

from ..node import Node, NoLowering, known, operator
from .shapes import cut

MAX_LENGTH = 10_000


def _position(position: Any, default: int = 0) -> int:
    if position is None:
        return default
    if (array := known(position)) is None:
        raise NoLowering("a position in a sequence must be a constant")
    return int(array.item())


def _checked(items: Any) -> tuple[Any, ...]:
    if len(items) > MAX_LENGTH:
        raise ValueError(f"a sequence holds at most {MAX_LENGTH} tensors")
    return tuple(items)


@operator("SequenceEmpty", "SequenceConstruct")
def sequence_construct(node: Node, *items: Any) -> Any:
    return _checked(items)


@operator("SequenceLength")
def sequence_length(node: Node, items: tuple[Any, ...]) -> Any:
    return np.array(len(items), np.int64)


@operator("SequenceAt")
def sequence_at(node: Node, items: tuple[Any, ...], position: Any) -> Any:
    return items[_position(position)]


@operator("SequenceInsert")
def sequence_insert(node: Node, items: tuple[Any, ...], item: Any, position: Any = None) -> Any:
    at = _position(position, len(items))
    return _checked((*items[:at], item, *items[at:]))


@operator("SequenceErase")
def sequence_erase(node: Node, items: tuple[Any, ...], position: Any = None) -> Any:
    rest = list(items)
    del rest[_position(position, -1)]
    return tuple(rest)


@operator("SequenceMap")
def sequence_map(node: Node, *inputs: Any) -> Any:
    columns = [each if isinstance(each, tuple) else [each] * len(inputs[0]) for each in inputs]
    rows = [node["body"](*row) for row in zip(*columns, strict=True)]
    return [tuple(row[at] for row in rows) for at in range(node.outputs)]


@operator("ConcatFromSequence")
def concat_from_sequence(node: Node, items: tuple[Any, ...]) -> Any:
    return (np.stack if node["new_axis"] else np.concatenate)(items, node["axis"])


@operator("SplitToSequence")
def split_to_sequence(node: Node, x: Any, lengths: Any = None) -> Any:
    axis = node["axis"]
    if lengths is not None and lengths.ndim:
        return tuple(cut(x, axis, node.sizes("split", lengths)))
    size, each = x.shape[axis], _position(lengths, 1)
    if not isinstance(size, int):
        raise NoLowering("a sequence must have the same length in every call")
    parts = cut(x, axis, [min(each, size - start) for start in _checked(range(0, size, each))])
    squeezes = lengths is None and not node["keepdims"]
    return tuple(np.squeeze(part, axis) if squeezes else part for part in parts)


@operator("Optional", "OptionalGetElement")
def optional(node: Node, item: Any = None) -> Any:
    return item


@operator("OptionalHasElement")
def optional_has_element(node: Node, item: Any = None) -> Any:
    return np.array(item is not None)
