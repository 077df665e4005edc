"""Finds and plans the convolutions and pools that are best done with their channels first.

Inside a network, images keep their channels last. But turning an image round and back costs more
than one light convolution does, and a few channels fill no vector.
"""

from typing import NamedTuple

from ....scheduler.ir import dims
from ....scheduler.ir.dims import Dim, floordiv, maximum, minimum
from ....scheduler.ir.indexing import last_long_axis, stride_of
from ....scheduler.ir.ops import POINTWISE
from ....scheduler.ir.program import Block, Op, Program, Value, walk
from ....scheduler.ir.windows import Window, windows_of
from ....scheduler.passes.flow.prune import remove_dead
from ...codegen.sizes import even_block
from .loops import cost_of
from .plan import WORK_PER_BYTE, WORKGROUP_WORK, KernelKind, KernelPlan
from .winograd import suits_winograd

FEW_CHANNELS = 4
MIN_LINE = 8
MAX_TERMS = 1024
MAX_WEIGHTS = 1 << 16
"""With more in one group, the arithmetic takes longer than the transposes."""
STAGED_BYTES = 512 << 10
MIN_POSITIONS, MAX_POSITIONS = 384, 4096
"""How many results of one feature a workgroup makes, if the image has them."""
MAX_FEATURES = 64
MIN_WIDTH, MAX_WIDTH = 64, 512


def halo(axis: Window) -> int:
    """How many more elements than windows each phase of the axis holds."""
    return (axis.length - 1) * axis.dilation // axis.step


def phases(axis: Window) -> int:
    """Taps that are a multiple of the step apart read the same phase."""
    return min(axis.step, (axis.length - 1) * axis.dilation + 1)


class Planes(NamedTuple):
    """A convolution or a pool as one over images. `depth` and `features` are those of a group."""

    down: Window
    along: Window
    groups: Dim
    depth: int
    features: int
    itemsize: int
    is_pool: bool = False

    @classmethod
    def of(cls, op: Op) -> "Planes":
        down, along = (Window(1, 1, 1, 1, 1, 0), *windows_of(op))[-2:]
        size = op.result.dtype.itemsize
        if op.name == "pool":
            return cls(down, along, op.result.shape[-1], 1, 1, size, is_pool=True)
        depth, features = (dims.evaluate(each, {}) for each in op.operands[1].shape[-2:])
        return cls(down, along, op.attrs["groups"], depth, features // op.attrs["groups"], size)

    @property
    def terms(self) -> int:
        return self.down.length * self.along.length * self.depth

    @property
    def copies(self) -> int:
        """A workgroup copies a plane for each phase of each channel."""
        return self.depth * phases(self.down) * phases(self.along)

    @property
    def is_separable(self) -> bool:
        """Whether it is a pool that is best done along the lines, and then down the columns."""
        down, along = self.down.length, self.along.length
        return self.is_pool and self.down.step == 1 and down * along > 2 * (down + along)

    @property
    def area(self) -> int:
        """The most elements in a plane."""
        return STAGED_BYTES // ((self.copies + self.is_separable) * self.itemsize)

    @property
    def widest(self) -> int:
        most = MAX_WIDTH if self.down.length > 1 else MAX_POSITIONS
        fitting = self.area // (1 + 2 * halo(self.down)) - halo(self.along)
        return min(most, fitting) // 16 * 16


def mark_planar(program: Program) -> None:
    for function in program.routines():
        remove_dead(function.body)
        wanted_last: set[Value] = set()
        for op in reversed(list(walk(function.body))):
            if op.name in ("conv", "pool") and _suits(op, op.result not in wanted_last):
                op.attrs["planar"] = True
            passes_on = op.name in POINTWISE and op.result not in wanted_last
            if not (passes_on or _turns_back(op)):
                wanted_last.update(op.operands)


def _turns_back(op: Op) -> bool:
    return op.name == "transpose" and op.attrs["axes"][-1] == len(op.result.shape) - 2


def _suits(op: Op, turned_back: bool) -> bool:
    x = op.operands[0]
    if len(x.shape) > 4 or (op.name == "conv" and (x.dtype.kind != "f" or suits_winograd(op))):
        return False
    planes = Planes.of(op)
    if not (0 < planes.terms <= MAX_TERMS and 0 < planes.terms * planes.features <= MAX_WEIGHTS):
        return False
    if planes.widest < MIN_WIDTH or dims.nonnegative(MIN_LINE - 1 - planes.along.windows):
        return False
    few = dims.nonnegative(FEW_CHANNELS - maximum(x.shape[-1], op.result.shape[-1]))
    return few or (turned_back and stride_of(x, -2) == 1)


def plan_planar(body: Block, op: Op) -> KernelPlan:
    """A block is some groups of some images, some lines and columns, and some of the features."""
    planes = Planes.of(op)
    down, along, groups, _, features = planes[:5]
    taken = even_block(features, MAX_FEATURES)
    terms = down.length + along.length if planes.is_separable else planes.terms
    each = taken * ((2 if taken > 1 else 4) * terms + cost_of(body)) + 8 * planes.copies
    positions = min(max(2 * WORKGROUP_WORK // each, MIN_POSITIONS), MAX_POSITIONS)
    if halo(down):  # Two workgroups both copy the lines that they share.
        positions = min(max(positions, 2 * halo(down) * MIN_POSITIONS), MAX_POSITIONS)
    widest = min(planes.widest, positions // 16 * 16)
    width = maximum(minimum(along.windows, widest), 1)
    pitch = width + halo(along)
    fitting = minimum(floordiv(positions, pitch), floordiv(planes.area, pitch) - halo(down))
    together = floordiv(WORKGROUP_WORK // each, maximum(down.windows * along.windows, 1))
    extents = op.result.shape[0] * groups, down.windows, along.windows, features
    work = dims.product(extents[:3]) * each * dims.ceildiv(features, taken)
    work += WORK_PER_BYTE * (op.operands[0].tensor.nbytes + op.result.tensor.nbytes)
    return KernelPlan.over(KernelKind.PLANAR, extents, (together, fitting, widest, taken), work)


def stored_axis(contraction: Op) -> int | None:
    """The axis of its result along which its kernel stores."""
    shape = contraction.result.shape
    return len(shape) - 2 if contraction.attrs.get("planar") else last_long_axis(shape)
