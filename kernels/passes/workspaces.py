"""Gives kernels the memory in which one phase leaves results for the next."""

from ...scheduler.ir import dims
from ...scheduler.ir.program import BYTE, Program, TensorType, Value, walk


def add_workspaces(program: Program) -> None:
    """An executable with a `workspace` of so many bytes gets that as its last binding."""
    for executable in program.of_kind("executable"):
        if "workspace" in executable.attrs:
            type = TensorType((executable.attrs["workspace"],), BYTE)
            executable.body.arguments.append(Value(type))
            executable.attrs["access"] += ("write",)
    for function in program.routines():
        for op in walk(function.body):
            attrs = program.functions[op.attrs["entry"]].attrs if "entry" in op.attrs else {}
            if "workspace" in attrs:
                pairs = zip(attrs["sizes"], op.attrs["sizes"], strict=True)
                sizes = {name: size for formal, size in pairs for name in formal.symbols}
                op.add_result(TensorType((dims.substitute(attrs["workspace"], sizes),), BYTE))
                op.attrs["tied"] += (-1,)
