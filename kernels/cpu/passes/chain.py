"""Joins dispatches that work row by row, from one batched matmul to the next, into one dispatch.

Attention is the usual case. Each workgroup of the result takes a block of rows through all of the
stages, so what passes between them stays in cache and needs no barrier.
"""

from collections import Counter
from itertools import accumulate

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
from ....scheduler.ir.printer import Printer
from ....scheduler.ir.program import (
    CONTROL,
    Block,
    Function,
    Op,
    Program,
    Value,
    copy_block,
    count_uses,
    host_blocks,
    symbols_of,
    unique_name,
)
from .plan import WORKGROUP_WORK, Kind, Plan
from .products import MAX_WEIGHT_ROWS, ROW_TILE

PASSING_ELEMENTS = 48 << 10
"""The rows of one workgroup hold about this many elements between two stages."""


def chain_rows(program: Program) -> None:
    known: dict[str, str] = {}
    for function in program.routines():
        uses = count_uses(function.body)
        for block in host_blocks(function.body):
            users = {operand: op for op in block.ops for operand in op.operands}
            merged: dict[Op, Op | None] = {}
            # The earlier stages move down to the last, which must not take them past a write.
            epochs = dict(zip(block.ops, accumulate(map(_may_write, block.ops)), strict=True))
            for op in block.ops:
                stages = _stages(op, users, uses, program)
                if stages and epochs[op] == epochs[stages[-1]] and not merged.keys() & stages:
                    merged.update(dict.fromkeys(stages))
                    merged[stages[-1]] = _merge(stages, program, known)
            block.ops = [new for op in block.ops if (new := merged.get(op, op)) is not None]


def _may_write(op: Op) -> int:
    return int(op.name in CONTROL or max(op.attrs.get("tied", ()), default=-1) >= 0)


def _kernel(op: Op | None, program: Program) -> Function | None:
    """The executable of a dispatch that makes one new tensor, and that cannot fail."""
    if op is None or op.name != "dispatch" or op.attrs["tied"] != (-1,) or "checks" in op.attrs:
        return None
    executable = program.functions[op.attrs["entry"]]
    plan = Plan.of(executable)
    by_rows = plan.kind is Kind.LOOPS and plan.split == len(op.result.shape) - 1
    return executable if by_rows or plan.kind is Kind.BATCHED else None


def _rows(executable: Function, op: Op) -> Shape:
    """All axes but the last of what the kernel's loops range over, in the sizes of `op`."""
    product = find(executable.body, "matmul")
    space = executable.body.ops[-1].operands[1] if product is None else product.result
    pairs = zip(executable.attrs["sizes"], op.attrs["sizes"], strict=True)
    sizes = {name: size for dim, size in pairs for name in dim.symbols}
    return tuple(dims.substitute(dim, sizes) for dim in space.shape[:-1])


def _stages(first: Op, users: dict[Value, Op], uses: Counter[Value], program: Program) -> list[Op]:
    executable = _kernel(first, program)
    if executable is None or find(executable.body, "matmul") is None:
        return []
    rows, stages = _rows(executable, first), [first]
    while True:
        passing = stages[-1].result
        in_order = iteration_space(executable.body)[1] == list(range(len(passing.shape)))
        user = users.get(passing)
        following = _kernel(user, program)
        if not in_order or passing.shape[:-1] != rows or uses[passing] != 1:
            return []
        if user is None or following is None or _rows(following, user) != rows:
            return []
        if not _reads_own_row(following, user.operands.index(passing)):
            return []
        stages.append(user)
        executable = following
        if find(executable.body, "matmul") is not None:
            return stages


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


def _merge(stages: list[Op], program: Program, known: dict[str, str]) -> Op:
    results = [stage.result for stage in stages]
    operands = list({v: None for stage in stages for v in stage.operands if v not in results})
    inside = {value: Value(value.type) for value in (*operands, *results)}
    body = Block(list(inside.values()))
    for stage in stages:
        attrs = {key: stage.attrs[key] for key in ("entry", "sizes")}
        body.ops.append(
            Op("dispatch", [inside[v] for v in (*stage.operands, stage.result)], (), attrs)
        )
    sizes = symbols_of(body.ops)
    formal = {name: dims.symbol(f"s{number}") for number, name in enumerate(sizes)}
    body = copy_block(body, {}, formal)
    access = (*["read"] * len(operands), *["readwrite"] * (len(stages) - 1), "write")
    attrs = {"sizes": tuple(formal.values()), "access": access, **_blocks(body, program)}
    chain = Function("", "executable", body, attrs)
    text = Printer().function(chain)
    if text not in known:
        chain.name = known[text] = unique_name("chain", program.functions)
        program.add(chain)
    attrs = {"entry": known[text], "sizes": tuple(name.dim for name in sizes)}
    attrs["tied"] = (-1,) * len(results)
    return Op("dispatch", operands, (), attrs, location=stages[-1].location).adopt(results)


def _blocks(body: Block, program: Program) -> dict[str, object]:
    *batch, height, length = body.ops[0].operands[-1].shape
    work = dims.total(work_of(stage, program) for stage in body.ops)
    fitting = dims.floordiv(PASSING_ELEMENTS // ROW_TILE, dims.maximum(length, 1)) * ROW_TILE
    rows: Dim = dims.minimum(dims.maximum(fitting, ROW_TILE), MAX_WEIGHT_ROWS)
    together = dims.floordiv(WORKGROUP_WORK // 512, dims.maximum((height + 8) * length, 1))
    return Plan.over(Kind.CHAIN, (dims.product(batch), height), (together, rows), work).attrs()
