"""version1.pickle was written by release 0.1. Never write over it."""

import pickle
from pathlib import Path

import numpy as np

import timelane as tl
from support import saved
from support.waiting import run_script

RELEASED = Path(__file__).with_name("version1.pickle")


def test_a_released_pickle_opens_with_its_functions_and_its_state():
    sample = pickle.loads(RELEASED.read_bytes())
    saved.check(sample["module"])
    total, doubled = sample["counter"](np.ones((1, 3), "float32"))
    assert (total.tolist(), doubled.tolist()) == ([-7, -9, -11], [[2, 2, 2]])
    assert sample["result"]["total"].tolist() == [-6, -8, -10]
    assert sample["spec"] == tl.Spec(("n", 3), "int32")
    assert sample["state"].get().tolist() == [0, 1]
    assert sample["stats"].memory_limit == 1000


def test_a_released_pickle_opens_in_a_process_that_has_not_imported_timelane():
    source = f"import pickle; print(pickle.load(open({str(RELEASED)!r}, 'rb'))['counter'])"
    assert run_script(source) == "<Module main(x)>"
