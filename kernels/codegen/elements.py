"""Writes the code for one element of any value in an executable, by asking for its operands'."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...scheduler.ir import dims
from ...scheduler.ir.dims import Dim
from ...scheduler.ir.elementwise import ELEMENTWISE
from ...scheduler.ir.indexing import (
    Index,
    linearize,
    operand_indices,
    symbols_in,
    through_views,
    window_index,
)
from ...scheduler.ir.op_rules import checked_indices
from ...scheduler.ir.program import Function, Op, Value
from .arithmetic import any_true, apply, cast, kind_of
from .assembly import Code, Register
from .functions import one_plus_exp, rough_erf, rough_one_plus_exp
from .launch_args import Argument, LaunchArgs, Status
from .reductions import skipping_to_first, sought_by, write_reduction
from .scopes import CACHE_LINE, Guard, Scopes

STREAMED_BYTES = 256 << 10
"""An operand that is surely smaller than this is not fetched ahead."""

Source = Callable[[Index], Register | None]


def always(value: Register) -> Source:
    return lambda index: value


class Context(NamedTuple):
    """What a kernel is called with."""

    launch: Register
    arguments: Register
    scratch: Register


class Bindings(dict[Value, Register]):
    """The address of each binding. It is read if it is needed, at the place where this is made."""

    def __init__(self, executable: Function, context: Context) -> None:
        self._code = code = context.launch.code
        self._lines, self._bindings = code.lines, executable.body.arguments
        self._launch, self._arguments = context.launch.pointer(), context.arguments.pointer()
        first = 3 * len(self._bindings)
        self.sizes = [self._slot(first + n) for n in range(len(executable.attrs["sizes"]))]

    def _word(self, table: Register, number: Register) -> Register:
        return self._code.emit("ptr", 0, f"getelementptr i64, {table}, {number}").load()

    def _argument(self, number: int) -> Register:
        return self._word(self._arguments, self._code.constant(Argument.BINDINGS + number))

    def _slot(self, number: int) -> Register:
        return self._word(self._launch, self._argument(number))

    def __missing__(self, binding: Value) -> Register:
        first = 3 * self._bindings.index(binding)
        with self._code.into(self._lines):
            self[binding] = self._slot(first) + self._slot(first + 1) + self._argument(first + 2)
        return self[binding]


class Elements(Scopes):
    """The elements of one executable, for one launch."""

    def __init__(
        self,
        code: Code,
        executable: Function,
        vector_width: int,
        context: Context,
        bases: Mapping[Value, Register],
        sizes: Sequence[Register],
    ) -> None:
        super().__init__(code, context.scratch, vector_width)
        self.context = context
        self.streams = False
        """Whether large operands are gone through in order, and are worth fetching ahead."""
        self.is_rough = False
        """Whether the values are an activation below the highest precision. 1e-4 is enough."""
        self.pieces: dict[Op, int] = {}
        """For some concats, the piece that the loop which is being written stays within."""
        self.sources: dict[Value, Source] = {}
        """Values that a kernel has put in memory itself. A source may decline by giving None."""
        self.on_reduce: dict[Op, Callable[[Index, Register], None]] = {}
        """Told of each element that a reduction takes in."""
        body = executable.body
        checks = ((op, n) for op in body.ops for n in range(len(checked_indices(op))))
        self._checks = {check: number for number, check in enumerate(checks)}
        self.bases = bases
        for size, value in zip(executable.attrs["sizes"], sizes, strict=True):
            self.bind(value, name=dims.as_symbol(size))

    def element(self, value: Value, index: Index, guard: Guard = ()) -> Register:
        value, index = through_views(value, index)

        def write() -> Register:
            if value in self.sources and (found := self.sources[value](index)) is not None:
                return found
            if value.op is None:
                offset = linearize(index, value.shape)
                return self.load(
                    self.bases[value], offset, value.dtype, guard, self._streamed(value)
                )
            return LOWERINGS[value.op.name](self, value.op, index, guard)

        return self.once((value, index, guard), symbols_in((*index, *guard)), write)

    def _streamed(self, binding: Value) -> Dim:
        small = dims.nonnegative(STREAMED_BYTES - binding.tensor.nbytes)
        return binding.tensor.size if self.streams and not small else 0

    def address(self, value: Value, index: Index) -> Register:
        """Where an element of a view of a binding is."""
        binding, at = through_views(value, index)
        return (
            self.bases[binding] + self.number(linearize(at, binding.shape)) * value.dtype.itemsize
        )

    def prefetch(self, value: Value, index: Index, count: int) -> None:
        """Fetch ahead `count` elements from `index` on, if `value` is a view of a large binding."""
        binding, at = through_views(value, index)
        if binding.op is None and not dims.nonnegative(STREAMED_BYTES - binding.tensor.nbytes):
            size = value.dtype.itemsize
            first = self.number(linearize(at, binding.shape), first_only=True) * size
            for line in range(0, count * size, CACHE_LINE):
                offset = (first + line).min(self.number(binding.tensor.nbytes - 1))
                (self.bases[binding] + offset).prefetch()

    def write(self, store: Op, index: Index, value: Register) -> None:
        """Do `store` for the element of its patch at `index`."""
        target = store.operands[0]
        base = self.bases[target]
        if store.name == "store":
            offset = linearize(window_index(store, index), target.shape)
            self.store(base, offset, target.dtype, value, streamed=self._streamed(target))
            return
        at, guard = self._positions(store, index, ())
        offset = linearize(at, target.shape)
        combine, dtype = store.attrs.get("combine"), target.dtype
        for place, new, allowed in self.in_order(index, offset, value, guard):
            if combine is not None:
                new = apply(combine, dtype, [self.load(base, place, dtype, allowed), new])
            self.store(base, place, dtype, new, allowed)

    def write_together(self, store: Op, indices: Sequence[Index]) -> None:
        """Compute the elements of a plain `store` at `indices`, and then write them."""
        target, patch = store.operands
        offsets = [linearize(window_index(store, index), target.shape) for index in indices]
        values = [self.element(patch, index) for index in indices]
        self.store_interleaved(self.bases[target], offsets, target.dtype, values)

    def _positions(self, op: Op, index: Index, guard: Guard) -> tuple[Index, Guard]:
        """Where a gather reads or a scatter writes, and the guard that keeps it in bounds."""
        lookups = iter(enumerate(checked_indices(op)))
        at: list[Dim] = []
        in_bounds: list[Dim] = []
        for size, axis in zip(op.operands[0].shape, op.attrs["axes"], strict=True):
            if axis >= 0:
                at.append(index[axis])
                continue
            number, lookup = next(lookups)
            at.append(self._lookup(self._checks[op, number], lookup, index, size, guard))
            # A bad index becomes 0. That is safe to read, unless the axis is empty.
            if not dims.nonnegative(size - 1):
                in_bounds.append(size - 1)
        return tuple(at), (*guard, *in_bounds)

    def _lookup(self, check: int, lookup: Value, index: Index, size: Dim, guard: Guard) -> Dim:
        lookup, index = through_views(lookup, index)
        names = symbols_in((*index, *guard))

        def write() -> Dim:
            given, bound = self.element(lookup, index, guard), self.number(size)
            vector = self.vector_of(names)
            given = given.widen(vector.vector_width if vector else 0)
            position = (given < 0).select(given + bound, given)
            outside = position.binary("icmp uge", bound)
            mask = self.allowed(guard, vector)
            self._report(outside if mask is None else outside & mask, check, given, bound)
            return self.bind(outside.select(0, position), size, vector)

        return self.once((check, lookup, index, guard), names | dims.symbols(size), write)

    def _report(self, bad: Register, check: int, given: Register, bound: Register) -> None:
        code, launch = self.code, self.context.launch
        with code.when(any_true(bad)):
            if given.vector_width:
                worst = bad.select(given, -(2**63))
                given = code.call(f"llvm.vector.reduce.smax.{worst.suffix}", "i64", worst)
            with code.when(
                launch.word(LaunchArgs.STATUS).swap_if(Status.HEALTHY, Status.OUT_OF_RANGE)
            ):
                launch[LaunchArgs.FAULT_CHECK] = (
                    self.context.arguments[Argument.FIRST_CHECK] + check
                )
                launch[LaunchArgs.FAULT_INDEX], launch[LaunchArgs.FAULT_SIZE] = given, bound

    def gather(self, op: Op, index: Index, guard: Guard) -> Register:
        at, guard = self._positions(op, index, guard)
        streams, self.streams = self.streams, False  # What follows in the table is not read next.
        value = self.element(op.operands[0], at, guard)
        self.streams = streams
        return value

    def concat(self, op: Op, index: Index, guard: Guard) -> Register:
        """A piece is read in a branch of its own, so that no address outside it is ever used."""
        code, axis = self.code, op.attrs["axis"]
        pieces = list(operand_indices(op, index, ""))
        if op in self.pieces:
            return self.element(*pieces[self.pieces[op]], guard)
        vector = self.vector_of(symbols_in((*index, *guard)))
        width = vector.vector_width if vector else 0
        result = code.variable(code.constant(0, kind_of(op.result.dtype), width))
        for piece, at in pieces:
            position, size = at[axis], piece.shape[axis]
            bounds = position, size - 1 - position
            if any(isinstance(bound, int) and bound < 0 for bound in bounds):
                continue
            across = self.vector_of(dims.symbols(position))
            inside = self.allowed(bounds, across)
            if inside is None:
                result.set(self.element(piece, at, guard))
                continue
            with code.when(any_true(inside)), self.nested():
                if across is None:
                    within = self.bind(self.number(position), size)
                    result.set(self.element(piece, (*at[:axis], within, *at[axis + 1 :]), guard))
                else:
                    value = self.element(piece, at, (*guard, *bounds, self.pin()))
                    result.set(inside.select(value, result.get()))
        return result.get()

    def reduce(self, op: Op, index: Index, guard: Guard) -> Register:
        def term(at: Index) -> Register:
            value = self.element(op.operands[0], at, guard)
            if op in self.on_reduce:
                self.on_reduce[op](at, value)
            return value

        outer = self.vector_of(symbols_in((*index, *guard)))
        if outer is not None or op in self.on_reduce or (sought := sought_by(op)) is None:
            return write_reduction(self, op, index, outer, term)
        with skipping_to_first(self, op, index, lambda at: self.element(sought, at, guard)):
            return write_reduction(self, op, index, outer, term)


def _operands(elements: Elements, op: Op, index: Index, guard: Guard) -> list[Register]:
    return [elements.element(operand, index, guard) for operand in op.operands]


def _elementwise(elements: Elements, op: Op, index: Index, guard: Guard) -> Register:
    operands = _operands(elements, op, index, guard)
    if elements.is_rough and op.name == "erf" and operands[0].kind == "float":
        return rough_erf(*operands)
    return apply(op.name, op.operands[0].dtype, operands)


def _add(elements: Elements, op: Op, index: Index, guard: Guard) -> Register:
    for one, power in (op.operands, op.operands[::-1]):
        splat, exp = one.made_by("splat"), power.made_by("exp")
        if splat and exp and splat.attrs["value"] == 1 and power.dtype == np.float32:
            function = rough_one_plus_exp if elements.is_rough else one_plus_exp
            return function(elements.element(exp.operands[0], index, guard))
    return _elementwise(elements, op, index, guard)


def _cast(elements: Elements, op: Op, index: Index, guard: Guard) -> Register:
    (source,) = op.operands
    return cast(elements.element(source, index, guard), source.dtype, op.result.dtype)


def _from_bfloat16(elements: Elements, op: Op, index: Index, guard: Guard) -> Register:
    (bits,) = _operands(elements, op, index, guard)
    return (bits.convert("zext", "i32") << 16).convert("bitcast", "float")


def _where(elements: Elements, op: Op, index: Index, guard: Guard) -> Register:
    condition, yes, no = _operands(elements, op, index, guard)
    return condition.select(yes, no)


def _filled(elements: Elements, op: Op, index: Sequence[Dim], guard: Guard) -> Register:
    number = op.attrs["value"].item() if op.name == "splat" else 0
    return elements.code.constant(number, kind_of(op.result.dtype))


LOWERINGS: dict[str, Callable[[Elements, Op, Index, Guard], Register]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    "add": _add,
    "cast": _cast,
    "from_bfloat16": _from_bfloat16,
    "where": _where,
    "splat": _filled,
    "empty": _filled,
    "size": lambda elements, op, index, guard: elements.number(op.attrs["value"]),
    "iota": lambda elements, op, index, guard: elements.number(index[0]),
    "concat": Elements.concat,
    "gather": Elements.gather,
    "reduce": Elements.reduce,
}
