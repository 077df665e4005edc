"""Writes the code for one element of any value in an executable, by asking for its operands'."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

from ....scheduler.ir import dims
from ....scheduler.ir.dims import Dim
from ....scheduler.ir.elementwise import ELEMENTWISE, identity
from ....scheduler.ir.indexing import (
    Index,
    delinearize,
    linearize,
    operand_indices,
    reduced_lengths,
    symbols_in,
    through_views,
    window_index,
)
from ....scheduler.ir.op_rules import checked_indices
from ....scheduler.ir.program import INDEX, Block, DType, Op, Value
from ....scheduler.ir.windows import windows_of
from .memory import Memory
from .numbers import apply, cast, from_words, literal, narrowed, to_words, type_of, wide
from .shader import Nesting, Shader

_RUN_TERMS = 128
"""A thread adds floats in runs of so many, so that the error grows slowly with their number."""
_GATHERERS = 8
"""This many threads of a team each combine a share of its partial results."""


class Elements:
    def __init__(self, body: Block, shader: Shader, memory: Memory, threads: int) -> None:
        self.shader, self.memory, self.threads = shader, memory, threads
        self.thread = shader.bind("i32(lane)", threads)
        self.is_team = False
        """Whether the threads of a workgroup share each reduction that they all need."""
        self.given: dict[Value, str] = {}
        """Values that a kernel has computed itself, for the element that it is about to store."""
        checks = ((op, n) for op in body.ops for n in range(len(checked_indices(op))))
        self.checks = {check: number for number, check in enumerate(checks)}

    def element(self, value: Value, index: Index) -> str:
        value, index = through_views(value, index)
        if value in self.given:
            return self.given[value]

        def write() -> str:
            if value.op is None:
                return self.memory.load(value, linearize(index, value.shape), value.dtype)
            return self.shader.let(LOWERINGS[value.op.name](self, value.op, index))

        return self.shader.once((value, index), symbols_in(index), write)

    def write(self, store: Op, index: Index, value: str | None = None) -> None:
        """Do a plain `store` for the element of its patch at `index`."""
        target, patch = store.operands
        offset = linearize(window_index(store, index), target.shape)
        self.memory.store(target, offset, target.dtype, value or self.element(patch, index))

    def guarded(self, conditions: Sequence[str], dtype: DType, value: Callable[[], str]) -> str:
        """The value, or zero unless all `conditions` hold."""
        if not conditions:
            return value()
        result = self.shader.var(literal(0, dtype))
        with self.shader.when(*conditions):
            self.shader.add(f"{result} = {value()};")
        return result

    def positions(self, op: Op, index: Index) -> tuple[Index, list[str]]:
        """Where a gather reads or a scatter writes, and the conditions for that to be in bounds."""
        lookups = iter(enumerate(checked_indices(op)))
        at, conditions = list[Dim](), []
        for size, axis in zip(op.operands[0].shape, op.attrs["axes"], strict=True):
            if axis >= 0:
                at.append(index[axis])
            else:
                number, lookup = next(lookups)
                position, is_inside = self._lookup(self.checks[op, number], lookup, index, size)
                at.append(position)
                conditions.append(is_inside)
        return tuple(at), conditions

    def _lookup(self, check: int, lookup: Value, index: Index, size: Dim) -> tuple[Dim, str]:
        lookup, index = through_views(lookup, index)
        shader = self.shader

        def write() -> tuple[Dim, str]:
            given, bound = self.element(lookup, index), shader.number(size)
            wide_bound = f"widened_i32({bound})"
            is_inside = shader.let(f"{given} >= -{wide_bound} && {given} < {wide_bound}")
            with shader.when(f"!{is_inside}"):
                self.memory.report(check, bound, to_words(given, INDEX))
            position = f"i32({given}) + select(0, {bound}, i32({given}) < 0)"
            return shader.bind(f"select(0, {position}, {is_inside})", size), is_inside

        return shader.once((check, lookup, index), symbols_in(index), write)

    def fold(self, combine: str, dtype: DType, count: Dim, term: Callable[[Dim], str]) -> str:
        """Combine so many terms, in the wide type."""
        shader, dtype = self.shader, wide(dtype)
        is_shared = self.is_team and shader.is_uniform
        total = shader.var(literal(identity(combine, dtype), dtype))

        def take(value: str, into: str = total) -> None:
            shader.add(f"{into} = {apply(combine, dtype, [into, value])};")

        start, step = (self.thread, self.threads) if is_shared else (0, 1)
        run = _RUN_TERMS * step
        if (combine, dtype.kind) == ("add", "f") and not dims.nonnegative(
            run - dims.highest(count)
        ):
            with shader.loop(count, step=run) as first:
                partial = shader.var(literal(0, dtype))
                stop, limit = dims.minimum(first + run, count), shader.limit_of(count)
                with shader.loop(stop, first + start, step, limit) as number:
                    take(term(number), partial)
                take(partial)
        else:
            with shader.loop(count, start, step) as number:
                take(term(number))
        if is_shared:
            partials, thread = self.publish(total, dtype), shader.number(self.thread)
            with shader.when(f"{thread} < {_GATHERERS}"):
                with shader.loop(self.threads, self.thread + _GATHERERS, _GATHERERS) as other:
                    take(f"{partials}[{shader.number(other)}]")
                shader.add(f"{partials}[{thread}] = {total};")
            shader.add("workgroupBarrier();", f"{total} = {partials}[0];")
            for other in range(1, _GATHERERS):
                take(f"{partials}[{other}]")
        return total

    def publish(self, value: str, dtype: DType) -> str:
        """An array with each thread's `value`, until the next is published."""
        shader, kind = self.shader, type_of(dtype)
        array = shader.shared(f"{kind}_partials", kind, self.threads)
        own = f"{array}[{shader.number(self.thread)}] = {value};"
        shader.add("workgroupBarrier();", own, "workgroupBarrier();")
        return array

    def tap(self, op: Op, index: Index, taps: Sequence[Dim]) -> tuple[Index, list[str]]:
        """Where a tap lies, but for its channel, and the conditions for it to be inside."""
        axes = windows_of(op)
        at = [axis.position(*pair) for axis, *pair in zip(axes, index[1:], taps, strict=False)]
        conditions = [
            condition
            for axis, position in zip(axes, at, strict=True)
            for condition in ([] if axis.stays_inside else self.shader.within(position, axis.size))
        ]
        return (index[0], *at), conditions


