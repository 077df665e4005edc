"""Products of float32 by a weight that go through int16 or int8, and the choice of which do."""

import math
from typing import NamedTuple

import numpy as np

from ....scheduler.ir.program import Op
from ...codegen.assembly import Register
from ...codegen.target import Target
from ..passes.precision import gaining_bits
from ..passes.products import weight_shape
from ..passes.winograd import suits_winograd
from ..quantization import FACTORS_PITCH, DepthBlocks, InQuantizedPanels
from .accumulators import InPairs
from .arguments import GemmCall
from .driver import Gemm, panel_shape
from .microkernels import faster_than_fma
from .panels import Scaled
from .quantizer import QuantizeCall


def quantized_gemm(bits: int, multiple: int, target: Target) -> Gemm | None:
    """None if that would be no faster than float32."""
    if (microkernel := faster_than_fma(bits, target)) is None:
        return None
    shape = panel_shape(multiple, np.dtype(f"i{bits // 8}"), target)
    return Gemm(microkernel, Scaled(*shape, microkernel.in_groups), target)


class QuantizedProduct(NamedTuple):
    gemm: Gemm
    blocks: DepthBlocks
    is_winograd: bool

    @classmethod
    def of(cls, op: Op, multiple: int, target: Target) -> "QuantizedProduct | None":
        for bits in gaining_bits(op):
            if (gemm := quantized_gemm(bits, multiple, target)) is not None:
                *lengths, channels, _ = weight_shape(op)
                if op.name == "conv" and suits_winograd(op):
                    return cls(gemm, DepthBlocks.for_winograd(channels), True)
                return cls(gemm, DepthBlocks.of(math.prod(lengths), channels, bits), False)
        return None

    @property
    def bits(self) -> int:
        return 8 * self.gemm.panel.dtype.itemsize

    @property
    def packing(self) -> InQuantizedPanels:
        kernel = self.gemm.microkernel
        traits = kernel.in_groups, kernel.is_biased, kernel.layout is InPairs, self.is_winograd
        return InQuantizedPanels(self.blocks, self.bits, self.gemm.panel.width, *traits)

    def quantize(self, call: QuantizeCall, number: Register) -> Register:
        """One block of some rows, given the packed weight as `factors`."""
        channel = number % self.blocks.in_tap * self.blocks.length
        return self.gemm.quantize(
            call._replace(
                length=(-channel + self.blocks.channels).min(self.blocks.length),
                depth=self.blocks.depth,
                factors=call.factors + number * (4 * FACTORS_PITCH),
                skip=channel * 4,
            )
        )

    def multiply(self, call: GemmCall, number: Register, column: Register, right: Register) -> None:
        """That block of some quantised rows, by the panel that begins at a `column`."""
        panel, steps = self.gemm.panel, self.gemm.k_steps(self.blocks.depth)
        pieces = call.panel + self.blocks.total * 4 * FACTORS_PITCH
        piece = pieces + (column // panel.width * self.blocks.total + number) * panel.nbytes(steps)
        columns = (right - column).min(panel.width)
        self.gemm.multiply_piece(call._replace(panel=piece, depth=steps, columns=columns))
