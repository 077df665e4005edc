"""Finds a write to an argument that no result depends on. A module would drop it in silence."""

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
    for name, (value, place) in written.items():
        readers = [op for op in walk(body) if value in op.operands and is_live(op, live)]
        if all(_reads_another_part(op, value) for op in readers):
            raise CompileError(
                f"{place}: a module never changes its caller's arrays, and this write to `{name}` "
                "reaches no result, so it would be lost. Return the array, or keep it in a "
                "`tl.State`"
            )


def _reads_another_part(reader: Op, value: Value) -> bool:
    """Whether `value` has had one part replaced, and `reader` is a slice that surely misses it."""
    update = value.made_by("update")
    if update is None or reader.name != "slice":
        return False
    axes = zip(_ranges(update, update.operands[1]), _ranges(reader, reader.result), strict=True)
    return any(_are_apart(written, read) for written, read in axes)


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


def _are_apart(one: tuple[Dim, Dim], other: tuple[Dim, Dim]) -> bool:
    return dims.nonnegative(other[0] - one[1] - 1) or dims.nonnegative(one[0] - other[1] - 1)