def _operands(elements: Elements, op: Op, index: Index) -> list[str]:
    return [elements.element(operand, index) for operand in op.operands]


def _elementwise(elements: Elements, op: Op, index: Index) -> str:
    return apply(op.name, op.operands[0].dtype, _operands(elements, op, index))


def _cast(elements: Elements, op: Op, index: Index) -> str:
    (value,) = _operands(elements, op, index)
    return cast(value, op.operands[0].dtype, op.result.dtype)


def _where(elements: Elements, op: Op, index: Index) -> str:
    condition, yes, no = _operands(elements, op, index)
    return f"select({no}, {yes}, {condition})"


def _size(elements: Elements, op: Op, index: Index) -> str:
    value, number = op.attrs["value"], elements.shader.number
    words = [f"u32({number(each)})" for each in (value, dims.floordiv(value, 2**32))]
    return from_words(words, "0u", INDEX)


def _concat(elements: Elements, op: Op, index: Index) -> str:
    shader, axis = elements.shader, op.attrs["axis"]
    result = shader.var(literal(0, wide(op.result.dtype)))
    for piece, at in operand_indices(op, index, ""):
        position, size = at[axis], piece.shape[axis]
        if not (dims.nonnegative(-1 - position) or dims.nonnegative(position - size)):
            with shader.when(*shader.within(position, size)):
                inside = (*at[:axis], shader.bind(shader.number(position), size), *at[axis + 1 :])
                shader.add(f"{result} = {elements.element(piece, inside)};")
    return result


