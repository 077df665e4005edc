"""Matrix products, all of which become the one matmul operation."""

import math
import string
from collections import Counter
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np

from ...scheduler.ir import dims
from ...scheduler.ir.program import Value
from ..capture.builder import emit, refuse, require, show
from ..capture.shaping import broadcast, cast, conform, retype, stretch
from ..capture.tracer import Tracer, as_size, lift
from .arranging import moveaxis
from .quantized import QuantizedMatrix, can_multiply
from .registry import axes_of, implements

ASSUMED_SIZE = 1024
"""What a size that varies counts as, in choosing the order of an einsum's contractions."""


@implements(np.matmul, np.linalg.matmul)
def matmul(x1: Any, x2: Any) -> Tracer:
    if isinstance(x2, QuantizedMatrix) and x2.is_transposed and can_multiply(lift(x1), *x2.shape):
        return Tracer(x2.blocks.product(lift(x1), in_bytes=True).value)
    left, right = lift(x1).value, lift(x2).value
    if not left.shape or not right.shape:
        raise refuse("matmul does not take scalars; use `*`")
    dtype = np.result_type(left.dtype, right.dtype)
    wide = dtype if dtype.itemsize >= 4 else np.dtype(np.float32 if dtype.kind == "f" else np.int32)
    a = retype(left, (1, *left.shape)) if len(left.shape) == 1 else left
    b = retype(right, (*right.shape, 1)) if len(right.shape) == 1 else right
    columns, rows = a.shape[-1], b.shape[-2]
    problem = ["cannot multiply ", *show(left.shape), " by ", *show(right.shape)]
    problem += [": the left has ", columns, " columns but the right has ", rows, " rows"]
    if columns == b.shape[-1]:
        problem.append("; transposing the right would fit")
    require(columns - rows, "==", *problem)
    if isinstance(rows, int):
        a = conform(a, (*a.shape[:-1], rows), "the left operand")
    else:
        b = conform(b, (*b.shape[:-2], columns, b.shape[-1]), "the right operand")
    a, b = cast(a, wide), cast(b, wide)
    if len(b.shape) > 2 and set(b.shape[:-2]) == {1}:
        a = retype(a, (1,) * (len(b.shape) - len(a.shape)) + a.shape)
        b = retype(b, b.shape[-2:])
    product = cast(emit("matmul", broadcast([a, b], keep=2) if len(b.shape) > 2 else [a, b]), dtype)
    *batch, height, width = product.shape
    shape = [*batch, *[height] * (len(left.shape) > 1), *[width] * (len(right.shape) > 1)]
    return Tracer(retype(product, shape))


def _typed(x: Any) -> Any:
    """To these functions a Python number is an array of the default dtype, and not weak."""
    return Tracer(lift(x).value)


@implements(np.dot)
def dot(a: Any, b: Any) -> Any:
    a, b = _typed(a), _typed(b)
    if not a.ndim or not b.ndim:
        return a * b
    return matmul(a, b) if b.ndim <= 2 else tensordot(a, b, (-1, -2))


@implements(np.inner)
def inner(a: Any, b: Any) -> Any:
    a, b = _typed(a), _typed(b)
    return tensordot(a, b, (-1, -1)) if a.ndim and b.ndim else a * b


@implements(np.outer)
def outer(a: Any, b: Any) -> Any:
    return lift(a).reshape(-1, 1) * lift(b).reshape(1, -1)


