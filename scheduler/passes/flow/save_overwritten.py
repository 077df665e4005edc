"""The pass `journal`: saves what an in-place write to state overwrites, for the undo log."""

from ...ir.ops import IN_PLACE
from ...ir.program import CONTROL, LOOPS, Block, Function, Op, Program, Value, carried


def save_overwritten(program: Program) -> None:
    for function in program.of_kind("public"):
        _save(function.body, state_values(function))


def state_values(function: Function) -> set[Value]:
    """The values that may share memory with a state variable."""
    state: set[Value] = set()
    while _spread(function.body, state):
        pass
    return state


def _spread(block: Block, state: set[Value]) -> bool:
    """Add the values that may share memory with a state variable. Returns whether any were new."""
    before = len(state)
    for op in block.ops:
        if op.name == "global.load":
            state.add(op.results[0])
        elif op.name in (*IN_PLACE, "reshape") and op.operands[0] in state:
            state.add(op.result)
        elif op.name in CONTROL:
            for region in op.regions:
                sources = [carried(op, region.ops[-1].operands)]
                if op.name in LOOPS:
                    sources.append(carried(op, op.operands))
                    state.update(
                        a for a, v in zip(region.arguments, sources[1], strict=True) if v in state
                    )
                _spread(region, state)
                for values in sources:
                    for slot in (slot for slot, value in enumerate(values) if value in state):
                        state.update((op.results[slot], *region.arguments[slot : slot + 1]))
    return len(state) > before


def _save(block: Block, state: set[Value]) -> None:
    ops = []
    for op in block.ops:
        for region in op.regions:
            _save(region, state)
        if op.name in IN_PLACE and op.operands[0] in state:
            target, patch, *indices = op.operands
            attrs = {key: attr for key, attr in op.attrs.items() if key != "combine"}
            name = "slice" if op.name == "update" else "gather"
            ops.append(Op(name, [target, *indices], [patch.type], attrs, location=op.location))
            kept = [ops[-1].result, *indices]
            op.name, op.operands = f"state.{op.name}", [target, patch]
            for value in kept:
                ops.append(Op("clone", [value], [value.type], location=op.location))
                op.operands.append(ops[-1].result)
        ops.append(op)
    block.ops = ops
