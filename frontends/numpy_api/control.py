"""Branches and loops. Traced, they become regions of the program; untraced, plain Python."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from ...errors import CompileError, InputError
from ...scheduler.ir import dims
from ...scheduler.ir.dims import Dim
from ...scheduler.ir.indexing import under_views
from ...scheduler.ir.program import BOOL, Handle, Op, TensorType, Value, walk
from ..capture.builder import (
    Capture,
    Scope,
    active_capture,
    add_op,
    current,
    emit,
    listener,
    refuse,
    require,
)
from ..capture.const_eval import contents
from ..capture.shaping import cast, conform
from ..capture.tracer import Tracer, is_traced, lift
from ..capture.trees import leaves, map_tree, matching_leaves, outline, rebuild
from .state import current_value
from .ufuncs import convert, promoted


def _private(tree: Any) -> Any:
    """`tree` with arrays of its own, so that writes to them are seen nowhere else."""

    def copy(leaf: Any) -> Any:
        if isinstance(leaf, Tracer):
            other = Tracer(leaf.value, leaf.weak)
            other.is_scalar = leaf.is_scalar
            return other
        if not isinstance(leaf, np.ndarray):
            return leaf
        return np.array(leaf) if active_capture() is None else lift(leaf)

    return map_tree(copy, tree)


def _traced_once(body: Callable[..., Any], *args: Any) -> Any:
    """Call a function of the user's that a module may run any number of times."""
    watcher = listener()
    with nullcontext() if watcher is None else watcher.watching_body(body):
        return body(*args)


@contextmanager
def reopened(scope: Scope) -> Iterator[None]:
    """Add more to a block that has been captured."""
    scopes = current().scopes
    scopes.append(scope)
    scope.open = True
    try:
        yield
    finally:
        scopes.pop().open = False


def _condition(pred: Any) -> Value:
    value = lift(pred).value
    if value.tensor.size != 1:
        raise refuse(
            f"a condition must be one element, but got {value.type}; use `np.any` or `np.all`"
        )
    if isinstance(truth := _truth_in_sizes(value), dims.Expr):
        # So that a call need take no memory for a branch that its sizes rule out.
        value = emit("size", value=truth)
    return add_op("item", [cast(value, BOOL)], [Handle.SCALAR]).result


_EXCESS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "less": lambda a, b: b - a,
    "less_equal": lambda a, b: b - a + 1,
    "equal": lambda a, b: 1 - dims.maximum(a - b, b - a),
    "not_equal": lambda a, b: dims.maximum(a - b, b - a),
}
"""For each comparison, a size that is positive just where it holds."""
_LOGIC: dict[str, Callable[..., Dim]] = {
    "bitwise_and": dims.minimum,
    "bitwise_or": dims.maximum,
    "invert": lambda a: 1 - a,
}


def _truth_in_sizes(value: Value, depth: int = 4) -> Dim | None:
    """1 or 0, if `value` is one bool that only compares sizes."""
    op = under_views(value).op
    if op is None or op.name not in (*_EXCESS, *_LOGIC) or value.dtype != BOOL:
        return None
    if op.name in _LOGIC:
        parts = [_truth_in_sizes(operand, depth - 1) if depth else None for operand in op.operands]
        return None if None in parts else _LOGIC[op.name](*parts)
    left, right = map(contents, op.operands)
    if left is None or right is None or left.size != 1 or op.operands[0].dtype.kind != "i":
        return None
    return dims.minimum(dims.maximum(_EXCESS[op.name](left.item(), right.item()), 0), 1)


def _like(model: Any, tree: Any, what: str) -> list[Tracer]:
    found = matching_leaves(model, tree)
    if found is None:
        raise refuse(f"{what} must be {outline(model)}, but is {outline(tree)}")
    return [lift(leaf) for leaf in found]


