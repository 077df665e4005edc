"""MiniLM against answers that were stored, so that every system is held to the same ones.

The file has the mean over the tokens of what onnxruntime 1.32 gave on x86-64 for its inputs.
"""

import json
from pathlib import Path

import numpy as np

STORED = json.loads(Path(__file__).with_name("minilm.json").read_bytes())


def test_minilm_gives_the_stored_answers(minilm):
    hidden = minilm({name: np.array(ids) for name, ids in STORED["inputs"].items()})
    np.testing.assert_allclose(hidden.mean(1), STORED["means"], rtol=0, atol=1e-4)
