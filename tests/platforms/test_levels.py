"""Runs every kind of kernel at each level that this CPU has, against the reference device."""

from dataclasses import replace

import pytest

import timelane as tl
from helpers.cpus import as_host
from helpers.every_kernel import CASES, assert_agrees, reference_of
from timelane.kernels.codegen import levels
from timelane.kernels.cpu.passes.plan import KernelKind, KernelPlan

LEVELS = levels.listed(levels.native().triple)
if levels.native().is_x86:
    V2, V3 = LEVELS["x86-64-v2"], LEVELS["x86-64-v3"]
    BETWEEN = {
        "AVX alone": replace(V2, features=f"{V2.features},+avx"),
        "AVX-VNNI": replace(V3, features=f"{V3.features},+avxvnni"),
        "Zen 4": replace(LEVELS["x86-64-v4-vnni"], cpu="znver4"),
    }
else:
    BETWEEN = {}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    "level", [*LEVELS, *(pytest.param(each, marks=pytest.mark.models) for each in BETWEEN)]
)
def test_a_level_gives_the_right_answers(level, name):
    target = (LEVELS | BETWEEN)[level]
    if not levels.runs_here(target):
        pytest.skip(f"this CPU cannot run {level}")
    with as_host(target), tl.Device(lanes=2) as device:
        assert levels.host() == target
        assert_agrees(name, device)


def test_the_cases_need_every_kind_of_kernel():
    executables = (each for name in CASES for each in reference_of(name)[0].of_kind("executable"))
    assert {KernelPlan.of(each).kind for each in executables} == set(KernelKind)
