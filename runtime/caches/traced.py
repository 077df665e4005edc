"""Lets a traced program that uses parameters be cached as a file is, but without its weights."""

from typing import Any

import numpy as np
import xxhash

from ...scheduler.ir.printer import Printer
from ...scheduler.ir.program import BYTE, Array, Program
from ...support.disk_cache import digest
from ...support.parameter_files import is_parameter, tensor_of
from ..format.container import Contents
from ..format.contents import host_calls
from .artifacts import Stored


class _KeyPrinter(Printer):
    """Gives a parameter by its layout, and any other array by a digest of its elements."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: dict[int, tuple[int, Array]] = {}
        """By id, and numbered in the order of their first use."""

    def attr(self, attr: Any) -> str:
        if not isinstance(attr, np.ndarray):
            return super().attr(attr)
        if (tensor := tensor_of(attr)) is None:
            return repr((attr.dtype.str, attr.shape, xxhash.xxh3_128_hexdigest(attr.tobytes())))
        number, _ = self.tensors.setdefault(id(tensor), (len(self.tensors), tensor))
        place = number, tensor.nbytes, attr.ctypes.data - tensor.ctypes.data
        return repr((attr.dtype.str, attr.shape, attr.strides, *place))


def as_stored(program: Program) -> Program | Stored:
    """`program` itself if it has no parameters, or has Python code, which no cache can hold."""
    ops = program.routine_ops()
    if host_calls(program) or not any(is_parameter(op.attrs.get("value")) for op in ops):
        return program
    printer = _KeyPrinter()
    key = digest(printer.program(program))
    arrays = {str(number): each.reshape(-1).view(BYTE) for number, each in printer.tensors.values()}
    return Stored(Contents("the traced function", arrays, key), program.copy)
