"""Branches and loops."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ....scheduler.ir import dims
from ....scheduler.ir.dims import Dim
from ....scheduler.ir.indexing import under_views
from ....scheduler.ir.program import BOOL, INDEX, Handle, Op, TensorType, Value, walk
from ...capture.builder import add_op, current, emit, require
from ...capture.const_eval import contents
from ...capture.shaping import piece, retype
from ...capture.tracer import Tracer, as_dim, lift
from ...numpy_api.arranging import full
from ...numpy_api.control import close_loop, reopened, scan, stack_row, while_loop
from ..branching import Draft, join
from ..node import Node, NoLowering, Subgraph, known, operator
from ..sequence import Stack
from ..sizes import named
from ..values import Text

FIRST_ROWS = 4
"""The room that a loop starts with for what it stacks, if it does not know its length."""
MAX_PEELED = 2
"""Paddle's exports begin some tensors as scalars, which the first steps replace."""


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
    own_body = _taking_scalars(node["body"])
    if not any(isinstance(item, tuple | Stack) for item in carried):
        return _loop(own_body, limit, condition, _tensors(carried))
    first, count = _with_stacks(own_body, carried), len(carried)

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
        again, *results = own_body(number, flag, *nested(state))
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


def _taking_scalars(body: Subgraph) -> Callable[..., list[Any]]:
    """As in onnxruntime, a body that does not declare its number or condition a scalar gets [1]."""

    def run(number: Any, flag: Any, *carried: Any) -> list[Any]:
        pairs = zip((number, flag), body.ranks, strict=False)
        return body(*(x.reshape(1) if rank else x for x, rank in pairs), *carried)

    return run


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


class _ChangesRank(NoLowering):
    """A step turns a carried number into a tensor of another rank."""


def _loop(
    body: Callable[..., list[Any]], limit: Any, condition: Any, carried: list[Any], peeled: int = 0
) -> Any:
    """Gives the last carry, then the stacked rows."""
    going = lift(True) if condition is None else condition.reshape(())
    try:
        step = _Step(body, [lift(np.int64(0)), going, *carried])
    except _ChangesRank:
        if peeled == MAX_PEELED:
            raise
        return _peeling(body, limit, going, carried, peeled + 1)
    is_counted = limit is not None and _is_true(going) and step.keeps_its_flag()
    # Without rows to stack, a limit that is data is not worth the host's wait for it.
    if is_counted and step.has_even_rows() and (step.rows or contents(limit.value) is not None):
        return _counted(step, dims.maximum(as_dim(limit), 0))
    if step.rows and step.has_even_rows() and not step.varying:
        return _in_rounds(body, step, limit)
    return _tested(step, limit)


def _peeling(
    body: Callable[..., list[Any]], limit: Any, going: Any, carried: list[Any], peeled: int
) -> list[Any]:
    """The first step by itself, and a loop of the others. Ranks change even with no step."""
    zero, count = lift(np.int64(0)), len(carried)
    types: list[TensorType] = []

    def with_steps() -> list[Any]:
        again, *first = _tensors(body(zero, going, *carried))
        left = None if limit is None else limit - 1
        rest = _loop(lambda number, *x: body(number + 1, *x), left, again, first[:count], peeled)
        rows = zip(first[count:], rest[count:], strict=True)
        stacks = (np.concatenate([row[None], _with_rows_like(later, row)]) for row, later in rows)
        results: list[Any] = [*rest[:count], *stacks]
        types.extend(each.value.tensor for each in results)
        return results

    def without_steps() -> list[Any]:
        pairs = zip(carried, (len(each.shape) for each in types), strict=False)
        results = [x if x.ndim == rank else x.reshape([1] * rank) for x, rank in pairs]
        for stack in types[count:]:
            sizes = (size if isinstance(size, int) else 0 for size in stack.shape[1:])
            results.append(full((0, *sizes), 0, stack.dtype))
        return results

    return join(_goes_on(zero, going, limit), Draft(with_steps), Draft(without_steps))


def _with_rows_like(stack: Any, row: Any) -> Any:
    """A stack that has no rows yet may have other sizes."""
    if stack.ndim != row.ndim + 1:
        raise NoLowering("what a loop stacks must keep its rank")
    count, *sizes = stack.value.shape
    for old, new in zip(sizes, row.value.shape, strict=True):
        require(count * (old - new), "==", "what a loop stacks must keep its shape")
    return Tracer(retype(stack.value, (count, *row.value.shape)))


def _is_true(flag: Any) -> bool:
    return (decided := known(flag)) is not None and bool(decided.item())