def cond(pred: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *args: Any) -> Any:
    """`if_true(*args) if pred else if_false(*args)`, where `pred` may depend on the inputs.

    Both must return the same nest of arrays, with the same dtypes and ranks. They get copies.
    """
    if not is_traced(pred):
        return _private((if_true if pred else if_false)(*_private(args)))
    capture, test = current(), _condition(pred)
    with capture.nested() as first:
        tree = _traced_once(if_true, *_private(args))
        left = [(x, x.value) for x in map(lift, leaves(tree))]
    with capture.nested() as second:
        other = _traced_once(if_false, *_private(args))
        right = [(x, x.value) for x in _like(tree, other, "the result of if_false")]

    types, binds = [], []
    for (x, a), (y, b) in zip(left, right, strict=True):
        weak_kinds = [t.dtype.type(0).item() if t.weak else np.zeros((), t.dtype) for t in (x, y)]
        if len(a.shape) != len(b.shape) or not (a.dtype == b.dtype or x.weak or y.weak):
            raise refuse(f"the branches must give like arrays, but give {a.type} and {b.type}")
        shape = [
            p if p == q else capture.namer.fresh("size")
            for p, q in zip(a.shape, b.shape, strict=True)
        ]
        binds += [size for size, p in zip(shape, a.shape, strict=True) if size != p]
        types.append(TensorType(tuple(shape), np.result_type(*weak_kinds)))
    scopes = (first, second)
    changed = {
        s: None
        for scope in scopes
        for s, v in scope.states.items()
        if v is not scope.first_states[s]
    }
    before = [current_value(capture, state) for state in changed]
    for scope, pairs in zip(scopes, (left, right), strict=True):
        with reopened(scope):
            given = (Tracer(value, x.weak) for x, value in pairs)
            values = [convert(x, type.dtype) for x, type in zip(given, types, strict=True)]
            states = (scope.states.get(s, v) for s, v in zip(changed, before, strict=True))
            add_op("yield", [*values, *states])
    results = [*types, *(value.type for value in before)]
    op = add_op(
        "if",
        [test],
        results,
        [first.block, second.block],
        **({"binds": tuple(binds)} if binds else {}),
    )
    capture.scope.states.update(zip(changed, op.results[len(types) :], strict=True))
    weak = [x.weak and y.weak for (x, _), (y, _) in zip(left, right, strict=True)]
    return rebuild(tree, map(Tracer, op.results, weak))


Step = Callable[[Any], tuple[Any, Callable[[Any], Any]]]
"""Traces one iteration. Gives the next carry, and what to do with that once it is checked."""


def _loop_body(
    carry: Any, step: Step, varying: list[Dim] | None = None
) -> tuple[Scope, list[Tracer], list[Value], Any]:
    """Capture a body. Gives its scope, the first and next carry, and what `step` made of that.

    With `varying`, the carry may change its sizes, and the symbols for those are added to it.
    """
    capture, first = current(), [lift(leaf) for leaf in leaves(carry)]
    shapes = [list(x.value.shape) for x in first]
    while True:
        with capture.nested(loops=True) as scope:
            scope.block.arguments = [
                Value(TensorType(tuple(shape), x.dtype))
                for shape, x in zip(shapes, first, strict=True)
            ]
            arguments = map(Tracer, scope.block.arguments, (x.weak for x in first))
            given, finish = step(rebuild(carry, arguments))
            following = _like(carry, given, "the carry that a loop body returns")
            # A Python number takes the dtype that the body gives it, as it would untraced.
            settled = [
                (promoted([x, y]), y.weak) if x.weak else (x.dtype, False)
                for x, y in zip(first, following, strict=True)
            ]
            loosened = varying is not None and _loosen(shapes, following, varying)
            if settled == [(x.dtype, x.weak) for x in first] and not loosened:
                values = [
                    _fit_carry(x, y, shape, varying or ())
                    for x, y, shape in zip(first, following, shapes, strict=True)
                ]
                extra = finish(rebuild(carry, map(Tracer, values, (x.weak for x in first))))
                return scope, first, values, extra
        first = [
            Tracer(convert(x, dtype), weak) for x, (dtype, weak) in zip(first, settled, strict=True)
        ]


def _loosen(shapes: list[list[Dim]], following: Sequence[Tracer], varying: list[Dim]) -> bool:
    """Put a new symbol in `shapes` for each size that the body changes. False if there is none."""
    capture, count = current(), len(varying)
    inner = {*varying, *(name.dim for op in walk(capture.scope.block) for name in op.binds)}
    for shape, new in zip(shapes, following, strict=True):
        for axis, (old, size) in enumerate(zip(shape, new.value.shape, strict=False)):
            change = size - old
            differs = change != 0 and (dims.nonnegative(change) or dims.nonnegative(-change))
            unknown = any(name.dim in inner for name in dims.symbols(change))
            if (differs or unknown) and old not in varying:
                shape[axis] = capture.namer.fresh("size")
                varying.append(shape[axis])
    return len(varying) > count


def _fit_carry(
    first: Tracer, following: Tracer, shape: Sequence[Dim], varying: Sequence[Dim]
) -> Value:
    if (promoted([first, following]) if following.weak else following.dtype) != first.dtype:
        raise refuse(
            f"a carry must keep its dtype, but enters as {first.dtype} and comes back as "
            f"{following.dtype}; use `.astype`"
        )
    sizes = dict(enumerate(following.value.shape))
    wanted = [sizes.get(axis, size) if size in varying else size for axis, size in enumerate(shape)]
    return conform(convert(following, first.dtype), wanted, "the carry that comes back")


def close_loop(
    name: str, scope: Scope, first: Sequence[Value], following: Sequence[Value], **attrs: Any
) -> Op:
    """Add the loop, which carries the state variables that its body uses too."""
    capture, body = current(), scope.block
    states = list(scope.states)
    body.arguments += [scope.first_states[state] for state in states]
    body.ops.append(Op("yield", [*following, *scope.states.values()]))
    operands = [*first, *(current_value(capture, state) for state in states)]
    op = add_op(name, operands, [argument.type for argument in body.arguments], [body], **attrs)
    for state, result in zip(reversed(states), reversed(op.results), strict=False):
        if scope.states[state] is not scope.first_states[state]:
            capture.scope.states[state] = result
    return op


