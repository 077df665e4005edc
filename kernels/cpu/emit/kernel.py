"""What the writers of all kinds of kernel share."""

from collections.abc import Mapping
from typing import NamedTuple

from ....scheduler.ir import dims
from ....scheduler.ir.dims import Dim
from ....scheduler.ir.indexing import Index, iteration_space, long_axes
from ....scheduler.ir.program import Function, Op
from ...codegen.assembly import Code, Register
from ...codegen.elements import Bindings, Context, Elements
from ...codegen.launch_args import Argument, LaunchArgs
from ...codegen.libraries import LibrarySource
from ...codegen.scopes import Extent
from ...codegen.target import Target
from ..gemm.driver import Gemm, Range
from ..gemm.panels import Scaled
from ..passes.plan import KernelPlan, main_op

__all__ = ["Kernel", "Range", "Site", "UnitRange"]


class Site(NamedTuple):
    """The function that a kernel's code goes into, and two of that function's parameters."""

    code: Code
    target: Target
    arguments: Register
    scratch: Register


class UnitRange(NamedTuple):
    """The units from `first` up to `stop`. `starts[i]` is the first unit of `launches[i]`."""

    launches: Register
    starts: Register
    first: Register
    stop: Register
    column: Register


class Kernel:
    """Writes the code for one executable. Unless a kind says otherwise, a unit is a workgroup."""

    def __init__(self, executable: Function, functions: Mapping[str, Function], site: Site) -> None:
        self.executable, self.functions, self.site = executable, functions, site
        self.code, self.target, self.arguments, self.scratch = site
        self.plan, self.body = KernelPlan.of(executable), executable.body
        self.store = self.body.ops[-1]
        self.op = main_op(self.body) or self.store
        self.own_gemms = self.gemms(self.op, self.plan, self.target)

    @classmethod
    def gemms(cls, op: Op, plan: KernelPlan, target: Target) -> list[Gemm]:
        """Those that the kernel calls."""
        return []

    @classmethod
    def helpers(cls, op: Op, plan: KernelPlan, target: Target) -> list[LibrarySource]:
        """The other shared code that it calls."""
        return []

    @property
    def is_quantized(self) -> bool:
        return any(isinstance(gemm.panel, Scaled) for gemm in self.own_gemms)

    def elements(self, launch: Register) -> Elements:
        context = Context(launch, self.arguments, self.scratch)
        bases, width = Bindings(self.executable, context), self.target.vector_width
        return Elements(self.code, self.executable, width, context, bases, bases.sizes)

    def units(self, elements: Elements) -> Register:
        # A grid with no rounds is still sent through one.
        counts = enumerate(self.plan.workgroups)
        return elements.number(
            dims.product(
                dims.minimum(n, 1) if axis in self.plan.serial else n for axis, n in counts
            )
        )

    def write(self, workgroup: UnitRange) -> None:
        self.write_unit(self.elements(workgroup.launches[0]), workgroup.first - workgroup.starts[0])

    def write_unit(self, elements: Elements, unit: Register) -> None:
        raise NotImplementedError

    def phase(self) -> Register:
        return self.arguments[Argument.PHASE] if self.plan.phases > 1 else self.code.constant(0)

    def is_last_phase(self) -> Register:
        return self.phase().equals(self.plan.phases - 1)

    def workspace(self, elements: Elements) -> Register:
        return elements.bases[self.body.arguments[-1]]

    def blocks(
        self, elements: Elements, unit: Register, *extents: Dim
    ) -> list[tuple[Register, Register]]:
        """The part of each axis of the grid that belongs to the workgroup number `unit`."""
        ranges, rounds = [], self.plan.rounds
        numbers = {False: unit, True: unit.like(0)}
        if rounds != 1:
            left = elements.context.launch[LaunchArgs.ROUNDS_LEFT]
            numbers[True] = elements.number(rounds - 1) - left
        for axis, extent in reversed(list(enumerate(extents))):
            group = numbers[is_serial := axis in self.plan.serial]
            if axis:
                count = elements.number(self.plan.workgroups[axis])
                group, numbers[is_serial] = group % count, group // count
            size = elements.number(self.plan.block[axis])
            ranges.append((group * size, ((group + 1) * size).min(elements.number(extent))))
        return ranges[::-1]

    def write_epilogue(
        self,
        elements: Elements,
        row: Index,
        left: Register,
        right: Register,
        sums: Register,
        axis: int = -1,
    ) -> None:
        """Take some columns of one row of the main operation from `sums` to the kernel's result.

        The row lies along `axis`, and `row` is its index along the others.
        """
        result, (space, order) = self.op.result, iteration_space(self.body)
        columns, before = result.shape[axis], axis % len(result.shape)
        elements.is_rough = self.op.attrs.get("rough", False)
        origin = sums - left * result.dtype.itemsize
        elements.sources[result] = lambda index: elements.load(origin, index[axis], result.dtype)
        # With one column, no loop variable keeps the epilogue behind the code that made the sums.
        guard = (elements.pin(),) if columns == 1 else ()
        extent = Extent.of(columns, self.epilogue_block())
        elements.streams = dims.nonnegative(self.epilogue_block() - columns)
        for column in elements.covering_loop(
            left, right, columns, extent, self.epilogue_registers()
        ):
            own = (*row[:before], column, *row[before:])
            positions = (at for at, _ in long_axes(own, result.shape))
            index = tuple(0 if size == 1 else next(positions) for size in space.shape)
            value = elements.element(space, index, guard)
            elements.write(self.store, tuple(index[each] for each in order), value)
        elements.streams = False

    def epilogue_registers(self) -> int:
        """How many vectors go through the epilogue side by side."""
        return 2

    def epilogue_block(self) -> Dim:
        """How many columns `write_epilogue` gets, except at the end of a row."""
        block: Dim = self.plan.block[-1]
        return block
