"""Reading the command buffers of a scheduled program."""

from . import dims
from .dims import Dim
from .program import Function, Op, Program, Value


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


def work_of(dispatch: Op, program: Program) -> Dim:
    """The backend's estimate of the time that `dispatch` takes."""
    attrs = program.functions[dispatch.attrs["entry"]].attrs
    actual = zip(attrs["sizes"], dispatch.attrs["sizes"], strict=True)
    return dims.substitute(attrs["work"], {s: size for dim, size in actual for s in dim.symbols})
