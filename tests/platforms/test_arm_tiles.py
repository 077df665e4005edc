"""What emulation cannot show of Arm's tiles: that their loops are little but multiplications."""

import re
from dataclasses import replace

import numpy as np
import pytest

from timelane.kernels.codegen.assembly import Code
from timelane.kernels.codegen.compiler import listing
from timelane.kernels.codegen.levels import listed
from timelane.kernels.cpu.emit.encoded import ByteBlocks, Halves
from timelane.kernels.cpu.emit.tiles import Multiply, _Tile, strip_for

LEVELS = listed("aarch64-unknown-linux-gnu")
FLOAT32 = np.dtype(np.float32)


def assert_busy_with(instruction, count, others, write, target):
    """The loop with the most of `instruction` has `count`, few `others`, and spills nothing."""
    code = Code()
    with code.function("tile", len(Multiply._fields)) as parameters:
        write(code, parameters)
    loops = re.findall(r"(?ms)^(\.LBB\w+):((?:(?!^\.LBB).)*?)\t\1$", listing(code.text(), target))
    loop = max((body for _, body in loops), key=lambda body: body.count(instruction))
    names = re.findall(r"(?m)^\t(\w+)", loop)
    assert names.count(instruction) == count and len(names) - count <= others, loop
    assert not re.search(r"q\d+, \[sp", loop), loop


@pytest.mark.parametrize("cpu", ["generic", "neoverse-n1", "neoverse-v2", "apple-m2"])
@pytest.mark.parametrize(
    ("level", "dtype", "instruction", "count"),
    [
        ("armv8", "float32", "fmla", 96),
        ("armv8-dotprod", "int8", "sdot", 96),
        ("armv8-i8mm", "int8", "usmmla", 48),
    ],
)
def test_a_full_tile(level, dtype, instruction, count, cpu):
    target = replace(LEVELS[level], cpu=cpu)
    strip = replace(strip_for(48, np.dtype(dtype), target), is_paired=level == "armv8-i8mm")

    def write(code, parameters):
        _Tile(code, strip, target, *target.tile, 1).write(*parameters[:10])

    assert_busy_with(instruction, count, 60, write, target)


@pytest.mark.parametrize(
    ("level", "instruction", "count"), [("armv8-dotprod", "sdot", 128), ("armv8-i8mm", "smmla", 64)]
)
def test_a_tile_of_4_bits(level, instruction, count):
    target = LEVELS[level]
    strip = ByteBlocks(FLOAT32, 4, 4, 4, 32, FLOAT32, None, is_paired=target.has_i8mm)

    def write(code, parameters):
        strip._write_byte_tile(code, target, strip.most_rows(target), Multiply(*parameters))

    assert_busy_with(instruction, count, 270, write, target)


def test_float16_weights_are_widened_by_one_instruction():
    strip = Halves(FLOAT32, 4, 4, np.dtype(np.float16))

    def write(code, parameters):
        strip._write_tile(code, 1, Multiply(*parameters))

    assert_busy_with("fcvtl", 4, 15, write, LEVELS["armv8"])
