"""Folds slices into the loads that they are taken from."""

from ...ir.program import Op, Program, walk
from .fold import nested_window
from .prune import remove_dead


def fold_slices(program: Program) -> None:
    for function in program.routines():
        for dispatch in [op for op in walk(function.body) if op.name == "dispatch"]:
            for body in dispatch.regions:
                for op in body.ops:
                    _fold(op)
                remove_dead(body)


def _fold(op: Op) -> None:
    if op.name == "slice" and (load := op.operands[0].made_by("load")) is not None:
        op.name, op.operands, op.attrs = "load", load.operands.copy(), nested_window(load, op)