@implements(np.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = lift(a), lift(b)
    pair = (range(a.ndim - axes, a.ndim), range(axes)) if isinstance(axes, int) else axes
    left, right = (
        list(string.ascii_letters[: a.ndim]),
        list(string.ascii_letters[a.ndim :][: b.ndim]),
    )
    summed = axes_of(pair[0], a.ndim), axes_of(pair[1], b.ndim)
    require(len(summed[0]) - len(summed[1]), "==", "tensordot needs as many axes of each operand")
    for mine, theirs in zip(*summed, strict=True):
        sizes = a.value.shape[mine], b.value.shape[theirs]
        require(sizes[0] - sizes[1], "==", "cannot sum over lengths ", sizes[0], " and ", sizes[1])
        right[theirs] = left[mine]
    return einsum(f"{''.join(left)},{''.join(right)}->{_once(left + right)}", a, b)


def _once(labels: list[str]) -> str:
    return "".join(label for label, count in Counter(labels).items() if count == 1)


def _parse(subscripts: str, operands: list[Tracer]) -> tuple[list[str], str]:
    """The labels of each operand and of the result, with digits standing for `...`."""
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    terms = inputs.split(",")
    letters = set((inputs + output).replace("...", "").replace(",", ""))
    if len(terms) != len(operands) or not letters <= set(string.ascii_letters):
        raise refuse(f"the subscripts {subscripts!r} do not describe {len(operands)} operands")
    spare = [x.ndim - len(term.replace("...", "")) for term, x in zip(terms, operands, strict=True)]
    dots = "".join(chr(0x100 + number) for number in range(max(spare)))
    if not arrow:
        output = "..." + "".join(sorted(_once([c for c in inputs if c.isalpha()])))
    terms = [t.replace("...", dots[len(dots) - n :], 1) for t, n in zip(terms, spare, strict=True)]
    output = output.replace("...", dots, 1)
    ranks_agree = all(len(term) == x.ndim for term, x in zip(terms, operands, strict=True))
    if (
        not ranks_agree
        or len(set(output)) < len(output)
        or not set(dots) <= set(output) <= set("".join(terms))
    ):
        raise refuse(f"the subscripts {subscripts!r} do not fit operands {operands}")
    return terms, output


@implements(np.einsum)
def einsum(subscripts: str, *operands: Any, optimize: Any = False) -> Any:
    if not isinstance(subscripts, str):
        raise refuse("np.einsum is supported with a string of subscripts only")
    arrays = [lift(operand) for operand in operands]
    dtype = np.result_type(*(x.dtype for x in arrays))
    terms, output = _parse(subscripts, arrays)
    pairs = [_diagonals(x.astype(dtype), term) for x, term in zip(arrays, terms, strict=True)]
    while len(pairs) > 1:
        first, second = min(combinations(range(len(pairs)), 2), key=partial(_cost, pairs, output))
        (other, other_labels), (x, labels) = pairs.pop(second), pairs.pop(first)
        needed = output + "".join(term for _, term in pairs)
        left = _sum_unless(x, labels, needed + other_labels)
        right = _sum_unless(other, other_labels, needed + labels)
        pairs.insert(first, _contract(*left, *right, needed))
    result, labels = _sum_unless(*pairs[0], output)
    # With one operand NumPy may give a view.
    arranged = _arrange(result, labels, output)
    return arrays[0].view_or_copy(arranged.value) if len(arrays) == 1 else arranged


def _cost(pairs: list[tuple[Any, str]], output: str, chosen: tuple[int, int]) -> tuple[int, int]:
    """The elements that contracting two operands leaves, and then the products that it takes."""
    sizes: dict[str, int] = {}
    for x, labels in (pairs[at] for at in chosen):
        for label, size in zip(labels, x.shape, strict=True):
            guess = size if isinstance(size, int) else ASSUMED_SIZE
            sizes[label] = max(guess, sizes.get(label, 0))
    needed = output + "".join(labels for at, (_, labels) in enumerate(pairs) if at not in chosen)
    return math.prod(sizes[label] for label in sizes if label in needed), math.prod(sizes.values())


def _diagonals(x: Any, labels: str) -> tuple[Any, str]:
    while repeated := [label for label in labels if labels.count(label) > 1]:
        first = labels.index(repeated[0])
        second = labels.index(repeated[0], first + 1)
        require(
            x.value.shape[first] - x.value.shape[second], "==", "a repeated subscript has two sizes"
        )
        x = np.diagonal(x, 0, first, second)
        labels = labels.replace(repeated[0], "", 2) + repeated[0]
    return x, labels


def _sum_unless(x: Any, labels: str, needed: str) -> tuple[Any, str]:
    axes = tuple(axis for axis, label in enumerate(labels) if label not in needed)
    kept = "".join(label for label in labels if label in needed)
    return np.sum(x, axes, x.dtype) if axes else x, kept


def _arrange(x: Any, labels: str, order: str) -> Any:
    """`x` with its axes in `order`, and an axis of size 1 for each label that it lacks."""
    moved = np.transpose(x, [labels.index(label) for label in order if label in labels])
    return np.expand_dims(moved, [axis for axis, label in enumerate(order) if label not in labels])


def _contract(a: Any, left: str, b: Any, right: str, needed: str) -> tuple[Any, str]:
    batch = "".join(label for label in left if label in right and label in needed)
    summed = "".join(label for label in left if label in right and label not in needed)
    rows = "".join(label for label in left if label not in right)
    columns = "".join(label for label in right if label not in left)
    labels = batch + rows + columns
    if not summed:
        return _arrange(a, left, labels) * _arrange(b, right, labels), labels
    # Shared axes may broadcast against each other.
    x, y = (
        _arrange(a, left, batch + summed + rows).value,
        _arrange(b, right, batch + summed + columns).value,
    )
    shared = len(batch + summed)
    common = broadcast([emit("splat", (), v.shape[:shared], value=np.array(0)) for v in (x, y)])[
        0
    ].shape

    def matrices(value: Value) -> Any:
        free = value.shape[shared:]
        sizes = [*common[: len(batch)], dims.product(common[len(batch) :]), dims.product(free)]
        return Tracer(retype(stretch(value, (*common, *free)), sizes))

    if batch:
        product = matmul(matrices(x).mT, matrices(y))
    else:
        depth = as_size(dims.product(common))
        wide: Any = Tracer(stretch(x, (*common, *x.shape[shared:])))
        wide = np.moveaxis(wide, range(shared), range(-shared, 0))
        product = matmul(wide.reshape(*wide.shape[: len(rows)], depth), matrices(y))
    return Tracer(
        retype(product.value, (*common[: len(batch)], *x.shape[shared:], *y.shape[shared:]))
    ), labels


@implements(np.vdot)
def vdot(a: Any, b: Any) -> Any:
    return matmul(lift(a).reshape(-1), lift(b).reshape(-1))


@implements(np.vecdot, np.linalg.vecdot)
def vecdot(x1: Any, x2: Any, *, axis: int = -1) -> Any:
    left, right = (moveaxis(lift(x), axis, -1) for x in (x1, x2))
    sizes = left.value.shape[-1], right.value.shape[-1]
    require(sizes[0] - sizes[1], "==", "vecdot got lengths ", sizes[0], " and ", sizes[1])
    products = left * right
    return np.sum(products, -1, products.dtype)


@implements(np.linalg.multi_dot)
def multi_dot(arrays: Any) -> Any:
    """Only the two ends may be vectors."""
    labels, arrays = string.ascii_lowercase, list(map(lift, arrays))
    terms = [labels[at : at + 2] for at in range(len(arrays))]
    terms[0], terms[-1] = terms[0][-arrays[0].ndim :], terms[-1][: arrays[-1].ndim]
    return einsum(",".join(terms), *arrays)
