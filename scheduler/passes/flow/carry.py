"""Gives what a function carries arguments of its own, and appends to a cache in place.

The function keeps its arguments, but a carried one now gives only its sizes. After them comes the
memory of each carried variable, which for a cache is longer than its contents. The results are the
outputs that the caller sees, and then the variables' next memories. An append writes only beyond
the contents, so the old length is all that it takes to undo it.

A function that branches on whether it has a past becomes two, each without the branch.
"""

from ...ir import dims
from ...ir.carry import Pairs, Variable, named_inputs, named_outputs, pairs_of
from ...ir.dims import Dim, Symbol
from ...ir.indexing import under_casts
from ...ir.program import (
    DTYPES,
    Function,
    Namer,
    Op,
    Program,
    TensorType,
    Value,
    copy_block,
    copy_op,
    inputs_of,
    map_type,
    replace_uses,
    symbols_of,
    unique_name,
    walk,
)
from ...ir.rewriting import Rewriter
from .caches import alignment_check, appended_rows
from .fold import fold_function
from .prune import remove_dead
from .specialise import Sizes, assume_flag, solve

_APPENDS = ("concat", "cache.write")


def carry_state(program: Program) -> None:
    namer = Namer(program)
    for function in program.of_kind("public"):
        if "carry" in function.attrs and (pairs := pairs_of(function)):
            variants = [_Variant(each, pairs) for each in _by_flag(program, function)]
            found = zip(*(variant.growing_axes() for variant in variants), strict=True)
            axes = [next((axis for axis in each if axis is not None), None) for each in found]
            for variant in variants:
                variant.finish(axes, namer)


def _by_flag(program: Program, function: Function) -> list[Function]:
    if (flag := function.attrs.get("past_flag")) is None:
        return [function]
    name = unique_name(f"{function.name}.first", program.functions)
    first = Function(name, "public", copy_block(function.body, {}), dict(function.attrs))
    function.attrs["without_past"] = program.add(first).name
    for each in (function, first):
        assume_flag(each, named_inputs(each)[flag], each is function)
    return [function, first]


