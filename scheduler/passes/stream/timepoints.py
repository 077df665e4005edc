"""Says when everything is ready, in the plainest correct way. Later passes remove needless waits.

Whatever starts work takes a timepoint to wait for and gives one back, and the host awaits its
results at once. A block ends with a timepoint that covers all of its work; that is what travels out
of a branch, round a loop and back from a call.
"""

from collections.abc import Sequence

from ...ir.program import LOOPS, Block, Handle, Op, Program, Value, inputs_of, storage_of

TIMEPOINT = Handle.TIMEPOINT


def place_timepoints(program: Program) -> None:
    for function in program.routines():
        body = function.body
        if function.kind == "private":
            body.arguments.append(Value(TIMEPOINT))
            _place(body, body.arguments[-1])
            continue
        # The caller's `wait=` and `signal=` come and go beside the signature, not through it.
        start = Op("timepoint.import", (), [TIMEPOINT])
        _place(body, start.result)
        body.ops.insert(0, start)
        body.ops.insert(-1, Op("timepoint.export", [body.ops[-1].operands.pop()]))


def join(timepoints: Sequence[Value], ops: list[Op]) -> Value:
    """A timepoint for all of `timepoints`, adding the operation that makes it, if any, to `ops`."""
    distinct = list(dict.fromkeys(timepoints))
    if len(distinct) == 1:
        return distinct[0]
    ops.append(Op("timepoint.join" if distinct else "timepoint.immediate", distinct, [TIMEPOINT]))
    return ops[-1].result


def _place(block: Block, start: Value) -> None:
    ops: list[Op] = []
    issued = [start]
    readers: dict[Value, list[Value]] = {}
    storages = {op: [storage_of(value) for value in inputs_of(op)] for op in block.ops}
    for op in block.ops:
        if op.name in ("yield", "return"):
            op.operands.append(join(issued, ops))
        elif op.name == "item" and storage_of(op.operands[0]).op is None:
            # An argument, of the function or of a loop, is ready only when the block may start.
            ops.append(Op("await", [op.operands[0], start], [op.operands[0].type]))
            op.operands = [ops[-1].result]
        elif op.name == "global.store":
            op.operands.append(join([], ops))
        if op.name not in ("execute", "host_call", "call", "global.load", "if", *LOOPS):
            ops.append(op)
            continue
        written = [storage_of(op.operands[slot]) for slot in op.attrs.get("writes", ())]
        if op.name in ("if", *LOOPS):
            written = storages[op]
        if op.name != "global.load":
            wait = join([start, *(t for storage in written for t in readers.get(storage, ()))], ops)
            if op.name != "if":
                op.operands.append(wait)
            if op.name in LOOPS:
                wait = Value(TIMEPOINT)
                op.regions[0].arguments.append(wait)
            for region in op.regions if op.name != "execute" else ():
                _place(region, wait)
        results = op.results
        op.adopt([Value(result.type) for result in results])
        issued.append(op.add_result(TIMEPOINT))
        for storage in storages[op]:
            readers.setdefault(storage, []).append(issued[-1])
        ops.append(op)
        if results:
            ops.append(Op("await", op.results).adopt(results))
    block.ops = ops
