"""The table of GEMM microkernels, by operand types and instruction set."""

from dataclasses import dataclass
from functools import partial

from ...codegen.target import Target
from .accumulators import Broadcast, ByElement, InPairs, MultiplyAdd, TwoSteps
from .instructions import (
    fma,
    multiply_add,
    neon_int8,
    pmaddubsw,
    pmaddubsw_wide,
    pmaddwd,
    smull,
    vpdpbusd,
)


@dataclass(frozen=True)
class Microkernel:
    name: str
    operands: tuple[str, ...]
    """The pairs of types that it takes, each as "left*right"."""
    isa: str
    """The features that it needs, as `Target.has` takes them."""
    multiply_add: MultiplyAdd | None
    """None for AMX, whose tiles are not in vector registers."""
    layout: type[Broadcast] = Broadcast
    temporaries: int = 1
    """The registers that it needs beside its sums and the vectors of the panel."""
    is_biased: bool = False
    """Whether it multiplies only signed bytes, so that a u8 has `BIAS` taken off."""
    saturates: bool = False
    """Whether its products pass through int16, so that operands must be kept small."""

    @property
    def is_amx(self) -> bool:
        return self.multiply_add is None


def _swapped(instruction: MultiplyAdd) -> MultiplyAdd:
    return lambda target, left, right, total: instruction(target, right, left, total)


_FLOATS = ("f32*f32", "f64*f64")
_INTEGERS = ("i32*i32", "u32*u32", "i64*i64", "u64*u64")
_INT16 = ("i16*i16",)
_INT8 = ("u8*i8",)
_SMALL_INT8 = ("u6*i8",)
"""Any four neighbours on the left add up to at most 256."""
_BLOCKS = ("i8*u2", "i8*u4", "i8*u8")
"""Quantised rows by a weight in blocks."""
_sdot, _smmla, _usmmla = (partial(neon_int8, name) for name in ("sdot", "smmla", "usmmla"))

MICROKERNELS = (
    Microkernel("fmla", _FLOATS, "neon", fma, ByElement),
    Microkernel("fma", _FLOATS, "", fma),
    Microkernel("mul", _INTEGERS, "", multiply_add),
    Microkernel("smull", _INT16, "neon", smull),
    Microkernel("pmaddwd", _INT16, "", pmaddwd),
    Microkernel("tdpbusd", _INT8, "amx-int8 avx512vnni", None),
    Microkernel("vpdpbusd", _INT8, "vnni", vpdpbusd),
    Microkernel("vpdpbusd", _BLOCKS, "vnni", _swapped(vpdpbusd)),
    Microkernel("usmmla", _INT8, "i8mm", _usmmla, InPairs),
    Microkernel("smmla", _BLOCKS, "i8mm", _smmla, InPairs, is_biased=True),
    Microkernel("sdot", (*_INT8, *_BLOCKS), "dotprod", _swapped(_sdot), ByElement, is_biased=True),
    Microkernel("pmaddubsw", _INT8, "", pmaddubsw_wide, temporaries=4, saturates=True),
    Microkernel("pmaddubsw2", _SMALL_INT8, "pmadd", pmaddubsw, TwoSteps, 4, saturates=True),
    Microkernel("pmaddubsw", _BLOCKS, "", _swapped(pmaddubsw), saturates=True),
)
"""The fastest first. One that needs no feature is plain arithmetic on a CPU that lacks it."""


def microkernels_for(operands: str, target: Target, k_steps: int = 0) -> list[Microkernel]:
    """Those that `target` can run on so many k steps, the fastest first."""
    return [
        each
        for each in MICROKERNELS
        if operands in each.operands and target.has(each.isa)
        if k_steps % each.layout.step_multiple == 0
    ]
