"""The GPU's own passes. They are the same for every adapter."""

from ...scheduler.ir import dims
from ...scheduler.ir.indexing import last_long_axis
from ...scheduler.ir.ops import VIEWS
from ...scheduler.ir.program import Program, Value, symbols_of
from ...scheduler.ir.trees import check_trees
from ...scheduler.options import OwnPasses, Pass
from ..passes.halves import read_halves_in_place
from ..passes.reductions import split_reductions
from ..passes.vectors import sum_vector_products
from ..passes.workspaces import add_workspaces
from .emit.generate import plan_kernel
from .emit.products import PRODUCTS


def own_passes() -> OwnPasses:
    return OwnPasses(
        rewrite=(
            Pass("float-rows", "flow", keep_rows_in_floats),
            Pass("halves", "flow", read_halves_in_place),
            Pass("vector-products", "flow", sum_vector_products, optimises=True),
        ),
        prepare=(
            Pass("split-reductions", "flow", split_reductions, optimises=True),
            Pass("weights", "flow", mark_weights),
        ),
        tile=(Pass("distribute", "flow", distribute),),
        stored_axis=lambda contraction: last_long_axis(contraction.result.shape),
        skipped=("stage",),  # An input is on the GPU whole before a loop begins.
    )


def keep_rows_in_floats(program: Program) -> None:
    """Rounding the rows of a matmul in blocks to int8 would gain no speed here."""
    for op in program.routine_ops():
        if op.name == "block_matmul" and (rounding := op.operands[0].made_by("quantize_rows")):
            op.operands[0] = rounding.operands[0]


def mark_weights(program: Program) -> None:
    """A product is `packed` if all launches have the same right operand, and so can share tiles."""
    for op in program.routine_ops():
        if op.name == "descend":
            check_trees(op)
        elif op.name in PRODUCTS:
            is_one_matrix = op.name != "matmul" or len(op.operands[1].shape) == 2
            if is_one_matrix and all(map(_is_weight, op.operands[1:])):
                op.attrs["packed"] = True


def _is_weight(value: Value) -> bool:
    while (view := value.made_by(*VIEWS)) is not None and not symbols_of([view]):
        value = view.operands[0]
    return value.made_by("constant") is not None


def distribute(program: Program) -> None:
    for executable in program.of_kind("executable"):
        plan = plan_kernel(executable.body)
        count = dims.ceildiv(plan.phases[-1], plan.shared_rows or 1) * plan.column_tiles
        executable.attrs.update(workgroups=(count,), work=plan.work)
        if plan.workspace != 0:
            executable.attrs["workspace"] = plan.workspace
    add_workspaces(program)
