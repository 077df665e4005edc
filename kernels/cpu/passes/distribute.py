"""Decides what kind of kernel each executable becomes, and cuts it into workgroups."""

from ....scheduler.ir.program import Block, Program
from ...passes.workspaces import add_workspaces
from .attention import plan_attention
from .loops import plan_loops
from .ordering import plan_scan, plan_sort
from .plan import KernelPlan, main_op
from .planes import plan_planar
from .products import plan_batched, plan_packed, plan_quantize, plan_window
from .tree_ensemble import plan_tree_ensemble

_PLANNERS = {
    "matmul": plan_batched,
    "conv": plan_window,
    "pool": plan_window,
    "attention": plan_attention,
    "quantize_rows": plan_quantize,
    "descend": plan_tree_ensemble,
    "accumulate": plan_scan,
    "sort": plan_sort,
    "argsort": plan_sort,
}
"""For operations that have no packed weight."""


def distribute(program: Program) -> None:
    for executable in program.of_kind("executable"):
        executable.attrs.update(_plan(executable.body).attrs())
    add_workspaces(program)


def _plan(body: Block) -> KernelPlan:
    if (op := main_op(body)) is None:
        return plan_loops(body)
    if op.attrs.get("planar"):
        return plan_planar(body, op)
    return plan_packed(body, op) if op.attrs.get("packed") else _PLANNERS[op.name](body, op)
