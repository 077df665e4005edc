"""Random nodes of every operator at every opset, against onnxruntime."""

import random
from collections import Counter

import pytest

from support.random_nodes import compare, subjects

pytestmark = pytest.mark.timeout(3600)


def assert_most_agree(cases, device):
    """onnxruntime rejects some nodes, mostly for their dtype."""
    outcomes = Counter(compare(subject, seed, device) for subject, seed in cases)
    assert outcomes["agrees"] > 0.8 * outcomes.total()


def test_the_standard_operators(make_device):
    cases = [(subject, 0) for subject in subjects() if not subject[0]]
    assert_most_agree(cases, make_device("reference"))


def test_the_other_domains(make_device):
    cases = [(subject, seed) for subject in subjects() if subject[0] for seed in range(4)]
    assert_most_agree(cases, make_device("reference"))


@pytest.mark.models
def test_many_on_native_kernels(cpu):
    assert_most_agree([(subject, seed) for subject in subjects() for seed in range(12)], cpu)


def test_a_sample_on_native_kernels(cpu):
    others = [subject for subject in subjects() if subject[0]]
    assert_most_agree([(subject, 1) for subject in random.Random(0).sample(others, 12)], cpu)
