"""Finds a write to an argument that no result depends on. A module would drop it in silence."""

from collections import defaultdict
from collections.abc import Mapping

from ...errors import CompileError
from ...scheduler.ir import dims
from ...scheduler.ir.dims import Dim
from ...scheduler.ir.program import Block, Op, Value, walk
from .liveness import is_live, live_values
from .tracer import Tracer


def refuse_lost_writes(body: Block, arguments: Mapping[str, Tracer]) -> None:
    written = {name: write for name, x in arguments.items() if (write := x.last_write)}
    live = live_values(body) if written else set()
    readers: dict[Value, list[Op]] = defaultdict(list)
    for op in walk(body):
        for operand in op.operands if is_live(op, live) else ():
            readers[operand].append(op)
    for name, (value, place) in written.items():
        lost = _unread_update(value, readers) if value in live else place
        if lost is not None:
            raise CompileError(
                f"{lost}: a module never changes its caller's arrays, and this write to `{name}` "
                "reaches no result, so it would be lost. Return the array, or keep it in a "
                "`tl.State`"
            )


def _unread_update(value: Value, readers: Mapping[Value, list[Op]]) -> str | None:
    """Where a part of `value` was written that all later reads surely miss."""
    later: list[Op] = []
    following: Op | None = None
    while (update := value.made_by("update")) is not None:
        later += [op for op in readers[value] if op is not following or value is op.operands[1]]
        if any(op.name != "slice" for op in later):
            return None
        if all(_are_apart(update, op) for op in later):
            return update.location
        value, following = update.operands[0], update
    return None


def _are_apart(update: Op, read: Op) -> bool:
    axes = zip(_ranges(update, update.operands[1]), _ranges(read, read.result), strict=True)
    return any(
        dims.nonnegative(low - last - 1) or dims.nonnegative(first - high - 1)
        for (first, last), (low, high) in axes
    )


def _ranges(op: Op, part: Value) -> list[tuple[Dim, Dim]]:
    """The lowest and the highest position of a window, along each axis."""
    counts = list(part.shape)
    for axis in op.attrs.get("dropped", ()):
        counts.insert(axis, 1)
    ranges = []
    axes = zip(op.operands[0].shape, op.attrs["starts"], op.attrs["steps"], counts, strict=True)
    for size, start, step, count in axes:
        # `x[2:]` starts at `min(2, size)`, which is 2 unless the slice is empty.
        fixed = dims.evaluate(start, dict.fromkeys(dims.symbols(start), dims.MAX_WORD))
        start = fixed if step > 0 and start == dims.minimum(fixed, size) else start
        end = start + (count - 1) * step
        ranges.append((start, end) if step > 0 else (end, start))
    return ranges