def _gather(elements: Elements, op: Op, index: Index) -> str:
    at, conditions = elements.positions(op, index)
    return elements.guarded(
        conditions, wide(op.result.dtype), lambda: elements.element(op.operands[0], at)
    )


def _reduce(elements: Elements, op: Op, index: Index) -> str:
    (source,), lengths = op.operands, reduced_lengths(op)
    elements.shader.extents.add(dims.product(lengths.values()))
    starts = {axis: index[axis] * length for axis, length in lengths.items()}
    if "chunks" in op.attrs:
        lengths = {a: dims.minimum(n, source.shape[a] - starts[a]) for a, n in lengths.items()}

    def term(number: Dim) -> str:
        at = list(index)
        for axis, step in zip(lengths, delinearize(number, list(lengths.values())), strict=True):
            at[axis] = starts[axis] + step
        return elements.element(source, tuple(at))

    count = dims.product(lengths.values())
    return narrowed(elements.fold(op.attrs["combine"], source.dtype, count, term), source.dtype)


@contextlib.contextmanager
def _taps(elements: Elements, op: Op, index: Index) -> Iterator[tuple[Index, Index]]:
    """Loops over the taps of a window that lie inside its operand, and gives where they lie."""
    with contextlib.ExitStack() as scopes:
        taps = tuple(scopes.enter_context(elements.shader.loop(a.length)) for a in windows_of(op))
        at, conditions = elements.tap(op, index, taps)
        with elements.shader.when(*conditions):
            yield taps, at


def _pool(elements: Elements, op: Op, index: Index) -> str:
    combine, dtype = op.attrs["combine"], op.result.dtype
    total = elements.shader.var(literal(identity(combine, dtype), dtype))
    with _taps(elements, op, index) as (_, at):
        value = elements.element(op.operands[0], (*at, index[-1]))
        elements.shader.add(f"{total} = {apply(combine, dtype, [total, value])};")
    return total


def _conv(elements: Elements, op: Op, index: Index) -> str:
    """For groups that are too narrow for a GEMM, as in a depthwise convolution."""
    (x, weight), shader = op.operands, elements.shader
    depth, features = weight.shape[-2:]
    first = dims.floordiv(index[-1], dims.floordiv(features, op.attrs["groups"])) * depth
    total = shader.var(literal(0, op.result.dtype))
    with _taps(elements, op, index) as (taps, at), shader.loop(depth) as channel:
        left = elements.element(x, (*at, first + channel))
        right = elements.element(weight, (*taps, channel, index[-1]))
        shader.add(f"{total} += {left} * {right};")
    return total


def _descend(elements: Elements, op: Op, index: Index) -> str:
    (rows, table), bits, shader = op.operands, op.attrs["bits"], elements.shader
    slot = shader.var(shader.number(index[1]))
    with shader.block("loop", Nesting.LOOP):
        at = shader.bind(slot)
        word, threshold = (elements.element(table, (at, column)) for column in (0, 1))
        value = elements.element(rows, (index[0], shader.bind(f"i32({word} & {2**bits - 1})")))
        limit = f"bitcast<{type_of(rows.dtype)}>({threshold})"
        goes_left = apply("less_equal", rows.dtype, [value, limit])
        following = shader.let(f"i32({word} >> {bits}u) + i32(!{goes_left})")
        shader.add(f"if {following} == {slot} {{ break; }}", f"{slot} = {following};")
    return slot


LOWERINGS: dict[str, Callable[[Elements, Op, Index], str]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    "cast": _cast,
    "from_bfloat16": lambda elements, op, index: _operands(elements, op, index)[0],
    "where": _where,
    "splat": lambda elements, op, index: literal(op.attrs["value"], op.result.dtype),
    "empty": lambda elements, op, index: literal(0, op.result.dtype),
    "size": _size,
    "iota": lambda elements, op, index: f"widened_i32({elements.shader.number(index[0])})",
    "concat": _concat,
    "gather": _gather,
    "reduce": _reduce,
    "pool": _pool,
    "conv": _conv,
    "descend": _descend,
}
