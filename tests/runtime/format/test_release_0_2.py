"""What release 0.2 wrote to release_0_2/ still opens. Never write over those files.

Each decoder was saved with its cache, after the first two of `STEPS`.
"""

import pickle
from pathlib import Path

import numpy as np
import pytest

import timelane as tl
from helpers import decoders
from helpers.kinds import with_cpu_passes

FOLDER = Path(__file__).with_name("release_0_2")
STEPS = decoders.tokens([3, 1, 2])


def assert_goes_on(module, model):
    *_, feed = decoders.feeds(model, STEPS)
    np.testing.assert_allclose(module(feed), decoders.by_hand(model, STEPS)[-1], 1e-4, 1e-4)


def assert_has_narrow_weights(module):
    answers = dict(np.load(FOLDER / "narrow.npz"))
    results = module(answers.pop("x"), named=True)
    assert results.keys() == answers.keys()
    for name, answer in answers.items():
        np.testing.assert_allclose(results[name], answer, 1e-4, 1e-4)


@pytest.mark.parametrize("kind", ["plain", "grouped", "merged"])
def test_a_saved_stream_goes_on_from_its_cache(kind, device):
    module = tl.compile(FOLDER / f"{kind}_decoder.tlm", device=device)
    assert_goes_on(module, getattr(decoders, kind)())


@with_cpu_passes
def test_narrow_weights_give_the_same_answers(device):
    assert_has_narrow_weights(tl.compile(FOLDER / "narrow.tlm", device=device))


def test_pickles_open_whole():
    sample = pickle.loads((FOLDER / "objects.pickle").read_bytes())
    assert_goes_on(sample["decoder"], decoders.plain())
    assert_has_narrow_weights(sample["narrow"])
    assert sample["counter"](np.ones((1, 3), "float32"))["total"].tolist() == [-4, -6, -8]
    assert sample["result"]["total"].tolist() == [-3, -5, -7]
    assert sample["spec"] == tl.Spec(("n", 3), "int32")
    assert sample["state"].get().tolist() == [0, 1]
    assert sample["stats"].memory_limit == 1000
    assert sample["dispatches"][0].runs == 1
    assert "abs" in str(sample["pipeline_stats"])
    assert isinstance(sample["error"], tl.InputError)
    assert sample["limits"].max_requests == 7
