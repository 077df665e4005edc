"""A program inside a pickle: the arrays of a .tlm file, and none of the IR's own classes."""

from collections.abc import Callable
from typing import Any

from ...errors import CompileError
from ...scheduler.ir.parser import Parser
from ...scheduler.ir.program import Array, Program
from .container import VERSION
from .contents import TEXT, encode, host_calls

Pickled = tuple[int, dict[str, Array], list[Any]]
"""The version of the format, its arrays, and what each host call calls."""


def to_pickle(program: Program) -> Pickled:
    return VERSION, encode(program), [op.attrs["fn"].as_data() for op in host_calls(program)]


def from_pickle(pickled: Pickled, host_function: Callable[[Any], object]) -> Program:
    version, arrays, described = pickled
    if version > VERSION:
        raise CompileError(
            f"this pickled module has format version {version}, but this Timelane reads only up to "
            f"version {VERSION}: upgrade Timelane"
        )
    # A pickle can run any code, so the further checks that a file gets would protect nobody.
    program = Parser(arrays[TEXT].tobytes().decode(), "<pickle>", arrays).program()
    for op, callee in zip(host_calls(program), described, strict=True):
        op.attrs["fn"] = host_function(callee)
    return program
