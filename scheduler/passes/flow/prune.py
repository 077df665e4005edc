"""Removes what nothing uses, and loop variables that never change."""

from ...ir.ops import TENSOR_OPS
from ...ir.program import LOOPS, Block, Op, Program, Value, carried, replace_uses, resolve, walk

PURE = frozenset(
    (
        *TENSOR_OPS,
        *("dispatch", "load", "item", "index", "select", "global.load", "view"),
        *("timepoint.immediate", "timepoint.join", "fence.none", "fence.join"),
    )
)


def prune(program: Program) -> None:
    for function in program.routines():
        replacements: dict[Value, Value] = {}
        for op in reversed(list(walk(function.body))):
            if op.name in LOOPS:
                _drop_invariants(op, replacements)
        replace_uses(function.body, replacements)
        remove_dead(function.body)


def _drop_invariants(loop: Op, replacements: dict[Value, Value]) -> None:
    (body,) = loop.regions
    following = body.ops[-1].operands
    skip = len(following) - len(carried(loop, following))
    for slot in reversed(range(len(loop.results))):
        first, argument = loop.operands[slot + skip], body.arguments[slot]
        if (
            resolve(following[slot + skip], replacements) is argument
            and argument.type == first.type
        ):
            replacements[body.arguments.pop(slot)] = replacements[loop.results.pop(slot)] = first
            del loop.operands[slot + skip], following[slot + skip]


def remove_dead(block: Block, live: set[Value] | None = None) -> None:
    live = set() if live is None else live
    kept = []
    for op in reversed(block.ops):
        # A dispatch without results writes its operands.
        if op.name in PURE and op.results and live.isdisjoint(op.results):
            continue
        if op.name == "if" and not op.binds:
            used = [slot for slot, result in enumerate(op.results) if result in live]
            op.results = [op.results[slot] for slot in used]
            for arm in op.regions:
                arm.ops[-1].operands = [arm.ops[-1].operands[slot] for slot in used]
        for region in op.regions:
            remove_dead(region, live)
        live.update(op.operands)
        kept.append(op)
    block.ops = kept[::-1]
