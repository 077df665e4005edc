"""For a device whose queue can only block: the host waits before and after every operation."""

from ...ir.op_rules import is_time
from ...ir.program import Op, Program, Value, all_host_blocks
from ..flow.prune import PURE


def make_synchronous(program: Program) -> None:
    for block in all_host_blocks(program):
        ops: list[Op] = []
        awaited: set[Value] = set()
        """The fences awaited since the last operation with an effect."""
        for op in block.ops:
            if op.name == "fence.await":
                _await(op.operands[0], ops, awaited)
                continue
            queued = op.name.startswith("queue.")
            if queued and op.operands and is_time(op.operands[-1]):
                _await(op.operands.pop(), ops, awaited)
            ops.append(op)
            if op.name not in PURE:
                awaited.clear()
            if queued:
                _await(op.results[-1], ops, awaited)
        block.ops = ops


def _await(fence: Value, ops: list[Op], awaited: set[Value]) -> None:
    if fence not in awaited:
        awaited.add(fence)
        ops.append(Op("fence.await", [fence]))
