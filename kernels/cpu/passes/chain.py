"""Joins dispatches that work row by row, from one batched matmul to the next, into one dispatch.

Each workgroup of the result takes a block of rows through all of the stages, so
what passes between them stays in cache and needs no barrier.
"""

from functools import partial

from ....scheduler.ir import dims
from ....scheduler.ir.commands import work_of
from ....scheduler.ir.dims import Dim, Shape
from ....scheduler.ir.indexing import (
    find,
    iteration_space,
    last_long_axis,
    long_axes,
    trace_indices,
    variables,
)
from ....scheduler.ir.program import (
    Block,
    Function,
    Op,
    Program,
)
from .joining import Follower, join_dispatches
from .plan import WORKGROUP_WORK, KernelKind, KernelPlan
from .products import MAX_WEIGHT_ROWS, ROW_TILE

PASSING_ELEMENTS = 48 << 10
"""The rows of one workgroup hold about this many elements between two stages."""


def chain_rows(program: Program) -> None:
    join_dispatches(program, partial(_stages, program), partial(_plan, program))


def _works_by_rows(executable: Function) -> bool:
    plan, rank = KernelPlan.of(executable), len(executable.body.arguments[-1].shape)
    return plan.kind is KernelKind.BATCHED or (
        plan.kind is KernelKind.LOOPS and plan.split == rank - 1
    )


def _rows(executable: Function, op: Op) -> Shape:
    """All axes but the last of what the kernel's loops range over, in the sizes of `op`."""
    product = find(executable.body, "matmul")
    space = executable.body.ops[-1].operands[1] if product is None else product.result
    pairs = zip(executable.attrs["sizes"], op.attrs["sizes"], strict=True)
    sizes = {name: size for dim, size in pairs for name in dim.symbols}
    return tuple(dims.substitute(dim, sizes) for dim in space.shape[:-1])


def _stages(program: Program, first: Op, follower: Follower) -> list[Op]:
    executable = program.functions[first.attrs["entry"]]
    if KernelPlan.of(executable).kind is not KernelKind.BATCHED:
        return []
    rows, stages = _rows(executable, first), [first]
    while (user := follower(stages[-1])) is not None:
        passing, following = stages[-1].result, program.functions[user.attrs["entry"]]
        in_order = iteration_space(executable.body)[1] == list(range(len(passing.shape)))
        if not in_order or passing.shape[:-1] != rows or not _works_by_rows(following):
            return []
        if _rows(following, user) != rows:
            return []
        if not _reads_own_row(following, user.operands.index(passing)):
            return []
        stages.append(user)
        executable = following
        if KernelPlan.of(executable).kind is KernelKind.BATCHED:
            return stages
    return []


def _reads_own_row(executable: Function, slot: int) -> bool:
    body = executable.body
    space, _ = iteration_space(body)
    binding, product = body.arguments[slot], find(body, "matmul")
    if product is not None and product.result.shape != space.shape:
        return False
    index = variables("i", space.shape)
    own = long_axes(index[:-1], space.shape[:-1])
    needed = trace_indices(body, [space], index)
    return last_long_axis(binding.shape) == len(binding.shape) - 1 and all(
        long_axes(at[:-1], binding.shape[:-1]) == own for at in needed.get(binding, ())
    )


def _plan(program: Program, body: Block) -> KernelPlan:
    *batch, height, length = body.ops[0].operands[-1].shape
    work = dims.total(work_of(stage, program) for stage in body.ops)
    fitting = dims.floordiv(PASSING_ELEMENTS // ROW_TILE, dims.maximum(length, 1)) * ROW_TILE
    rows: Dim = dims.minimum(dims.maximum(fitting, ROW_TILE), MAX_WEIGHT_ROWS)
    together = dims.floordiv(WORKGROUP_WORK // 512, dims.maximum((height + 8) * length, 1))
    return KernelPlan.over(KernelKind.CHAIN, (dims.product(batch), height), (together, rows), work)
