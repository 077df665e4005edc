"""The inside of a .tlm file: a program as named arrays, one of which is its text."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import CompileError
from ...scheduler.ir.parser import parse_source
from ...scheduler.ir.printer import INLINE_ELEMENTS, Printer
from ...scheduler.ir.program import BYTE, Array, Op, Program, walk
from .container import Contents, replace_container
from .header import damaged

TEXT = "program"
MAX_TEXT_BYTES = 256 << 20


def save(program: Program, path: str | os.PathLike[str]) -> None:
    replace_container(Path(path), to_arrays(program))


class _ExactPrinter(Printer):
    def attr(self, attr: Any) -> str:
        if (node := _onnx_node(attr)) is not None:
            return super().attr((node[0], np.frombuffer(node[1], BYTE)))
        if isinstance(attr, np.ndarray) and attr.dtype.kind == "f" and not _reads_back(attr):
            return "@" + self.weights.setdefault(id(attr), (f"w{len(self.weights)}", attr))[0]
        return super().attr(attr)


def _onnx_node(attr: Any) -> tuple[str, bytes] | None:
    """The operator and the model of a host call that runs one ONNX node."""
    return data if callable(attr) and isinstance(data := attr.as_data(), tuple) else None


def _reads_back(array: Array) -> bool:
    """Whether text keeps every bit. It loses the sign of a NaN, and obeys NumPy's print options."""
    sample = array.flat[:INLINE_ELEMENTS]
    with np.errstate(all="ignore"):
        again = np.array([float(str(item)) for item in sample], array.dtype)
    return again.tobytes() == sample.tobytes()


def host_calls(program: Program) -> list[Op]:
    return [op for each in program.routines() for op in walk(each.body) if op.name == "host_call"]


def to_arrays(program: Program) -> dict[str, Array]:
    for op in host_calls(program):
        if _onnx_node(op.attrs["fn"]) is None:
            raise CompileError(
                f"{op.location}: the host call {op.attrs['fn'].__name__!r} cannot be saved, "
                "because a saved module holds no Python code"
            )
    return encode(program)


def encode(program: Program) -> dict[str, Array]:
    """A host call of the user's own comes out as its name alone."""
    printer = _ExactPrinter()
    text = printer.program(program).encode()
    if len(text) > MAX_TEXT_BYTES:
        raise CompileError(f"the program is too long to save: over {MAX_TEXT_BYTES} bytes of text")
    return {TEXT: np.frombuffer(text, BYTE), **dict(printer.weights.values())}


def read_program(contents: Contents, fallback: Callable[[str, bytes], object]) -> Program:
    """`fallback` makes the host call for an ONNX node, from its operator and its model."""
    name, arrays, _ = contents
    if TEXT not in arrays or arrays[TEXT].nbytes > MAX_TEXT_BYTES:
        raise damaged(name, f"it needs a program, of at most {MAX_TEXT_BYTES} bytes")
    try:
        text = arrays[TEXT].tobytes().decode()
    except UnicodeDecodeError:
        raise damaged(name, "its program is not text") from None
    try:
        program = parse_source(text, TEXT, arrays)
    except CompileError as error:
        raise CompileError(f"{name} holds a program that is not valid: {error}") from None
    if not program.of_kind("public"):
        raise damaged(name, "it has no public function")
    for op in host_calls(program):
        match op.attrs.get("fn"):
            case (str() as operator, np.ndarray() as model):
                op.attrs["fn"] = fallback(operator, model.tobytes())
            case _:
                raise damaged(name, "it has a host call that is not an ONNX node")
    return program
