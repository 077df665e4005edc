"""Branches and loops."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ....scheduler.ir import dims
from ....scheduler.ir.dims import Dim
from ....scheduler.ir.program import BOOL, INDEX, Handle, TensorType, Value, walk
from ...capture.builder import add_op, current, emit, require
from ...capture.shaping import retype
from ...capture.tracer import Tracer, lift
from ...numpy_api.control import close_loop, scan
from ..branching import Draft, join
from ..node import Node, NoLowering, known, operator
from ..sequence import Stack
from ..values import Text


@operator("If")
def if_(node: Node, condition: Any) -> Any:
    if (decided := known(condition)) is not None:
        return node["then_branch" if decided.item() else "else_branch"]()
    return join(condition.reshape(()), Draft(node["then_branch"]), Draft(node["else_branch"]))


@operator("Scan")
def scan_(node: Node, *inputs: Any) -> Any:
    if node.opset < 9:
        raise NoLowering("the form that it had before opset 9 is not supported")
    kept = len(inputs) - node["num_scan_inputs"]

    def layouts(side: str, items: Sequence[Any]) -> Any:
        axes, turned = (
            node.get(f"scan_{side}_{name}") or [0] * len(items) for name in ("axes", "directions")
        )
        return zip(items, axes, (slice(None, None, -1 if t else 1) for t in turned), strict=True)

    def step(state: list[Any], rows: list[Any]) -> tuple[Any, Any]:
        results = _tensors(node["body"](*state, *rows))
        return results[:kept], results[kept:]

    sources = [np.moveaxis(x, axis, 0)[way] for x, axis, way in layouts("input", inputs[kept:])]
    last, stacks = scan(step, list(inputs[:kept]), sources)
    return [*last, *(np.moveaxis(y[way], 0, axis) for y, axis, way in layouts("output", stacks))]


def _tensors(items: Sequence[Any]) -> list[Any]:
    if not all(isinstance(item, Tracer) and not isinstance(item, Text) for item in items):
        raise NoLowering("its body must give tensors of numbers here")
    return list(items)


@operator("Loop")
def loop(node: Node, limit: Any = None, condition: Any = None, *carried: Any) -> Any:
    """A sequence goes round as the two tensors of a `Stack`."""
    if not any(isinstance(item, tuple | Stack) for item in carried):
        return _loop(node["body"], limit, condition, _tensors(carried))
    first, count = _with_stacks(node["body"], carried), len(carried)

    def flat(items: Sequence[Any]) -> list[Any]:
        return [x for item in items for x in (item.parts if isinstance(item, Stack) else [item])]

    def nested(tensors: Sequence[Any]) -> list[Any]:
        rest = iter(tensors)
        own = [
            Stack(next(rest), next(rest), model.even) if isinstance(model, Stack) else next(rest)
            for model in first
        ]
        return [*own, *rest]

    def body(number: Any, flag: Any, *state: Any) -> list[Any]:
        again, *results = node["body"](number, flag, *nested(state))
        for at, old in enumerate(first):
            if isinstance(old, Stack):
                results[at] = new = Stack.of(results[at], old)
                even[at] = tuple(map(all, zip(old.even, new.even, strict=True)))
        return [again, *flat(results[:count]), *results[count:]]

    def build() -> Any:
        return _loop(body, limit, condition, _tensors(flat(first)))

    while True:
        even: dict[int, tuple[bool, ...]] = {}
        draft = Draft(build)
        if all(first[at].even == flags for at, flags in even.items()):
            return nested(draft.commit())
        first = [replace(x, even=even[at]) if at in even else x for at, x in enumerate(first)]


def _with_stacks(body: Callable[..., list[Any]], carried: Sequence[Any]) -> list[Any]:
    """Only a trial of the body tells what an empty sequence is going to hold."""
    items = [Stack.of(item) if isinstance(item, tuple) and item else item for item in carried]
    if not any(isinstance(item, tuple) for item in items):
        return items

    def step() -> list[Any]:
        number, flag = (Tracer(emit("empty", (), (), dtype)) for dtype in (INDEX, BOOL))
        pairs = zip(items, body(number, flag, *items)[1:], strict=False)
        return [Stack.of(new) if isinstance(old, tuple) else None for old, new in pairs]

    trial = Draft(step)
    inner = {name for op in walk(trial.scope.block) for name in op.binds}
    pairs = zip(items, trial.results, strict=True)
    return [old if new is None else new.emptied(inner) for old, new in pairs]


def _loop(body: Callable[..., list[Any]], limit: Any, condition: Any, carried: list[Any]) -> Any:
    going = lift(True) if condition is None else condition.reshape(())
    count = len(carried)

    def goes_on(number: Any, flag: Any) -> Value:
        both = flag if limit is None else flag & (number < limit.reshape(()))
        return add_op("item", [both.value], [Handle.SCALAR]).result

    def step(number: Any, flag: Any, *state: Any) -> tuple[Value, list[Any], list[Any]]:
        again, *results = _tensors(body(number, flag, *state))
        # As in onnxruntime, this counts even if the loop began with no condition.
        flag = again.reshape(())
        return goes_on(number + 1, flag), [number + 1, flag, *results[:count]], results[count:]

    start = lift(np.int64(0))
    return _repeat(goes_on(start, going), [start, going, *carried], step)[2:]


def _repeat(
    going: Value, first: list[Any], step: Callable[..., tuple[Value, list[Any], list[Any]]]
) -> list[Any]:
    """A loop whose carry may change its sizes. Gives the last carry, then the stacked rows.

    `step` gives whether to go on, the next carry, and the rows.
    """
    capture = current()
    shapes: list[list[Dim]] = [list(item.value.shape) for item in first]
    varying: list[Dim] = []
    while True:
        with capture.nested(loops=True) as scope:
            body = scope.block
            body.arguments = [
                Value(TensorType(tuple(shape), item.dtype))
                for shape, item in zip(shapes, first, strict=True)
            ]
            again, following, rows = step(*map(Tracer, body.arguments))
            settled = len(varying)
            for shape, old, new in zip(shapes, first, following, strict=True):
                if (old.ndim, old.dtype) != (new.ndim, new.dtype):
                    raise NoLowering(f"a loop cannot turn {old.value.type} into {new.value.type}")
                for axis, size in enumerate(new.value.shape):
                    if size != shape[axis] and shape[axis] not in varying:
                        shape[axis] = capture.namer.fresh("size")
                        varying.append(shape[axis])
            if len(varying) > settled:
                continue
            inner = {*varying, *(name.dim for op in walk(body) for name in op.binds)}
            following += [_stack(row, inner, varying) for row in rows]
            yielded = [item.value for item in following]
        types = [argument.tensor for argument in body.arguments]
        stacks = [
            emit("empty", (), [0 if size in varying else size for size in type.shape], type.dtype)
            for type in types[len(first) :]
        ]
        operands = [going, *(item.value for item in first), *stacks]
        binds = {"binds": tuple(varying)} if varying else {}
        op = close_loop("while", scope, operands, [again, *yielded], **binds)
        return list(map(Tracer, op.results[: len(types)]))


def _stack(row: Any, inner: set[Dim], varying: list[Dim]) -> Any:
    """Carry the rows so far round the loop, and add `row` to them.

    `inner` are the sizes that exist only inside the loop. New ones are added to `varying`.
    """
    capture, shape = current(), []
    for size in (None, *row.value.shape):
        if size is None or any(name.dim in inner for name in dims.symbols(size)):
            varying.append(size := capture.namer.fresh("size"))
        shape.append(size)
    capture.scope.block.arguments.append(earlier := Value(TensorType(tuple(shape), row.dtype)))
    for old, new in zip(shape[1:], row.value.shape, strict=True):
        require(shape[0] * (old - new), "==", "what a loop stacks must keep its shape")
    return np.concatenate([Tracer(retype(earlier, (shape[0], *row.value.shape))), row[None]])
