"""Gives what a function carries arguments of its own, and appends to a cache in place.

The function keeps its arguments, but a carried one now gives only its sizes. After them comes the
memory of each variable that is no cache. Then, for each cache, come its segments, and its last
segment once more as the room that the new rows go into. Each has the growing axis first.

The results are the outputs that the caller sees, the next memories of the variables that are
replaced, and the rooms.

A function that branches on whether it has a past becomes two, each without the branch.
"""

from collections.abc import Sequence

from ...ir import dims
from ...ir.carry import (
    MAX_SEGMENTS,
    CacheVariables,
    Pairs,
    Variable,
    named_inputs,
    named_outputs,
    pairs_of,
)
from ...ir.dims import Dim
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
    map_type,
    replace_uses,
    signature_symbols,
    symbols_of,
    unique_name,
    walk,
)
from ...ir.rewriting import Rewriter
from .caches import alignment_check, appended_rows
from .first_sizes import first_sizes, symbols_in
from .fold import fold_function
from .prune import remove_dead
from .specialise import assume_flag, solve

_APPENDS = ("concat", "cache.write")


def carry_state(program: Program) -> None:
    namer = Namer(program)
    for function in program.of_kind("public"):
        if "carry" in function.attrs and (pairs := pairs_of(function)):
            variants = [_Variant(each, pairs) for each in _by_flag(program, function)]
            caches = _find_caches(variants, len(pairs))
            for variant in variants:
                variant.finish(caches, namer)


def _find_caches(variants: Sequence["_Variant"], count: int) -> list[dict[int, int]]:
    """The variables that grow together, each with its axis. Every variant must append to one, or
    else make it anew.
    """
    caches: dict[object, dict[int, int]] = {}
    for number in range(count):
        axes = {_axis_of(op) for each in variants if (op := each.append_to(number)) is not None}
        if len(axes) == 1:
            lengths = tuple(each.lengths(number, min(axes)) for each in variants)
            if None not in lengths:
                caches.setdefault(lengths, {})[number] = min(axes)
    return list(caches.values())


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
        self._unknowns = symbols_in(self._inputs) - symbols_in(self._given)
        writes = (under_casts(v).made_by("cache.write") for v in self._following() if v is not None)
        self._body.ops[-1:-1] = [
            alignment_check(op) for op in writes if op is not None and self._is_sized(op.result)
        ]
        appends = (op for op in walk(self._body) if op.name in _APPENDS)
        appended = {(under_casts(op.operands[0]), _axis_of(op)) for op in appends}
        carried = list(zip(self._inputs, self._following(), strict=True))
        self._first_sizes = first_sizes(function, carried, appended)
        self._memories = self._tie_sizes()

    def _is_sized(self, value: Value) -> bool:
        """Whether the sizes of the inputs tell its shape, which the data then does not decide."""
        return symbols_in([value]) <= set(signature_symbols(self._function))

    def _following(self) -> list[Value | None]:
        """The next value of each variable."""
        outputs = named_outputs(self._function)
        return [None if name is None else outputs[name] for _, name in self._pairs]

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

    def append_to(self, number: int) -> Op | None:
        following = self._following()[number]
        op = None if following is None else following.made_by(*_APPENDS)
        is_append = op is not None and op.operands[0] is self._memories[number]
        return op if is_append and following is not None and self._is_sized(following) else None

    def lengths(self, number: int, axis: int) -> tuple[Dim | None, Dim] | None:
        """If it can be a cache: its length before, or None if it is made anew, and after."""
        memory, following = self._memories[number], self._following()[number]
        if following is None or self._stays(number, following) or not self._is_sized(following):
            return None
        if self.append_to(number) is not None:
            return memory.shape[axis], following.shape[axis]
        return None if number in self._read() else (None, following.shape[axis])

    def _read(self) -> set[int]:
        """The variables whose contents are needed, or a size that no other input has."""
        operands = {value for op in walk(self._body) for value in op.operands}
        measured = self._unknowns.intersection(symbols_of(self._body.ops))
        pairs = enumerate(zip(self._memories, self._inputs, strict=True))
        return {
            n for n, (held, given) in pairs if held in operands or measured & symbols_in([given])
        }

    def _stays(self, number: int, following: Value) -> bool:
        """A merged decoder's later steps give an empty tensor for what its first step made."""
        is_placeholder = "without_past" in self._function.attrs and following.tensor.size == 0
        return is_placeholder or following is self._memories[number]

    def finish(self, caches: Sequence[dict[int, int]], namer: Namer) -> None:
        body, attrs, following = self._body, self._function.attrs, self._following()
        fed = {output for _, output in self._pairs}
        outputs = {n: value for n, value in named_outputs(self._function).items() if n not in fed}
        positions = [body.arguments.index(value) for value in self._inputs]
        plain = [n for n in range(len(positions)) if not any(n in cache for cache in caches)]
        replaced = {
            number: value
            for number in plain
            if (value := following[number]) is not None and not self._stays(number, value)
        }
        body.arguments += [self._memories[number] for number in plain]
        described, writer = [], _CacheWriter(self._function)
        for cache in caches:
            ends = [value for number in cache if (value := following[number]) is not None]
            restarts = self.append_to(min(cache)) is None
            starts = [None if restarts else self._memories[number] for number in cache]
            writer.add(starts, ends, list(cache.values()), namer)
            places, shapes = tuple(positions[n] for n in cache), tuple(end.shape for end in ends)
            described.append(CacheVariables(places, tuple(cache.values()), restarts, shapes))
        body.ops[-1].operands = [*outputs.values(), *replaced.values()]
        writer.write()
        remove_dead(body)

        read, results = self._read(), {n: len(outputs) + at for at, n in enumerate(replaced)}
        variables = (Variable(positions[n], results.get(n), n in read) for n in plain)
        attrs["variables"] = tuple(map(tuple, variables))
        attrs["caches"] = tuple(map(tuple, described))
        attrs["first_shapes"] = tuple(
            (position, tuple(dims.substitute(size, self._first_sizes) for size in value.shape))
            for position, value in zip(positions, self._inputs, strict=True)
        )
        changed = (*replaced, *(number for cache in caches for number in cache))
        attrs["outputs"] = (*outputs, *(self._pairs[number][1] for number in changed))
        del attrs["carry"]


