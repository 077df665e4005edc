"""What kind of kernel an executable becomes, and how that is cut into workgroups."""

import enum
from dataclasses import dataclass, fields
from typing import Any

from ....scheduler.ir.dims import Dim, ceildiv, maximum, product
from ....scheduler.ir.indexing import find
from ....scheduler.ir.ops import ALONG_AXIS, CONTRACTIONS
from ....scheduler.ir.program import Block, Function, Op

WORKGROUP_WORK = 1 << 20
"""About how much work a workgroup gets: ten microseconds, beside which claiming it is nothing."""
WORK_PER_BYTE = 2
"""Of an operand or a result. Moving those is most of the time of a copy or of a thin product."""


class KernelKind(enum.Enum):
    LOOPS = "loops"
    """Elementwise code and reductions, over a grid of rows and columns."""
    TRANSPOSE = "transpose"
    """Elementwise code that reads an operand across its rows, a square of it at a time."""
    PACKED = "packed"
    """A matmul or a convolution by a weight. Its rows may come from several calls."""
    WINOGRAD = "winograd"
    """The same for a 3x3 convolution, whose rows are squares of 2x2 results."""
    INT8 = "int8"
    """The same for quantised values."""
    BATCHED = "batched"
    """A matmul whose right operand is not a weight."""
    WINDOW = "window"
    """A depthwise convolution, or a pool."""
    PLANAR = "planar"
    """A convolution or a pool whose vectors lie along the lines of an image."""
    ATTENTION = "attention"
    QUANTIZE = "quantize"
    TREE_ENSEMBLE = "tree_ensemble"
    SCAN = "scan"
    SORT = "sort"
    PARTITION = "partition"
    """The argsort of booleans."""
    CHAIN = "chain"
    """Other executables, which each block of rows goes through in turn."""
    BLOCK = "block"
    """The same for a band of an image, a depthwise convolution and the products around it."""


@dataclass(frozen=True)
class KernelPlan:
    """It is kept in the attributes of an executable."""

    kind: KernelKind
    block: tuple[Any, ...]
    """The size of one workgroup along each axis of the grid."""
    workgroups: tuple[Dim, ...]
    work: Dim
    """An estimate of the time, in units of one floating-point operation of a matmul."""
    split: int = 0
    """For loops, the first of the axes that count as columns."""
    panel: int = 0
    """The number of columns that the panels of a right operand must divide."""
    height: int = 0
    """How many rows of a workgroup are multiplied before their epilogue runs."""
    phases: int = 1
    """The kernel runs this many times, with a barrier between. A phase may have no workgroups."""
    workspace: Dim = 0
    """The bytes of memory, its last binding, in which one phase leaves results for the next."""
    serial: tuple[int, ...] = ()
    """The axes of the grid along which workgroups must run in order: each step is a *round*."""

    @property
    def rounds(self) -> Dim:
        return product(self.workgroups[axis] for axis in self.serial)

    @classmethod
    def over(
        cls,
        kind: KernelKind,
        extents: tuple[Dim, ...],
        block: tuple[Dim, ...],
        work: Dim,
        **more: Any,
    ) -> "KernelPlan":
        """A plan that cuts a grid of `extents` into blocks."""
        block = tuple(maximum(size, 1) for size in block)
        return cls(kind, block, tuple(map(ceildiv, extents, block)), work, **more)

    @classmethod
    def of(cls, executable: Function) -> "KernelPlan":
        attrs = executable.attrs
        given = {each.name: attrs[each.name] for each in fields(cls) if each.name in attrs}
        given["kind"] = KernelKind(attrs["kind"])
        return cls(**given)

    def attrs(self) -> dict[str, Any]:
        chosen = (each for each in fields(self) if getattr(self, each.name) != each.default)
        return {each.name: getattr(self, each.name) for each in chosen} | {"kind": self.kind.value}


def main_op(body: Block) -> Op | None:
    """The operation that decides a kernel's kind. Plain loops have none."""
    return find(body, *CONTRACTIONS, *ALONG_AXIS)
