"""Checks and plans tree ensembles, such as random forests and boosted trees."""

from ....errors import CompileError
from ....scheduler.ir import dims
from ....scheduler.ir.program import Block, Op
from ....scheduler.ir.trees import is_sound
from .plan import WORKGROUP_WORK, KernelKind, KernelPlan

WALKS = 8
"""How many trees a row goes down at once. Each walk needs a register."""
ROWS = 128
WALK_WORK = 1024
"""The work of one walk of a usual depth."""


def check_trees(op: Op) -> None:
    """The kernel follows the table without looking at any bound."""
    (rows, table), bits = op.operands, op.attrs["bits"]
    features, constant = dims.evaluate(rows.shape[1], {}), table.made_by("constant")
    if constant is None or not is_sound(constant.attrs["value"], bits, features):
        raise CompileError(f"{op.location}: its trees are cyclic, out of range, or not constant")


def plan_tree_ensemble(body: Block, op: Op) -> KernelPlan:
    rows, _ = op.result.shape
    each = dims.maximum(dims.minimum(rows, ROWS), 1) * WALKS * WALK_WORK
    trees = dims.ceildiv(WORKGROUP_WORK, each) * WALKS
    return KernelPlan.over(
        KernelKind.TREE_ENSEMBLE, op.result.shape, (ROWS, trees), op.result.tensor.size * WALK_WORK
    )
