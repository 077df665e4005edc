"""Kernels that take one block of rows through several executables while it is in cache."""

from collections.abc import Mapping
from functools import partial

from ....scheduler.ir import dims
from ....scheduler.ir.indexing import delinearize
from ....scheduler.ir.program import Function, Op, Value
from ....scheduler.ir.windows import windows_of
from ...codegen.assembly import Register
from ...codegen.elements import Elements
from ...codegen.launch_args import PASSING_BYTES, Argument
from ..passes.plan import KernelKind, KernelPlan, main_op
from .batched import Batched
from .kernel import Kernel, Range
from .loops import Loops
from .packed import Packed
from .scratch import PASSING
from .windows import SlidingWindows


def stages_of(executable: Function, functions: Mapping[str, Function]) -> list[Function]:
    """The executables in a chain or a block, or none."""
    return [functions[op.attrs["entry"]] for op in executable.body.ops if op.name == "dispatch"]


class _Staged(Kernel):
    """What passes from stage to stage is kept in the lane's scratch memory, if it fits."""

    def pass_through_scratch(
        self, outer: Elements, rows: list[Range], rank: int
    ) -> dict[Value, Register]:
        """The address of each binding, given which `rows` of `rank` axes each stage makes."""
        bases = {binding: outer.bases[binding] for binding in self.body.arguments}
        for number, (stage, (top, bottom)) in enumerate(
            zip(self.body.ops[:-1], rows, strict=False)
        ):
            value = stage.operands[-1]
            row_bytes = outer.number(dims.product(value.shape[-rank:]) * value.dtype.itemsize)
            # A stage reads only what the one before it wrote, so two places take turns.
            place = self.scratch + PASSING + number % 2 * PASSING_BYTES
            fits = (bottom - top) * row_bytes <= PASSING_BYTES
            bases[value] = fits.select(place - top * row_bytes, bases[value])
        return bases

    def stage_elements(
        self, outer: Elements, stage: Op, bases: Mapping[Value, Register]
    ) -> Elements:
        executable = self.functions[stage.attrs["entry"]]
        pairs = zip(executable.body.arguments, stage.operands, strict=True)
        addresses = {binding: bases[operand] for binding, operand in pairs}
        sizes = [outer.number(size) for size in stage.attrs["sizes"]]
        return Elements(self.code, executable, outer.vector_width, outer.context, addresses, sizes)


class Chain(_Staged):
    def write_unit(self, outer: Elements, unit: Register) -> None:
        *batch, height, _ = self.body.ops[0].operands[-1].shape
        count = dims.product(batch)
        matrices, (top, bottom) = self.blocks(outer, unit, count, height)
        with outer.loop(*matrices, count) as matrix:
            rows = top + outer.number(matrix * height), bottom + outer.number(matrix * height)
            bases = self.pass_through_scratch(outer, [rows] * len(self.body.ops), rank=1)
            for stage in self.body.ops:
                executable = self.functions[stage.attrs["entry"]]
                elements = self.stage_elements(outer, stage, bases)
                if KernelPlan.of(executable).kind is KernelKind.LOOPS:
                    Loops(executable, self.functions, self.site).write_rows(elements, *rows)
                    continue
                product = Batched(executable, self.functions, self.site)
                own = product.op.result.shape[:-2]
                at = delinearize(elements.bind(outer.number(matrix), dims.product(own)), own)
                product.write_matrix_rows(elements, at, (top, bottom))


class BandedBlock(_Staged):
    """After the block's own arguments, each stage has the words that come before `BINDINGS`."""

    def write_unit(self, outer: Elements, unit: Register) -> None:
        stages = self.body.ops
        (image, _), band = self.blocks(outer, unit, *stages[-1].operands[-1].shape[:2])
        bands = [band] * len(stages)
        if KernelPlan.of(self.functions[stages[0].attrs["entry"]]).kind is KernelKind.PACKED:
            bands[0] = self._lines_read(self.stage_elements(outer, stages[1], outer.bases), band)
        firsts = [image * outer.number(stage.operands[-1].shape[1]) for stage in stages]
        lines = [
            (first + top, first + bottom)
            for first, (top, bottom) in zip(firsts, bands, strict=True)
        ]
        bases = self.pass_through_scratch(outer, lines, rank=2)
        own = Argument.BINDINGS + 3 * len(self.body.arguments) + len(self.executable.attrs["sizes"])
        for number, (stage, (top, bottom)) in enumerate(zip(stages, lines, strict=True)):
            executable = self.functions[stage.attrs["entry"]]
            elements_of = partial(self.stage_elements, outer, stage, bases)
            kind, width = KernelPlan.of(executable).kind, outer.number(stage.operands[-1].shape[2])
            header = self.arguments.word(own + number * Argument.BINDINGS)
            place = executable, self.functions, self.site._replace(arguments=header)
            if kind is KernelKind.WINDOW:
                SlidingWindows(*place).write_lines(elements_of(), (top, bottom))
            elif kind is KernelKind.LOOPS:
                Loops(*place).write_rows(elements_of(), top * width, bottom * width)
            else:
                Packed(*place).write_rows(elements_of, top * width, bottom * width)

    def _lines_read(self, elements: Elements, band: Range) -> Range:
        """Those of its operand, by the second stage, for a `band` of its result."""
        op = main_op(self.functions[self.body.ops[1].attrs["entry"]].body)
        assert op is not None
        axis = windows_of(op)[0]
        first = band[0] * axis.step + elements.number(axis.position(0, 0))
        last = band[1] * axis.step + elements.number(axis.position(-1, axis.length - 1))
        return first.max(0), (last + 1).min(elements.number(axis.size))
