"""A short way through the whole product. It is also what `.ci/run` runs under each emulator."""

import subprocess
import time

import anyio
import numpy as np
import pytest

import timelane as tl
from helpers.oracle import assert_close, floats
from helpers.systems import COMMAND
from timelane.kernels.cpu.executor.spans import SpanLog

WEIGHT = floats(256, 16) / 16


def layer(x):
    return np.hypot(x @ WEIGHT, 1)


@pytest.fixture(scope="module")
def module():
    with tl.Device(lanes=2) as device:
        yield tl.compile(layer, tl.Spec(("n", 256)), device=device)


@pytest.mark.anyio
async def test_calls_run_together_on_the_lanes(module):
    inputs, results = {rows: floats(rows, 256) for rows in (1, 7, 2000, 2001)}, {}

    async def call(rows):
        results[rows] = await module.invoke(inputs[rows], timeout=100)

    async with anyio.create_task_group() as tasks:
        for rows in inputs:
            tasks.start_soon(call, rows)
    for rows, x in inputs.items():
        assert_close(results[rows], layer(x))
        np.testing.assert_array_equal(results[rows], module(x))


def test_the_lanes_read_pythons_clock(module):
    x, log, before = floats(2000, 256), SpanLog(), time.perf_counter_ns()
    module(x)
    after, spans = time.perf_counter_ns(), log.close()
    assert spans and all(before <= span.start <= span.end <= after for span in spans)


def test_the_command_runs_a_saved_module(module, tmp_path):
    for _ in ("new", "replaced"):
        module.save(tmp_path / "layer.tlm")
    np.save(tmp_path / "x.npy", x := floats(3, 256))
    subprocess.run([COMMAND, "run", "layer.tlm", "x.npy", "-o", "y.npy"], cwd=tmp_path, check=True)
    assert_close(np.load(tmp_path / "y.npy"), layer(x))
