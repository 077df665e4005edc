"""Joins dispatches, each of which takes the result of the one before, into one dispatch.

Its executable holds them as *stages*, and binds what passes between them like any other result.
"""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

from ....scheduler.ir import dims
from ....scheduler.ir.offloaded import is_offloaded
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
from .plan import KernelPlan

Follower = Callable[[Op], Op | None]
"""Gives the one user of a dispatch's result, if it has only one and that may be a stage."""


def join_dispatches(
    program: Program,
    stages_from: Callable[[Op, Follower], list[Op]],
    plan: Callable[[Block], KernelPlan],
) -> None:
    known: dict[str, str] = {}
    for function in program.routines():
        uses = count_uses(function.body)
        for block in host_blocks(function.body):
            users = {
                v: op for op in block.ops if _may_be_stage(op) for v in op.operands if uses[v] == 1
            }
            followers = {op: users.get(op.result) for op in block.ops if _may_be_stage(op)}
            merged: dict[Op, Op | None] = {}
            # The earlier stages move down to the last, which must not take them past a write.
            epochs = dict(zip(block.ops, accumulate(map(_may_write, block.ops)), strict=True))
            for op in followers:
                stages = stages_from(op, followers.__getitem__)
                if stages and epochs[op] == epochs[stages[-1]] and not merged.keys() & stages:
                    merged.update(dict.fromkeys(stages))
                    merged[stages[-1]] = _merge(stages, program, known, plan)
            block.ops = [new for op in block.ops if (new := merged.get(op, op)) is not None]


def _may_write(op: Op) -> int:
    return int(op.name in CONTROL or max(op.attrs.get("tied", ()), default=-1) >= 0)


def _may_be_stage(op: Op) -> bool:
    """Whether `op` is a dispatch that makes one new tensor, and that cannot fail."""
    if any(v.op is not None and is_offloaded(v.op) and v.op.name != "if" for v in op.operands):
        return False  # The copy that ends such a loop must not move to a later submission.
    return op.name == "dispatch" and op.attrs["tied"] == (-1,) and "checks" not in op.attrs


def _merge(
    stages: list[Op], program: Program, known: dict[str, str], plan: Callable[[Block], KernelPlan]
) -> Op:
    results = [stage.result for stage in stages]
    operands = list({v: None for stage in stages for v in stage.operands if v not in results})
    inside = {value: Value(value.type) for value in (*operands, *results)}
    body = Block(list(inside.values()))
    for stage in stages:
        named = {key: stage.attrs[key] for key in ("entry", "sizes")}
        body.ops.append(
            Op("dispatch", [inside[v] for v in (*stage.operands, stage.result)], (), named)
        )
    sizes = symbols_of(body.ops)
    formal = {name: dims.symbol(f"s{number}") for number, name in enumerate(sizes)}
    body = copy_block(body, {}, dims.substitution(formal))
    access = (*["read"] * len(operands), *["readwrite"] * (len(stages) - 1), "write")
    attrs: dict[str, Any] = {
        "sizes": tuple(formal.values()),
        "access": access,
        **plan(body).attrs(),
    }
    chain = Function("", "executable", body, attrs)
    text = Printer().function(chain)
    if text not in known:
        chain.name = known[text] = unique_name(attrs["kind"], program.functions)
        program.add(chain)
    attrs = {"entry": known[text], "sizes": tuple(name.dim for name in sizes)}
    attrs["tied"] = (-1,) * len(results)
    return Op("dispatch", operands, (), attrs, location=stages[-1].location).adopt(results)
