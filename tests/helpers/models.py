"""Pretrained models for tests."""

import os
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download


def download(repository, filename):
    """The path of a file from the model hub. Offline, this skips the test, except in CI."""
    try:
        return hf_hub_download(repository, filename)
    except Exception as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"cannot download {repository}: {type(error).__name__}")


def exported(name):
    path = Path(os.environ.get("TIMELANE_TEST_EXPORTS", ".models"), f"{name}.onnx")
    assert path.exists(), f"{path} is missing: `make test-models` exports it"
    return path


def tokens(batch, length, seed=0, padded=False):
    """Inputs for MiniLM."""
    generator = np.random.default_rng(seed)
    kept = generator.integers(1, length + 1, (batch, 1)) if padded else length
    return {
        "input_ids": generator.integers(0, 30522, (batch, length)),
        "attention_mask": (np.arange(length) < kept) * np.ones((batch, 1), np.int64),
        "token_type_ids": generator.integers(0, 2, (batch, length)),
    }