class _Variant:
    def __init__(self, function: Function, pairs: Pairs) -> None:
        self._function, self._body, self._pairs = function, function.body, pairs
        inputs = named_inputs(function)
        self._inputs = [inputs[name] for name, _ in pairs]
        self._given = [value for value in self._body.arguments if value not in self._inputs]
        self._unknowns = _symbols(self._inputs) - _symbols(self._given)
        writes = (under_casts(v).made_by("cache.write") for v in self._following() if v is not None)
        self._body.ops[-1:-1] = [alignment_check(op) for op in writes if op is not None]
        self._first_sizes = self._sizes_of_first_call()
        self._memories = self._tie_sizes()

    def _following(self) -> list[Value | None]:
        """The next value of each variable."""
        outputs = named_outputs(self._function)
        return [None if name is None else outputs[name] for _, name in self._pairs]

    def _sizes_of_first_call(self) -> Sizes:
        """For the sizes that only carried inputs have, in terms of the other inputs' sizes."""
        known, sizes = _symbols(self._given), Sizes()
        extended = {
            (under_casts(op.operands[0]), _axis_of(op))
            for op in walk(self._body)
            if op.name in _APPENDS
        }
        hints: Sizes = {}
        for value, following in zip(self._inputs, self._following(), strict=True):
            for axis, size in enumerate(value.shape):
                if (name := dims.as_symbol(size)) in self._unknowns:
                    assert name is not None
                    after = size if following is None else following.shape[axis]
                    if after != size and (name in dims.symbols(after) or (value, axis) in extended):
                        sizes[name] = 0
                    elif dims.symbols(after) <= known:
                        hints[name] = after
        solved, _ = solve(self._function, walk(self._body), self._unknowns - sizes.keys())
        # What nothing else decides is taken to be the batch.
        batch = next((value.shape[0] for value in self._given if value.shape), 1)
        free = {name: hints.get(name, batch) for name in self._unknowns - solved.keys()} | sizes
        return free | {name: dims.substitute(size, free) for name, size in solved.items()}

    def _tie_sizes(self) -> list[Value]:
        """Check first which sizes are equal, so that the body need not tell them apart."""
        body = self._body
        sizes, checks = solve(self._function, body.ops, self._unknowns)
        memories = [Value(map_type(value.type, sizes)) for value in self._inputs]
        values = dict(zip(self._inputs, memories, strict=True))
        change = dims.substitution(sizes)
        body.ops = checks + [copy_op(op, values, change) for op in body.ops if op not in checks]
        fold_function(self._function)
        self._narrow_appends(memories)
        remove_dead(body)
        return memories

    def _narrow_appends(self, memories: list[Value]) -> None:
        """Where a float16 cache is widened, extended and narrowed again, narrow the new rows."""
        casts = {
            wide.result: cast
            for memory, following in zip(memories, self._following(), strict=True)
            if following is not None and (cast := following.made_by("cast")) is not None
            if (wide := cast.operands[0].made_by(*_APPENDS)) is not None
            if (past := wide.operands[0].made_by("cast")) and past.operands[0] is memory
            if memory.dtype == DTYPES["f16"] and wide.result.dtype == DTYPES["f32"]
        }
        ops, narrowed = list[Op](), dict[Value, Value]()
        for op in self._body.ops:
            if op.name in _APPENDS and op.result in casts:
                new, half = Rewriter(ops, op.location), casts[op.result].result
                operands = [_as_half(new, each) for each in op.operands]
                narrowed[half] = new.make(op.name, operands, **op.attrs)
                op = Op("cast", [narrowed[half]], location=op.location).adopt(op.results)
            ops.append(op)
        self._body.ops = ops
        replace_uses(self._body, narrowed)

    def _append_to(self, number: int) -> Op | None:
        following = self._following()[number]
        op = None if following is None else following.made_by(*_APPENDS)
        return op if op is not None and op.operands[0] is self._memories[number] else None

    def growing_axes(self) -> list[int | None]:
        appends = map(self._append_to, range(len(self._pairs)))
        return [None if op is None else _axis_of(op) for op in appends]

    def finish(self, axes: list[int | None], namer: Namer) -> None:
        body, attrs = self._body, self._function.attrs
        fed = {output for _, output in self._pairs}
        outputs = {n: value for n, value in named_outputs(self._function).items() if n not in fed}
        following = self._following()
        appends = {
            op: number
            for number, axis in enumerate(axes)
            if (op := self._append_to(number)) is not None and _axis_of(op) == axis
        }
        replaced = {
            number: value
            for number, value in enumerate(following)
            if value is not None and value.op not in appends and not self._stays(number, value)
        }
        body.ops[-1].operands = [*outputs.values(), *replaced.values()]
        rooms = [
            value if axis is None else _with_length(value, axis, namer.fresh("capacity"))
            for value, axis in zip(self._memories, axes, strict=True)
        ]
        positions = [body.arguments.index(value) for value in self._inputs]
        attrs["owned"] = tuple(len(body.arguments) + number for number in appends.values())
        body.arguments += rooms
        latest = self._write_in_place(appends, rooms)
        body.ops[-1].operands += [latest[number] for number in appends.values()]
        remove_dead(body)

        changed = [*replaced, *appends.values()]
        results = {number: len(outputs) + place for place, number in enumerate(changed)}
        read = {value for op in walk(body) for value in op.operands}
        measured = self._unknowns.intersection(symbols_of(body.ops))
        read.update(r for r, v in zip(rooms, self._inputs, strict=True) if measured & _symbols([v]))
        shapes = {number: op.result.shape for op, number in appends.items()}
        attrs["variables"] = tuple(
            tuple(Variable(at, axis, results.get(n), shapes.get(n), room in read))
            for n, (at, axis, room) in enumerate(zip(positions, axes, rooms, strict=True))
        )
        attrs["first_shapes"] = tuple(
            tuple(dims.substitute(size, self._first_sizes) for size in value.shape)
            for value in self._inputs
        )
        attrs["outputs"] = (*outputs, *(self._pairs[number][1] for number in changed))
        del attrs["carry"]

    def _stays(self, number: int, following: Value) -> bool:
        """A merged decoder's later steps give an empty tensor for what its first step made."""
        is_placeholder = "without_past" in self._function.attrs and following.tensor.size == 0
        return is_placeholder or following is self._memories[number]

    def _write_in_place(self, appends: dict[Op, int], rooms: list[Value]) -> list[Value]:
        """Gives each variable's memory as the function leaves it."""
        latest, ops = list(rooms), list[Op]()
        numbers = {value: n for n, value in enumerate(self._memories) if value is not rooms[n]}
        contents: dict[Value, Value] = {}
        for op in self._body.ops:
            new = Rewriter(ops, op.location)
            # Each reads the latest memory, as a read of an earlier one would force a copy.
            read = op.operands[1:] if op in appends else inputs_of(op)
            views = {v: _contents(new, latest[numbers[v]], v.shape) for v in read if v in numbers}
            op.operands = [views.get(value, value) for value in op.operands]
            for region in op.regions:
                replace_uses(region, views)
            if op not in appends:
                ops.append(op)
                continue
            number, axis, rank = appends[op], _axis_of(op), len(op.result.shape)
            start = self._memories[number].shape[axis]
            for rows in op.operands[1:] if op.name == "concat" else [appended_rows(new, op)]:
                starts = tuple(start if each == axis else 0 for each in range(rank))
                window = {"starts": starts, "steps": (1,) * rank}
                latest[number] = new.make("update", [latest[number], rows], **window)
                start += rows.shape[axis]
            contents[op.result] = _contents(new, latest[number], op.result.shape)
        self._body.ops = ops
        replace_uses(self._body, contents)
        return latest


def _as_half(new: Rewriter, value: Value) -> Value:
    half, cast = TensorType(value.shape, DTYPES["f16"]), value.made_by("cast")
    if cast is not None and cast.operands[0].type == half:
        return cast.operands[0]
    return new.add("cast", [value], half) if value.dtype.kind == "f" else value


def _symbols(values: list[Value]) -> set[Symbol]:
    return {name for value in values for size in value.shape for name in dims.symbols(size)}


def _axis_of(append: Op) -> int:
    axis: int = append.attrs["axis"]
    return axis


def _with_length(value: Value, axis: int, length: Dim) -> Value:
    return Value(TensorType((*value.shape[:axis], length, *value.shape[axis + 1 :]), value.dtype))


def _contents(new: Rewriter, memory: Value, shape: dims.Shape) -> Value:
    return new.make("slice", [memory], shape, starts=(0,) * len(shape), steps=(1,) * len(shape))
