"""A real model, end to end, against onnxruntime."""

import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

from helpers.models import tokens
from timelane.kernels.codegen import linking


@pytest.fixture(scope="module")
def peer(minilm_path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(minilm_path, options)


@pytest.mark.parametrize(
    ("batch", "length"), [(1, 1), (32, 1), (1, 16), (32, 13), (3, 47), (8, 128), (1, 511), (2, 512)]
)
@pytest.mark.parametrize("padded", [False, True])
def test_one_compile_matches_at_every_shape(minilm, peer, monkeypatch, batch, length, padded):
    monkeypatch.delattr(linking, "Library")  # Loading any more code would now fail.
    inputs = tokens(batch, length, padded=padded)
    np.testing.assert_allclose(minilm(inputs), peer.run(None, inputs)[0], rtol=0, atol=1e-4)


@pytest.mark.anyio
async def test_it_is_awaited_on_every_loop(minilm, peer):
    inputs = tokens(2, 9, padded=True)
    hidden = await minilm.invoke(inputs)
    np.testing.assert_allclose(hidden, peer.run(None, inputs)[0], rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("stage", "mark"),
    [
        ("flow", "dispatch"),
        ("stream", "timepoint"),
        ("hal", "queue.execute"),
        ("vm", "fence.await"),
    ],
)
def test_each_stage_prints(minilm, stage, mark):
    assert mark in minilm.ir(stage)


def test_importing_loads_neither_the_compiler_nor_onnx():
    check = "import sys, timelane; sys.exit(bool({'llvmlite', 'onnx'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
