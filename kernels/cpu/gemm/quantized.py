"""Products of float32 by a weight that go through a narrow type, and the choice of which do."""

import math
from typing import NamedTuple

from ....scheduler.ir.program import Op
from ...codegen.assembly import Register
from ...codegen.target import Target
from ..passes.products import weight_shape
from ..passes.winograd import suits_winograd
from ..quantization import FACTORS_PITCH, NARROW_TYPES, DepthBlocks, InQuantizedPanels
from . import amx
from .accumulators import FastInnerProduct, InPairs
from .arguments import GemmCall
from .driver import Gemm, Range, panel_shape
from .microkernels import faster_than_fma
from .panels import Scaled
from .quantizer import QuantizeCall
from .tile_quantizer import TileQuantizer


def quantized_gemm(name: str, multiple: int, target: Target) -> Gemm | None:
    """None if that would be no faster than float32."""
    if (microkernel := faster_than_fma(name, target)) is None:
        return None
    dtype = NARROW_TYPES[name]
    is_crossed = microkernel.layout is FastInnerProduct
    if is_crossed and multiple == 64:
        multiple = 32  # Two steps of four vectors would leave too few registers for sums.
    shape = (dtype, 1, amx.SIDE) if microkernel.is_amx else panel_shape(multiple, dtype, target)
    return Gemm(microkernel, Scaled(*shape, microkernel.in_groups, is_crossed), target)


class QuantizedProduct(NamedTuple):
    gemm: Gemm
    blocks: DepthBlocks
    is_winograd: bool

    @classmethod
    def of(cls, op: Op, multiple: int, target: Target) -> "QuantizedProduct | None":
        for name in op.attrs.get("quantized", ()):
            if (gemm := quantized_gemm(name, multiple, target)) is not None:
                *lengths, channels, _ = weight_shape(op)
                if op.name == "conv" and suits_winograd(op):
                    return cls(gemm, DepthBlocks.for_winograd(channels), True)
                return cls(
                    gemm, DepthBlocks.of(math.prod(lengths), channels, gemm.panel.dtype), False
                )
        return None

    @property
    def packing(self) -> InQuantizedPanels:
        kernel = self.gemm.microkernel
        layouts = kernel.layout is InPairs, kernel.layout is FastInnerProduct
        traits = kernel.in_groups, kernel.is_biased, *layouts, self.is_winograd
        return InQuantizedPanels(self.blocks, self.gemm.panel.width, *traits)

    @property
    def tiles(self) -> TileQuantizer:
        """For Winograd's rule."""
        return TileQuantizer(self.blocks.depth, self.packing.is_crossed)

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

    def multiply(self, call: GemmCall, columns: Range) -> None:
        """All blocks of some quantised rows, by some `columns`."""
        code, (left, right), blocks = call.rows.code, columns, self.blocks
        if self.gemm.microkernel.is_amx:
            call = self._piece(call, left.like(0), left)
            self.gemm.call(
                call._replace(runs=blocks.total, apart=blocks.record_bytes, columns=right - left)
            )
            return
        with (
            code.loop(left, right, self.gemm.panel.width) as column,
            code.loop(0, blocks.total) as number,
        ):
            own = call._replace(sums=call.sums + (column - left) * 4, accumulate=number)
            self.multiply_block(
                own._replace(skip=number * blocks.record_bytes), number, column, right
            )

    def multiply_block(
        self, call: GemmCall, number: Register, column: Register, right: Register
    ) -> None:
        """One block of them, by the panel that begins at a `column`."""
        columns = (right - column).min(self.gemm.panel.width)
        self.gemm.multiply_piece(self._piece(call, number, column)._replace(columns=columns))

    def _piece(self, call: GemmCall, number: Register, column: Register) -> GemmCall:
        panel, blocks = self.gemm.panel, self.blocks
        before = (column // panel.width * blocks.total + number) * panel.nbytes(blocks.steps)
        piece = call.panel + blocks.total * 4 * FACTORS_PITCH + before
        return call._replace(panel=piece, depth=blocks.steps)