class _CacheWriter:
    """Gives caches their arguments, and has the function read and write those."""

    def __init__(self, function: Function) -> None:
        self._function, self._body = function, function.body
        self._rooms: list[tuple[Value | None, Value, int, list[Value], Value]] = []
        """For each variable: its value before and after, its axis, its segments and its room."""

    def add(
        self, starts: Sequence[Value | None], ends: Sequence[Value], axes: list[int], namer: Namer
    ) -> None:
        """The variables of one cache. They start as None if it is made anew."""
        shared: list[Dim] = [namer.fresh("shared") for _ in range(MAX_SEGMENTS - 1)]
        lengths = [*shared, 0, ends[0].shape[axes[0]]]
        if starts[0] is None:
            # Nothing is shared then, but a write to all of it would be folded away.
            lengths[-1] += dims.total(shared)
        else:
            lengths[-2] = starts[0].shape[axes[0]] - dims.total(shared)
            lengths[-1] -= dims.total(shared)
        table = [
            [_rows_of(end, axis, length) for end, axis in zip(ends, axes, strict=True)]
            for length in lengths
        ]
        self._body.arguments += [value for row in table for value in row]
        for start, end, axis, *segments, room in zip(starts, ends, axes, *table, strict=True):
            self._rooms.append((start, end, axis, segments, room))

    def write(self) -> None:
        body, contents, written = self._body, dict[Value, Value](), list[Value]()
        first, last, appends = list[Op](), list[Op](), dict[Op | None, list[Op]]()
        for start, end, axis, segments, room in self._rooms:
            if start is None:
                written.append(_write_rows(Rewriter(last, ""), room, 0, [end], axis))
                continue
            assert end.op is not None
            contents[start] = _joined(Rewriter(first, end.op.location), segments, axis)
            new = Rewriter(appends.setdefault(end.op, []), end.op.location)
            rows = end.op.operands[1:] if end.op.name == "concat" else [appended_rows(new, end.op)]
            written.append(_write_rows(new, room, segments[-1].shape[0], rows, axis))
            contents[end] = _joined(new, [*segments[:-1], written[-1]], axis)
        *ops, ending = (each for op in body.ops for each in appends.get(op, [op]))
        body.ops = [*first, *ops, *last, ending]
        replace_uses(body, contents)
        ending.operands += written
        rooms = (room for *_, room in self._rooms)
        self._function.attrs["owned"] = tuple(map(body.arguments.index, rooms))


def _rows_of(value: Value, axis: int, length: Dim) -> Value:
    return Value(TensorType((length, *value.shape[:axis], *value.shape[axis + 1 :]), value.dtype))


def _joined(new: Rewriter, segments: Sequence[Value], axis: int) -> Value:
    """The segments as one tensor, whose rows lie along `axis`."""
    rank = len(segments[0].shape)
    order = (*range(1, axis + 1), 0, *range(axis + 1, rank))
    return new.make("concat", [new.transpose(each, order) for each in segments], axis=axis)


def _write_rows(new: Rewriter, room: Value, start: Dim, parts: Sequence[Value], axis: int) -> Value:
    rank = len(room.shape)
    for part in parts:
        rows = new.transpose(part, (axis, *range(axis), *range(axis + 1, rank)))
        window = {"starts": (start, *[0] * (rank - 1)), "steps": (1,) * rank}
        room = new.make("update", [room, rows], **window)
        start += part.shape[axis]
    return room


def _as_half(new: Rewriter, value: Value) -> Value:
    half, cast = TensorType(value.shape, DTYPES["f16"]), value.made_by("cast")
    if cast is not None and cast.operands[0].type == half:
        return cast.operands[0]
    return new.add("cast", [value], half) if value.dtype.kind == "f" else value


def _axis_of(append: Op) -> int:
    axis: int = append.attrs["axis"]
    return axis
