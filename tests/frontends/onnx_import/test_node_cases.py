"""The onnx package's own cases for single operators."""

import random
from collections import Counter

import onnx
import pytest

from helpers.node_cases import DOCUMENT, eligible_cases, outcome, table, with_table

pytestmark = pytest.mark.timeout(1800)


def outcomes(cases, device):
    found = []
    for case in cases:
        try:
            found.append(outcome(case, device))
        except Exception as error:
            error.add_note(f"in {case.name}")
            raise
    return found


def assert_enough_pass(found):
    """Of 1,948 cases, 1,400 must pass with no fallback and 1,800 with it."""
    counts = Counter(found)
    assert counts["native"] >= len(found) * 1400 / 1948
    assert counts["native"] + counts["fallback"] >= len(found) * 1800 / 1948


def assert_documented(cases, found):
    """The table holds for one version of onnx."""
    text = DOCUMENT.read_text()
    if f"onnx {onnx.__version__} " in text:
        assert text == with_table(text, table(cases, found)), "run `python -m helpers.node_cases`"


def test_samples_on_native_kernels_and_on_numpy(make_device):
    """One test, because collecting the cases takes seconds in each process that does it."""
    for kind, count in (("cpu", 50), ("reference", 600)):
        sample = random.Random(0).sample(eligible_cases(), count)
        assert_enough_pass(outcomes(sample, make_device(kind)))


@pytest.mark.models
def test_all(device):
    cases = eligible_cases()
    found = outcomes(cases, device)
    assert_enough_pass(found)
    assert_documented(cases, found)
