"""Plans tree ensembles, such as random forests and boosted trees."""

from ....scheduler.ir import dims
from ....scheduler.ir.program import Block, Op
from .plan import WORKGROUP_WORK, KernelKind, KernelPlan

WALKS = 8
"""How many trees a row goes down at once. Each walk needs a register."""
ROWS = 128
WALK_WORK = 1024
"""The work of one walk of a usual depth."""


def plan_tree_ensemble(body: Block, op: Op) -> KernelPlan:
    rows, _ = op.result.shape
    each = dims.maximum(dims.minimum(rows, ROWS), 1) * WALKS * WALK_WORK
    trees = dims.ceildiv(WORKGROUP_WORK, each) * WALKS
    return KernelPlan.over(
        KernelKind.TREE_ENSEMBLE, op.result.shape, (ROWS, trees), op.result.tensor.size * WALK_WORK
    )
