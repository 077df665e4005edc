"""A quick sample of the random programs in support/programs.py, and very long programs."""

import cProfile
import pstats
import runpy
from pathlib import Path

import numpy as np
import pytest

import timelane as tl
from helpers.programs import check_program

LONG = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/compile_time.py"))


@pytest.mark.parametrize("seed", range(100))
def test_a_random_program_agrees_with_numpy(seed):
    check_program(seed, everything=seed % 25 == 0)


@pytest.mark.parametrize("program", LONG["PROGRAMS"])
def test_the_steps_of_compiling_grow_linearly(program, make_device):
    def steps(count):
        with cProfile.Profile() as profile:
            LONG["seconds"](program, count, device)
        return pstats.Stats(profile).total_calls

    device = make_device("reference")
    assert steps(400) < 5 * steps(100)


def test_ten_thousand_operations_need_no_recursion(make_device):
    def fn(x):
        return LONG["elementwise_chain"](x, 10_000)

    x = np.ones(3, np.float32)
    np.testing.assert_array_equal(tl.compile(fn, x, device=make_device("reference"))(x), fn(x))
