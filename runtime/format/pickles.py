"""A program inside a pickle: the arrays of a .tlm file, and none of the IR's own classes."""

from typing import Any

from ...errors import CompileError
from ...frontends.numpy_api.helpers import HostFunction
from ...frontends.onnx_import.fallback import Fallback
from ...scheduler.ir.parser import Parser
from ...scheduler.ir.program import Array, Program
from .container import VERSION
from .contents import TEXT, encode, host_calls

Pickled = tuple[int, dict[str, Array], list[Any]]
"""The version of the format, its arrays, and what each host call calls."""


def to_pickle(program: Program) -> Pickled:
    callees = (op.attrs["fn"] for op in host_calls(program))
    described = [(f.operator, f.model) if isinstance(f, Fallback) else vars(f) for f in callees]
    return VERSION, encode(program), described


def from_pickle(pickled: Pickled) -> Program:
    version, arrays, described = pickled
    if version > VERSION:
        raise CompileError(
            f"this pickled module has format version {version}, but this Timelane reads only up to "
            f"version {VERSION}: upgrade Timelane"
        )
    # A pickle can run any code, so the further checks that a file gets would protect nobody.
    program = Parser(arrays[TEXT].tobytes().decode(), "<pickle>", arrays).program()
    for op, callee in zip(host_calls(program), described, strict=True):
        if isinstance(callee, tuple):
            op.attrs["fn"] = Fallback(*callee)
        else:
            op.attrs["fn"] = function = HostFunction(callee["fn"], (), None)
            vars(function).update(callee)
    return program
