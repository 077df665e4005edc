"""The table of GEMM microkernels, by operand types and instruction set."""

from dataclasses import dataclass
from functools import partial

from ...codegen.target import Target
from .accumulators import Broadcast, ByElement, FastInnerProduct, InPairs, MultiplyAdd, TwoSteps
from .instructions import (
    bfmmla,
    fma,
    multiply_add,
    neon_int8,
    pmaddubsw,
    pmaddubsw_wide,
    pmaddwd,
    smull,
    vpdpbusd,
    vpdpwssd,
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
    in_groups: bool = False
    """Whether it sums `GROUP_STEPS` k steps in int16, and only then widens."""

    @property
    def is_amx(self) -> bool:
        return self.multiply_add is None


def _swapped(instruction: MultiplyAdd) -> MultiplyAdd:
    return lambda target, left, right, total: instruction(target, right, left, total)


_FLOATS = ("f32*f32", "f64*f64")
_INTEGERS = ("i32*i32", "u32*u32", "i64*i64", "u64*u64")
_INT16 = ("i16*i16",)
_SMALL_INT16 = ("i15*i15",)
"""An element on the left and one on the right add up within int16."""
_BFLOAT16 = ("bf16*bf16",)
"""Summed as float32. x86's vector instruction is no faster than that for int16."""
_INT8 = ("u8*i8",)
_SMALL_INT8 = ("u6*i8",)
"""Any four neighbours on the left add up to at most 256."""
_BOUNDED_INT8 = ("q8*q8",)
"""A u8 by an i8, which `quantization` keeps within the limits of the microkernel."""
_BLOCKS = ("i8*u2", "i8*u4", "i8*u8")
"""Quantised rows by a weight in blocks."""
_sdot, _smmla, _usmmla = (partial(neon_int8, name) for name in ("sdot", "smmla", "usmmla"))

MICROKERNELS = (
    Microkernel("fmla", _FLOATS, "neon", fma, ByElement),
    Microkernel("fma", _FLOATS, "", fma),
    Microkernel("mul", _INTEGERS, "", multiply_add),
    Microkernel("smull", _INT16, "neon", smull),
    Microkernel("vpdpwssd", _INT16, "vnni", vpdpwssd),
    Microkernel("vpdpwssd2", _SMALL_INT16, "vnni", vpdpwssd, FastInnerProduct, 4),
    Microkernel("pmaddwd", _INT16, "", pmaddwd, temporaries=2),
    Microkernel("tdpbf16ps", _BFLOAT16, "amx-int8 amx-bf16", None),
    Microkernel("bfmmla", _BFLOAT16, "bf16", bfmmla, InPairs),
    Microkernel("tdpbusd", _INT8 + _BOUNDED_INT8, "amx-int8 avx512vnni", None),
    Microkernel("vpdpbusd", _INT8 + _BOUNDED_INT8, "vnni", vpdpbusd),
    Microkernel("vpdpbusd", _BLOCKS, "vnni", _swapped(vpdpbusd)),
    Microkernel("usmmla", _INT8 + _BOUNDED_INT8, "i8mm", _usmmla, InPairs),
    Microkernel("smmla", _BLOCKS, "i8mm", _smmla, InPairs, is_biased=True),
    Microkernel(
        "sdot",
        _INT8 + _BOUNDED_INT8 + _BLOCKS,
        "dotprod",
        _swapped(_sdot),
        ByElement,
        is_biased=True,
    ),
    Microkernel("pmaddubsw", _INT8, "", pmaddubsw_wide, temporaries=4, saturates=True),
    Microkernel("pmaddubsw2", _SMALL_INT8, "pmadd", pmaddubsw, TwoSteps, 4, saturates=True),
    Microkernel("pmaddubsw8", _BOUNDED_INT8, "pmadd", pmaddubsw, in_groups=True),
    Microkernel("pmaddubsw", _BLOCKS, "", _swapped(pmaddubsw), saturates=True),
)
"""The fastest first. One that needs no feature is plain arithmetic on a CPU that lacks it."""

_ONE_MULTIPLIER = ("haswell", "broadwell", "znver1", "znver2")
"""CPUs that start one `pmaddwd` in the time of two FMAs."""
_SPARE_ADDERS = ("znver4", "znver5")
"""CPUs with two ports for adding vectors, beside the two that multiply them."""


def microkernels_for(operands: str, target: Target, k_steps: int = 0) -> list[Microkernel]:
    """Those that `target` can run on so many k steps, the fastest first."""
    return [
        each
        for each in MICROKERNELS
        if operands in each.operands and target.has(each.isa)
        if k_steps % each.layout.step_multiple == 0
    ]


def faster_than_fma(name: str, target: Target) -> Microkernel | None:
    """The best for floats quantised to one of `NARROW_TYPES`, unless float32 would be as fast."""
    if name != "i16":
        operands = _BFLOAT16 if name == "bf16" else _BOUNDED_INT8
        return next(iter(microkernels_for(operands[0], target)), None)
    if target.cpu in _SPARE_ADDERS and (fast := microkernels_for(_SMALL_INT16[0], target)):
        return fast[0]
    # Without VNNI, a step is two instructions. That gains only with more ports than FMA has, and
    # AVX-512 has no more.
    has_ports = target.has("pmadd") and target.vector_bytes < 64
    gains = target.has("vnni") or (has_ports and target.cpu not in _ONE_MULTIPLIER)
    return microkernels_for(_INT16[0], target)[0] if gains else None
