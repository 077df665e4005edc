"""Kernels that take one block of rows through several executables while it is in cache."""

from collections.abc import Mapping

from ....scheduler.ir import dims
from ....scheduler.ir.indexing import delinearize
from ....scheduler.ir.program import Function
from ...codegen.assembly import Register
from ...codegen.elements import Elements
from ...codegen.launch_args import PASSING_BYTES
from ..passes.plan import Kind, Plan
from .batched import Batched
from .kernel import Kernel
from .loops import Loops
from .scratch import PASSING

STAGES: dict[Kind, type[Kernel]] = {Kind.LOOPS: Loops, Kind.BATCHED: Batched}


def stages_of(executable: Function, functions: Mapping[str, Function]) -> list[Function]:
    """The executables in a chain, or none."""
    return [functions[op.attrs["entry"]] for op in executable.body.ops if op.name == "dispatch"]


class Chain(Kernel):
    """What passes from stage to stage is kept in the lane's scratch memory, if the block fits."""

    def write_unit(self, outer: Elements, unit: Register) -> None:
        *batch, height, _ = self.body.ops[0].operands[-1].shape
        count = dims.product(batch)
        matrices, (top, bottom) = self.blocks(outer, unit, count, height)
        with outer.loop(*matrices, count) as matrix:
            start, bases = outer.number(matrix * height), dict(outer.bases)
            for number, value in enumerate(stage.operands[-1] for stage in self.body.ops[:-1]):
                row_bytes = outer.number(value.shape[-1] * value.dtype.itemsize)
                # A stage reads only what the one before it wrote, so two places take turns.
                place = self.scratch + PASSING + number % 2 * PASSING_BYTES
                fits = (bottom - top) * row_bytes <= PASSING_BYTES
                bases[value] = fits.select(place - (start + top) * row_bytes, bases[value])
            for stage in self.body.ops:
                executable = self.functions[stage.attrs["entry"]]
                addresses = [bases[operand] for operand in stage.operands]
                sizes = [outer.number(size) for size in stage.attrs["sizes"]]
                elements = Elements(
                    self.code, executable, outer.vector_width, outer.context, addresses, sizes
                )
                kernel = STAGES[Plan.of(executable).kind](executable, self.functions, self.site)
                if isinstance(kernel, Batched):
                    own = kernel.op.result.shape[:-2]
                    at = delinearize(elements.bind(outer.number(matrix), dims.product(own)), own)
                    kernel.write_matrix_rows(elements, at, (top, bottom))
                else:
                    kernel.write_rows(elements, start + top, start + bottom)
