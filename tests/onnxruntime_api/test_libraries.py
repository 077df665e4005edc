"""Libraries run unchanged under `install`, with the results that they give on onnxruntime."""

from functools import partial
from itertools import chain

import numpy as np
import pytest
from library_jobs import JOBS

import timelane as tl
import timelane.onnxruntime as ort

pytestmark = [pytest.mark.models, pytest.mark.timeout(600)]

SIZES = 1, 2, 5
LOADERS = JOBS | {
    f"{name} with IOBinding": partial(JOBS[name], use_io_binding=True)
    for name in ("optimum", "optimum_generate")
}


@pytest.mark.parametrize("load", LOADERS.values(), ids=LOADERS)
def test_a_library_gives_the_same_results(load, caplog):
    expected = list(map(load(), SIZES))
    with tl.Device() as device, ort.install(device=device):
        results = list(map(load(), SIZES))
        assert device.stats().submissions >= len(SIZES)
    for got, wanted in zip(chain(*results), chain(*expected), strict=True):
        if isinstance(wanted, str):
            assert got == wanted
        else:
            np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-3 * np.abs(wanted).max())
    assert [each.message for each in caplog.records if each.name.startswith("timelane")] == []
