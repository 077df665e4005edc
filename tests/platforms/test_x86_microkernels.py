"""The quantised GEMMs of x86 CPUs that are not at hand: their listings, and their runs in Bochs."""

import re
from dataclasses import replace

import pytest

from helpers.bochs import DATA, run_in_bochs
from helpers.onnx_models import normal
from helpers.precision import error_of
from timelane.kernels.codegen.assembly import Code
from timelane.kernels.codegen.compiler import listing, machine_code
from timelane.kernels.codegen.levels import listed
from timelane.kernels.cpu.gemm.arguments import GemmCall
from timelane.kernels.cpu.gemm.inner_loop import InnerLoop, TileShape
from timelane.kernels.cpu.gemm.quantized import QuantizedProduct, quantized_gemm
from timelane.kernels.cpu.gemm.quantizer import QuantizeCall
from timelane.kernels.cpu.quantization import DepthBlocks

LEVELS = listed("x86_64-unknown-linux-gnu")
V3, VNNI, AMX = (LEVELS[f"x86-64-{name}"] for name in ("v3", "v4-vnni", "v4-amx"))
AVX_VNNI = replace(V3, features=f"{V3.features},+avxvnni")
SPILL = r"zmm.*rsp|rsp.*zmm"


def full_tile(cpu, name, multiple):
    gemm, code = quantized_gemm(name, multiple, target := replace(VNNI, cpu=cpu)), Code()
    with code.function("tile", len(GemmCall._fields)) as parameters:
        shape = TileShape(gemm.height, gemm.panel.vectors)
        InnerLoop(gemm.microkernel, gemm.panel, target, shape, GemmCall(*parameters)).write()
    return listing(code.text(), target), shape.rows * shape.vectors


@pytest.mark.parametrize(
    ("cpu", "name", "instruction"),
    [
        *((cpu, "i16", "vpdpwssd") for cpu in ("icelake-server", "sapphirerapids")),
        *((cpu, "i8", "vpdpbusd") for cpu in ("icelake-server", "sapphirerapids", "znver4")),
    ],
)
def test_a_full_tile_has_one_instruction_for_each_sum_and_spills_none(cpu, name, instruction):
    text, _ = full_tile(cpu, name, 48)
    assert text.count(instruction) == 24 * (4 + 1)  # The loop is unrolled, and has a remainder.
    assert not re.search(SPILL, text)


@pytest.mark.parametrize("cpu", ["znver4", "znver5"])
@pytest.mark.parametrize("multiple", [32, 48, 64])
def test_a_fast_inner_product_has_as_many_additions_as_multiplications(cpu, multiple):
    text, cells = full_tile(cpu, "i16", multiple)
    for instruction in ("vpdpwssd", "vpaddw"):
        assert text.count(instruction) == pytest.approx(2 * cells * 2 / 3, abs=2)
    assert not re.search(SPILL, text)


@pytest.mark.models
@pytest.mark.linux
@pytest.mark.parametrize(
    ("cpu", "target", "name", "microkernel", "bound"),
    [
        ("corei7_skylake_x", LEVELS["x86-64-v4"], "i8", "pmaddubsw8", 2e-2),
        ("tigerlake", VNNI, "i16", "vpdpwssd", 3e-4),
        ("tigerlake", VNNI, "i8", "vpdpbusd", 1.5e-2),
        ("arrow_lake", AVX_VNNI, "i16", "vpdpwssd", 3e-4),
        ("arrow_lake", AVX_VNNI, "i8", "vpdpbusd", 1.5e-2),
        ("sapphire_rapids", AMX, "bf16", "tdpbf16ps", 4e-3),
        pytest.param(
            *("sapphire_rapids", AMX, "i8", "tdpbusd", 1.5e-2),
            marks=pytest.mark.xfail(
                reason="Bochs 3.0's DPBDUS, in amx.cc, does not extend the sign of a byte",
                strict=False,
            ),
        ),
    ],
)
@pytest.mark.parametrize(("height", "columns"), [(1, 96), (37, 77)])
def test_it_runs_in_bochs(cpu, target, name, microkernel, bound, height, columns, tmp_path):
    x, weight, pitch = normal(height, 650), normal(650, columns, seed=1), 4 * 96
    gemm = quantized_gemm(name, 48, target)
    assert gemm.microkernel.name == microkernel
    product = QuantizedProduct(gemm, blocks := DepthBlocks.of(1, 650, gemm.panel.dtype), False)
    packed, code = product.packing.pack(weight), Code()
    with code.function("main", 0):
        sums, given, panels, sources, rows, spare, records = (
            code.constant(DATA + (number << 18)) for number in range(7)
        )
        with code.loop(0, count := code.constant(height)) as row:
            sources[row], rows[row] = given + row * x.strides[0], records + row * blocks.row_bytes
        with code.loop(0, blocks.total) as number:
            call = QuantizeCall(sources, count, panels, rows, spare)
            product.quantize(call._replace(results_skip=number * blocks.record_bytes), number)
        call = GemmCall(rows, count, sums, pitch, 0, panels, spare, end=panels + packed.bytes.size)
        product.multiply(call, (code.constant(0), code.constant(columns)))
    objects = [machine_code(text, target) for text in (code.text(), gemm.write(target))]
    data = b"".join(each.tobytes().ljust(1 << 18, b"\0") for each in (x[:0], x, packed.bytes))
    result = run_in_bochs(cpu, objects, data, height * pitch, tmp_path).view("f4")
    assert error_of(result.reshape(height, -1)[:, :columns], x @ weight, axis=1).max() < bound
