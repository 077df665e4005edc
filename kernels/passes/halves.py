"""Has products read a weight of 16 bits as it is stored, where the program widens it first."""

import numpy as np

from ...scheduler.ir.encodings import stored_half
from ...scheduler.ir.program import Program
from .vectors import FEW_TERMS


def read_halves_in_place(program: Program) -> None:
    for op in program.routine_ops():
        if op.name not in ("matmul", "block_matmul") or op.result.dtype != np.float32:
            continue
        position = 1 if op.name == "matmul" else 2
        half = stored_half(op.operands[position])
        if half is None or len(half.shape) != 2:
            continue
        # A product with a vector or a tiny matrix becomes a sum, which takes only float32.
        is_matrix = all(isinstance(size, int) and size > FEW_TERMS for size in half.shape)
        if is_matrix or op.name == "block_matmul":
            op.operands[position], op.attrs["packed"] = half, True
