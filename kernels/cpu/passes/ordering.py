"""Plans the kernels that go along one axis in order, and finds the sorts that need not finish."""

import math
from collections import Counter
from typing import NamedTuple

from ....scheduler.ir import dims
from ....scheduler.ir.dims import Dim, ceildiv, floordiv, maximum, minimum
from ....scheduler.ir.indexing import last_long_axis
from ....scheduler.ir.program import Block, Op, Program, Value, all_host_blocks, count_uses
from ....scheduler.ir.rewriting import Rewriter, rewrite
from ....scheduler.passes.flow.prune import remove_dead
from .plan import WORKGROUP_WORK, KernelKind, KernelPlan

SCAN_BLOCK = 1 << 16
"""About how many elements of a long running total one workgroup takes."""
SCAN_ROWS, SCAN_COLUMNS = 1024, 256
"""The same, down the columns of a matrix."""
SORT_BLOCK = 1 << 14
"""One workgroup sorts this many elements in its cache, or merges as many."""
SORT_SLACK = 256
"""A merge may read a whole vector where only its first element belongs to a run."""
PARTITION_BLOCK = 1 << 15
MAX_SORTED = 2**32
"""Beside a key of 32 bits, an index gets 32 more."""


class Lines(NamedTuple):
    """The axes of a running total. If `columns` is not None, vectors lie along that axis."""

    others: tuple[int, ...]
    along: int
    columns: int | None


def lines_of(op: Op) -> Lines:
    axis, last = op.attrs["axis"], last_long_axis(op.result.shape)
    columns = last if last is not None and last > axis else None
    others = tuple(a for a in range(len(op.result.shape)) if a not in (axis, columns))
    return Lines(others, axis, columns)


def plan_scan(body: Block, op: Op) -> KernelPlan:
    """The first phase totals each block of a long line, and the second starts from those totals."""
    shape, lines = op.result.shape, lines_of(op)
    count, length = dims.product(shape[axis] for axis in lines.others), shape[lines.along]
    columns = 1 if lines.columns is None else shape[lines.columns]
    piece: Dim = SCAN_BLOCK if lines.columns is None else SCAN_ROWS
    each = 200 if lines.columns is None else 32
    in_block = minimum(length, piece) * minimum(columns, SCAN_COLUMNS) * each
    block = floordiv(WORKGROUP_WORK, maximum(in_block, 1)), piece, SCAN_COLUMNS
    spare = floordiv(maximum(length, 1) - 1, piece)
    # A block's product may overflow where the running one does not, so those go one after another.
    in_turn = op.attrs["combine"] == "multiply" and op.result.dtype.kind == "f"
    return KernelPlan.over(
        KernelKind.SCAN,
        (count, length, columns),
        block,
        op.result.tensor.size * each,
        phases=1 if spare == 0 or in_turn else 2,
        workspace=(minimum(spare, 1) if in_turn else spare)
        * count
        * columns
        * op.result.dtype.itemsize,
        serial=(1,) if in_turn and spare != 0 else (),
    )


def record_bytes(op: Op) -> int:
    """The size of the integers that a sort puts in order: a key, and for argsort an index."""
    key = max(op.operands[0].dtype.itemsize, 4)
    return 2 * key if op.name == "argsort" else key


def _is_partition(op: Op) -> bool:
    is_boolean = op.name == "argsort" and op.operands[0].dtype.kind == "b"
    return is_boolean and not op.attrs.get("descending")


def _plan_partition(count: Dim, length: Dim) -> KernelPlan:
    each, is_short = 32, dims.nonnegative(PARTITION_BLOCK - length)
    return KernelPlan.over(
        KernelKind.PARTITION,
        (count, length),
        (floordiv(WORKGROUP_WORK, (length + 16) * each), PARTITION_BLOCK),
        count * length * each,
        phases=1 if is_short else 2,
        workspace=0 if is_short else 8 * count * ceildiv(length, PARTITION_BLOCK),
    )


def plan_sort(body: Block, op: Op) -> KernelPlan:
    """The first phase sorts blocks, and each later one merges pairs of runs."""
    shape, axis = op.operands[0].shape, op.attrs["axis"]
    count, length = dims.product((*shape[:axis], *shape[axis + 1 :])), shape[axis]
    if _is_partition(op):
        return _plan_partition(count, length)
    longest = length if isinstance(length, int) else MAX_SORTED << 8
    merges = (max(math.ceil(longest / SORT_BLOCK), 1) - 1).bit_length()
    blocks, each = ceildiv(length, SORT_BLOCK), 150 * record_bytes(op)
    halves = 2 * count * blocks * SORT_BLOCK * record_bytes(op) + SORT_SLACK
    return KernelPlan.over(
        KernelKind.SORT,
        (count, length),
        (floordiv(WORKGROUP_WORK, (length + 16) * each), SORT_BLOCK),
        count * length * each,
        phases=1 + merges,
        workspace=halves * minimum(maximum(blocks - 1, 0), 1),
    )


def limit_argsorts(program: Program) -> None:
    """Refuse a line whose positions do not fit beside their keys."""
    for block in all_host_blocks(program):
        ops = []
        for op in block.ops:
            if op.name == "argsort" and record_bytes(op) == 8 and not _is_partition(op):
                room = MAX_SORTED - op.operands[0].shape[op.attrs["axis"]]
                if not dims.nonnegative(room):
                    message = (f"{op.location}: argsort takes at most {MAX_SORTED} elements",)
                    attrs = {"value": room, "relation": ">=", "message": message}
                    ops.append(Op("require", attrs=attrs))
            ops.append(op)
        block.ops = ops


def select_extremes(program: Program) -> None:
    """Where only the first or the last few of a sorted line are used, keep no others."""
    uses: Counter[Value] = Counter()
    for function in program.routines():
        uses += count_uses(function.body)

    def select(new: Rewriter, op: Op) -> Value | None:
        sort = op.operands[0].made_by("sort", "argsort") if op.name == "slice" else None
        if sort is None or uses[sort.result] != 1 or "keep" in sort.attrs:
            return None
        axis, starts = sort.attrs["axis"], list(op.attrs["starts"])
        counts, length = list(op.result.shape), sort.result.shape[axis]
        for dropped in op.attrs.get("dropped", ()):
            counts.insert(dropped, 1)
        steps, keep = list(op.attrs["steps"]), counts[axis]
        ends = starts[axis], starts[axis] + (keep - 1) * steps[axis]
        low, high = ends if steps[axis] > 0 else ends[::-1]
        if abs(steps[axis]) != 1 or keep == length:
            return None
        if _equal_unless_empty(low, 0, length):
            descending = False
        elif _equal_unless_empty(high, length - 1, length):
            descending, steps[axis] = True, -steps[axis]
        else:
            return None
        kept = new.make(sort.name, sort.operands, axis=axis, keep=keep, descending=descending)
        starts[axis] = 0 if steps[axis] > 0 else keep - 1
        if kept.shape == op.result.shape and not any(starts) and set(steps) == {1}:
            return kept
        box = op.attrs | {"starts": tuple(starts), "steps": tuple(steps)}
        return new.make("slice", [kept], op.result.shape, **box)

    rewrite(program, select)
    for function in program.routines():
        remove_dead(function.body)


def _equal_unless_empty(position: Dim, expected: Dim, length: Dim) -> bool:
    """Slicing clamps a position to the axis, which changes nothing if the axis is not empty."""
    name = dims.as_symbol(length)
    longer = {} if name is None else {name: length + 1}
    return dims.substitute(position - expected, longer) == 0
