"""version1.pickle was written by release 0.1. Never write over it."""

import io
import pickle
from pathlib import Path

import numpy as np

import timelane as tl
from helpers import saved
from helpers.waiting import run_script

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


class _Names(pickle.Unpickler):
    def __init__(self, data):
        super().__init__(io.BytesIO(data))
        self.ours = set()

    def find_class(self, module, name):
        if module.startswith("timelane"):
            self.ours.add(f"{module}.{name}")
        return super().find_class(module, name)


def test_a_new_pickle_names_none_of_the_irs_classes():
    sample = pickle.loads(RELEASED.read_bytes())
    names = _Names(pickle.dumps([sample["module"], sample["counter"]]))
    module, counter = names.load()
    assert names.ours == {"timelane.runtime.module._unpickle"}
    saved.check(module)
    x = np.ones((1, 3), "float32")
    assert counter(x)["total"].tolist() == [-7, -9, -11]
    assert counter.instance()(x)["total"].tolist() == [-1, -1, -1]


def test_a_module_is_saved_with_its_current_state_on_request(tmp_path):
    device, total = tl.Device("reference"), tl.State(np.int64(1))

    def add(amount):
        total.set(total.get() + amount)
        return total.get()

    module = tl.compile(add, np.int64(0), device=device)
    module.submit(6)
    for state, expected in ((True, 17), (False, 11)):
        module.save(tmp_path / "total.tlm", state=state)
        assert tl.compile(tmp_path / "total.tlm", device=device)(10) == expected
    assert (module(0), module.instance()(0)) == (7, 1)
