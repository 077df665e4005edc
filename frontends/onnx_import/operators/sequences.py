"""Sequences and optional values. A sequence is a tuple while its length is fixed."""

from typing import Any

import numpy as np

from ...numpy_api.arranging import full
from ..node import Node, NoLowering, known, operator
from ..sequence import Stack
from .shapes import cut

MAX_LENGTH = 10_000


def _position(items: Any, position: Any, default: int = 0) -> int | None:
    """None unless both the sequence's length and the position are the same in every call."""
    if isinstance(items, Stack):
        return None
    if position is None:
        return default
    return None if (array := known(position)) is None else int(array.item())


def _checked(items: Any) -> tuple[Any, ...]:
    if len(items) > MAX_LENGTH:
        raise ValueError(f"a sequence holds at most {MAX_LENGTH} tensors")
    return tuple(items)


@operator("SequenceEmpty", "SequenceConstruct")
def sequence_construct(node: Node, *items: Any) -> Any:
    return _checked(items)


@operator("SequenceLength")
def sequence_length(node: Node, items: Any) -> Any:
    return full((), items.length if isinstance(items, Stack) else len(items), np.int64)


@operator("SequenceAt")
def sequence_at(node: Node, items: Any, position: Any) -> Any:
    at = _position(items, position)
    return Stack.of(items).at(position) if at is None else items[at]


@operator("SequenceInsert")
def sequence_insert(node: Node, items: Any, item: Any, position: Any = None) -> Any:
    if items == ():
        return (item,)
    if (at := _position(items, position, MAX_LENGTH)) is None:
        return Stack.of(items).inserted(item, position)
    return _checked((*items[:at], item, *items[at:]))


@operator("SequenceErase")
def sequence_erase(node: Node, items: Any, position: Any = None) -> Any:
    if (at := _position(items, position, -1)) is None:
        return Stack.of(items).erased(position)
    rest = list(items)
    del rest[at]
    return tuple(rest)


@operator("SequenceMap")
def sequence_map(node: Node, *inputs: Any) -> Any:
    if any(isinstance(each, Stack) for each in inputs):
        raise NoLowering("the length of its sequence varies: write it as a Loop")
    columns = [each if isinstance(each, tuple) else [each] * len(inputs[0]) for each in inputs]
    rows = [node["body"](*row) for row in zip(*columns, strict=True)]
    return [tuple(row[at] for row in rows) for at in range(node.outputs)]


@operator("ConcatFromSequence")
def concat_from_sequence(node: Node, items: Any) -> Any:
    if isinstance(items, Stack):
        return (items.stacked if node["new_axis"] else items.joined)(node["axis"])
    return (np.stack if node["new_axis"] else np.concatenate)(items, node["axis"])


@operator("SplitToSequence")
def split_to_sequence(node: Node, x: Any, lengths: Any = None) -> Any:
    axis = node["axis"]
    if lengths is not None and lengths.ndim and isinstance(lengths.size, int):
        return tuple(cut(x, axis, node.sizes("split", lengths)))
    size, each = x.shape[axis], _position((), lengths, 1)
    squeezes = lengths is None and not node["keepdims"]
    if not isinstance(size, int) or each is None:
        if lengths is not None:
            return Stack.split(x, axis, lengths)
        rows = np.moveaxis(x, axis, 0)
        return Stack.rows(rows if squeezes else np.expand_dims(rows, axis % x.ndim + 1))
    parts = cut(x, axis, [min(each, size - start) for start in _checked(range(0, size, each))])
    return tuple(np.squeeze(part, axis) if squeezes else part for part in parts)


@operator("Optional", "OptionalGetElement")
def optional(node: Node, item: Any = None) -> Any:
    return item


@operator("OptionalHasElement")
def optional_has_element(node: Node, item: Any = None) -> Any:
    return np.array(item is not None)