def while_loop(test: Callable[[Any], Any], body: Callable[[Any], Any], carry: Any) -> Any:
    """`while test(carry): carry = body(carry)`. The carry keeps its nesting, dtypes and ranks."""
    if active_capture() is None:
        while test(_private(carry)):
            carry = body(_private(carry))
        return _private(carry)
    going = _condition(test(_private(carry)))
    # The test comes at the end of the body, so that both are one submission.
    varying: list[Dim] = []

    def step(inner: Any) -> tuple[Any, Callable[[Any], Any]]:
        return _traced_once(body, inner), lambda after: _condition(_traced_once(test, after))

    scope, first, following, again = _loop_body(carry, step, varying)
    operands = [going, *(x.value for x in first)]
    binds = {"binds": tuple(varying)} if varying else {}
    op = close_loop("while", scope, operands, [again, *following], **binds)
    return rebuild(carry, map(Tracer, op.results, (x.weak for x in first)))


def _pair(result: Any) -> Any:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise refuse("the body of a scan must return a pair, (carry, y); y may be None")
    return result


def _row(whole: Value, number: Dim) -> dict[str, Any]:
    rank = len(whole.shape)
    return {"starts": (number, *[0] * (rank - 1)), "steps": (1,) * rank, "dropped": (0,)}


def stack_row(row: Value, count: Dim, counter: Dim) -> Value:
    """Have the loop that is being captured carry `count` rows, and write this step's."""
    current().scope.block.arguments.append(
        rows := Value(TensorType((count, *row.shape), row.dtype))
    )
    return emit("update", [rows, row], **_row(rows, counter))


def scan(body: Callable[[Any, Any], Any], carry: Any, xs: Any) -> tuple[Any, Any]:
    """For each `x` along the first axis of `xs`: `carry, y = body(carry, x)`.

    Returns the last carry, and the `y`s stacked. Each of `carry`, `xs` and `y` may be a nest.
    """
    if active_capture() is None:
        return _scan_untraced(body, carry, xs)
    sources = [lift(leaf).value for leaf in leaves(xs)]
    if not sources or not all(source.shape for source in sources):
        raise refuse("scan needs arrays with at least one axis to go along")
    count, counter = sources[0].shape[0], current().namer.fresh("step")
    for source in sources:
        require(source.shape[0] - count, "==", "scan got lengths ", count, " and ", source.shape[0])

    def step(inner: Any) -> tuple[Any, Callable[[Any], Any]]:
        rows = (Tracer(emit("slice", [v], v.shape[1:], **_row(v, counter))) for v in sources)
        following, y = _pair(_traced_once(body, inner, rebuild(xs, rows)))
        return following, lambda _: (y, [stack(lift(leaf).value) for leaf in leaves(y)])

    def stack(y: Value) -> Value:
        block = current().scope.block
        inner: set[Dim] = {name.dim for op in walk(block) for name in op.binds}
        if any(name.dim in inner for size in y.shape for name in dims.symbols(size)):
            raise refuse("the y of a scan must have the same shape at every step")
        return stack_row(y, count, counter)

    scope, first, following, (y, stacks) = _loop_body(carry, step)
    operands = [*(x.value for x in first), *(emit("empty", (), v.shape, v.dtype) for v in stacks)]
    op = close_loop("for", scope, operands, [*following, *stacks], count=count, binds=(counter,))
    last = rebuild(carry, map(Tracer, op.results, (x.weak for x in first)))
    return last, rebuild(y, map(Tracer, op.results[len(first) :]))


def _scan_untraced(body: Callable[[Any, Any], Any], carry: Any, xs: Any) -> tuple[Any, Any]:
    xs = map_tree(np.asarray, xs)
    lengths = {leaf.shape[:1] for leaf in leaves(xs)}
    if len(lengths) != 1 or lengths == {()}:
        raise InputError(f"scan needs arrays of one length, but got lengths {sorted(lengths)}")
    ys = []
    for position in range(*lengths.pop()):
        x = rebuild(xs, [leaf[position] for leaf in leaves(xs)])
        carry, y = _pair(body(_private(carry), _private(x)))
        ys.append(_private(y))
    if ys:
        columns = zip(*(matching_leaves(ys[0], y) or () for y in ys), strict=True)
        return _private(carry), rebuild(ys[0], map(np.stack, columns))
    # With no step to run, only a capture can tell what the steps would have given.
    capture = Capture()
    try:
        with capture.active(), capture.nested():
            stacks = scan(body, carry, xs)[1]
    except CompileError as error:
        error.add_note("A scan with no steps traces its body, to learn the shapes of its results.")
        raise
    return _private(carry), map_tree(lambda stack: np.empty(stack.shape, stack.dtype), stacks)
