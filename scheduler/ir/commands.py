"""Reading the command buffers of a scheduled program."""

from .dims import Dim
from .program import Function, Op, Value


def waves_of(commands: Function) -> list[list[Op]]:
    """The dispatches between one barrier and the next."""
    waves: list[list[Op]] = [[]]
    for op in commands.body.ops:
        if op.name == "barrier":
            waves.append([])
        elif op.name == "dispatch":
            waves[-1].append(op)
    return waves


def place_of(operand: Value) -> tuple[Value, Dim]:
    """The binding or constant that an operand of a dispatch lies in, and its offset in bytes."""
    view = operand.made_by("view")
    return (operand, 0) if view is None else (view.operands[0], view.attrs["offset"])