class _Step:
    """The body of a Loop. It carries its number and its condition first, and may change sizes."""

    def __init__(self, body: Callable[..., list[Any]], first: list[Any]) -> None:
        capture = current()
        self.first = [item.value for item in first]
        self.varying: list[Dim] = []
        shapes = [list(value.shape) for value in self.first]
        while True:
            with capture.nested(loops=True) as self.scope:
                self.scope.block.arguments = [
                    Value(TensorType(tuple(shape), value.dtype))
                    for shape, value in zip(shapes, self.first, strict=True)
                ]
                number, *others = map(Tracer, self.scope.block.arguments)
                again, *results = _tensors(body(number, *others))
                # As in onnxruntime, `again` counts even if the loop began with no condition.
                values = [item.value for item in (number + 1, again.reshape(()), *results)]
                self._is_always_true = _is_true(again)
            self.following, self.rows = values[: len(first)], values[len(first) :]
            if not self._loosen(shapes):
                break
        bound = (name.dim for op in walk(self.scope.block) for name in op.binds)
        self.inner = {*self.varying, *bound}
        """The sizes that exist only inside the loop."""

    def _loosen(self, shapes: list[list[Dim]]) -> bool:
        """Put a new symbol in `shapes` for each size that the body changes. False if none does."""
        settled = len(self.varying)
        for shape, old, new in zip(shapes, self.first, self.following, strict=True):
            if (len(old.shape), old.dtype) != (len(new.shape), new.dtype):
                is_number = old.dtype == new.dtype and old.tensor.size == 1
                problem = _ChangesRank if is_number else NoLowering
                raise problem(f"a loop cannot turn {old.type} into {new.type}")
            for axis, size in enumerate(new.shape):
                if size != shape[axis] and shape[axis] not in self.varying:
                    shape[axis] = current().namer.fresh("size")
                    self.varying.append(shape[axis])
        return len(self.varying) > settled

    def keeps_its_flag(self) -> bool:
        """Whether a condition that is true stays so."""
        passes_it_on = under_views(self.following[1]) is self.scope.block.arguments[1]
        return self._is_always_true or passes_it_on

    def has_even_rows(self) -> bool:
        sizes = (size for row in self.rows for size in row.shape)
        return not any(name.dim in self.inner for size in sizes for name in dims.symbols(size))


def _counted(step: _Step, count: Dim) -> list[Any]:
    """A loop that only its limit ends. Each step writes its rows in place."""
    block, counter = step.scope.block, current().namer.fresh("step")
    # The counter takes the place of the number, which is then carried no more.
    numbering = Op("size", attrs={"value": counter}).adopt([block.arguments.pop(0)])
    block.ops.insert(0, numbering)
    with reopened(step.scope):
        stacks = [stack_row(row, count, counter) for row in step.rows]
    first = [*step.first[1:], *(emit("empty", (), each.shape, each.dtype) for each in stacks)]
    following, binds = [*step.following[1:], *stacks], (counter, *step.varying)
    op = close_loop("for", step.scope, first, following, count=count, binds=binds)
    return list(map(Tracer, op.results[1 : len(first)]))


def _goes_on(number: Any, flag: Any, limit: Any) -> Any:
    return flag if limit is None else flag & (number < limit.reshape(()))


def _in_rounds(body: Callable[..., list[Any]], step: _Step, limit: Any) -> list[Any]:
    """A loop that data ends, and that stacks rows of one shape.

    Each round doubles the room for those, and takes steps that write in place until it is full.
    """
    carried = len(step.first) - 2

    def advance(state: Any) -> Any:
        (number, flag, *values), stacks = state
        again, *results = _tensors(body(number, flag, *values))
        for stack, row in zip(stacks, results[carried:], strict=True):
            stack[number] = row
        return [number + 1, again.reshape(()), *results[:carried]], stacks

    def has_room(state: Any) -> Any:
        (number, flag, *_), stacks = state
        return _goes_on(number, flag, limit) & (number < stacks[0].shape[0])

    def one_round(state: Any) -> Any:
        values, stacks = state
        more = stacks[0].shape[0] + FIRST_ROWS
        grown = [np.concatenate([x, full((more, *x.shape[1:]), 0, x.dtype)]) for x in stacks]
        return while_loop(has_room, advance, (values, grown))

    empties = [Tracer(emit("empty", (), (0, *row.shape), row.dtype)) for row in step.rows]
    first = list(map(Tracer, step.first)), empties
    (steps, _, *last), stacks = while_loop(
        lambda state: _goes_on(state[0][0], state[0][1], limit), one_round, first
    )
    count = named(as_dim(steps), "a loop cannot take fewer than no steps")
    return [*last, *(Tracer(piece(x.value, 0, 0, count)) for x in stacks)]


def _tested(step: _Step, limit: Any) -> list[Any]:
    """A loop whose number of steps comes from data. Each step copies the rows so far."""

    def goes_on(number: Value, flag: Value) -> Value:
        both = _goes_on(Tracer(number), Tracer(flag), limit)
        return add_op("item", [both.value], [Handle.SCALAR]).result

    varying = step.varying
    with reopened(step.scope):
        again = goes_on(*step.following[:2])
        stacks = [_stack(Tracer(row), step.inner, varying).value for row in step.rows]
    empties = [
        emit("empty", (), [0 if size in varying else size for size in each.shape], each.dtype)
        for each in step.scope.block.arguments[len(step.first) :]
    ]
    first = [goes_on(*step.first[:2]), *step.first, *empties]
    binds = {"binds": tuple(varying)} if varying else {}
    op = close_loop("while", step.scope, first, [again, *step.following, *stacks], **binds)
    return list(map(Tracer, op.results[2 : len(first) - 1]))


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
    return np.concatenate([_with_rows_like(Tracer(earlier), row), row[None]])
