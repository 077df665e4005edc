"""What emulation cannot show of Arm's microkernels: that their loops do little but multiply."""

import re
from dataclasses import replace

import numpy as np
import pytest

from timelane.kernels.codegen.assembly import Code
from timelane.kernels.codegen.compiler import listing
from timelane.kernels.codegen.levels import listed
from timelane.kernels.cpu.gemm.arguments import GemmCall
from timelane.kernels.cpu.gemm.inner_loop import InnerLoop, TileShape
from timelane.kernels.cpu.gemm.microkernels import microkernels_for
from timelane.kernels.cpu.gemm.panels import Halves, Int8Blocks, Panel

LEVELS = listed("aarch64-unknown-linux-gnu")
FLOAT32 = np.dtype(np.float32)


def assert_busy_with(instruction, count, others, operands, panel, rows, target):
    """The loop with the most of `instruction` has `count`, few `others`, and spills nothing."""
    code, microkernel = Code(), microkernels_for(operands, target)[0]
    with code.function("tile", len(GemmCall._fields)) as parameters:
        shape = TileShape(rows, panel.vectors)
        InnerLoop(microkernel, panel, target, shape, GemmCall(*parameters)).write()
    loops = re.findall(r"(?ms)^(\.LBB\w+):((?:(?!^\.LBB).)*?)\t\1$", listing(code.text(), target))
    loop = max((body for _, body in loops), key=lambda body: body.count(instruction))
    names = re.findall(r"(?m)^\t(\w+)", loop)
    assert names.count(instruction) == count and len(names) - count <= others, loop
    assert not re.search(r"q\d+, \[sp", loop), loop


@pytest.mark.parametrize("cpu", ["generic", "neoverse-n1", "neoverse-v2", "apple-m2"])
@pytest.mark.parametrize(
    ("level", "operands", "instruction", "count"),
    [
        ("armv8", "f32*f32", "fmla", 96),
        ("armv8-dotprod", "u8*i8", "sdot", 96),
        ("armv8-i8mm", "u8*i8", "usmmla", 48),
    ],
)
def test_a_full_tile(level, operands, instruction, count, cpu):
    target = replace(LEVELS[level], cpu=cpu)
    panel = Panel(FLOAT32 if instruction == "fmla" else np.dtype(np.int8), 4, 4)
    assert_busy_with(instruction, count, 60, operands, panel, 6, target)


@pytest.mark.parametrize(
    ("level", "instruction", "count"), [("armv8-dotprod", "sdot", 128), ("armv8-i8mm", "smmla", 64)]
)
def test_a_tile_of_4_bits(level, instruction, count):
    panel = Int8Blocks(FLOAT32, 4, 4, FLOAT32, bits=4, block=32, zeros=None)
    assert_busy_with(instruction, count, 270, "i8*u4", panel, 4, LEVELS[level])


def test_float16_weights_are_widened_by_one_instruction():
    panel = Halves(FLOAT32, 4, 4, np.dtype(np.float16))
    assert_busy_with("fcvtl", 4, 15, "f32*f32", panel, 1, LEVELS["armv8"])
