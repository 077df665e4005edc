"""Quantises rows of floats to int8, with a scale for each block."""

import math

from ....scheduler.ir import dims
from ....scheduler.ir.encodings import RECORD_TAIL, SMALLEST_PEAK
from ....scheduler.ir.indexing import delinearize
from ...codegen.assembly import Register
from ...codegen.elements import Elements
from .kernel import Kernel


class QuantizeRows(Kernel):
    def write_unit(self, elements: Elements, unit: Register) -> None:
        (source,), block = self.op.operands, self.op.attrs["block"]
        shape, blocks = source.shape[:-1], dims.evaluate(source.shape[-1], {}) // block
        (rows,) = self.blocks(elements, unit, dims.product(shape))
        with elements.loop(*rows, dims.product(shape)) as row:
            first = (*delinearize(row, shape), 0)
            start, records = (elements.address(v, first) for v in (source, self.store.operands[0]))
            with self.code.loop(0, blocks) as number:
                values = (start + number * (4 * block)).load("float", block)
                _write_record(values, records + number * (block + RECORD_TAIL))


def _write_record(values: Register, record: Register) -> None:
    code, block = values.code, values.vector_width
    # Compared as integers, a NaN is the largest.
    sizes = values.convert("bitcast", "i32") & (2**31 - 1)
    largest = code.call(f"llvm.vector.reduce.smax.{sizes.suffix}", "i32", sizes)
    peak = largest.convert("bitcast", "float")
    inverse = (peak > SMALLEST_PEAK).select(peak.like(127) / peak, 0)
    rounded = (values * inverse).intrinsic("rint").convert("fptosi", "i32")
    quantized = code.emit("i32", block, f"freeze {rounded}")
    total = code.call(f"llvm.vector.reduce.add.{quantized.suffix}", "i32", quantized)
    record.store(quantized.convert("trunc", "i8"))
    (record + block).store((peak < math.inf).select(peak / 127, math.nan))
    (record + block + 4).store(total.convert("sitofp", "float"))
