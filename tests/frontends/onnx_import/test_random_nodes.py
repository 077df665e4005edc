"""Random nodes of every operator at every opset, against onnxruntime."""

import itertools
import random
from collections import Counter

import pytest
from onnx import numpy_helper

import timelane as tl
from helpers.random_nodes import compare, random_model, subjects

pytestmark = pytest.mark.timeout(3600)


def assert_most_agree(cases, device):
    """onnxruntime rejects some nodes, mostly for their dtype."""
    outcomes = Counter(compare(subject, seed, device) for subject, seed in cases)
    assert outcomes["agrees"] > 0.8 * outcomes.total()


@pytest.mark.parametrize("share", [0.4, pytest.param(1, marks=pytest.mark.models)])
def test_the_standard_operators(share, make_device):
    cases = [(subject, 0) for subject in subjects() if not subject[0]]
    sample = random.Random(0).sample(cases, int(share * len(cases)))
    assert_most_agree(sample, make_device("reference"))


def test_the_other_domains(make_device):
    cases = [(subject, seed) for subject in subjects() if subject[0] for seed in range(4)]
    assert_most_agree(cases, make_device("reference"))


@pytest.mark.models
def test_many_on_native_kernels(cpu):
    assert_most_agree([(subject, seed) for subject in subjects() for seed in range(12)], cpu)


def test_a_sample_on_native_kernels(cpu):
    others = [subject for subject in subjects() if subject[0]]
    assert_most_agree([(subject, 1) for subject in random.Random(0).sample(others, 12)], cpu)


def damage(model, chance):
    """Spoil one attribute, input or weight of the model's node."""
    (node,), weights = model.graph.node, model.graph.initializer
    number, kind = chance.choice([-1, 0, 1, 7, 2**31, 2**62]), chance.randrange(4)
    if kind < 2 and node.attribute:
        attribute = chance.choice(node.attribute)
        items = attribute.ints or attribute.floats or attribute.strings
        if items and kind:
            del items[chance.randrange(len(items)) :]
        elif attribute.ints:
            items[chance.randrange(len(items))] = number
        elif attribute.type == attribute.INT:
            attribute.i = number
        else:
            node.attribute.remove(attribute)
    elif kind == 2 and weights:
        weight = chance.choice(weights)
        array = numpy_helper.to_array(weight)
        other = chance.choice([array.ravel()[1:], array[None], array.T, array.astype("i8")])
        weight.CopyFrom(numpy_helper.from_array(other, weight.name))
    else:
        node.input[chance.randrange(len(node.input))] = chance.choice(["", "x0"])


@pytest.mark.parametrize("count", [3, pytest.param(60, marks=pytest.mark.models)])
def test_damaged_nodes_run_or_give_an_error(count, make_device):
    device, outcomes = make_device("reference"), Counter()
    for subject, seed in itertools.product((s for s in subjects() if s[0]), range(count)):
        model, feeds = random_model(*subject, seed)
        damage(model, random.Random(f"{subject} {seed}"))
        try:
            tl.compile(model, device=device)(feeds, timeout=20)
        except tl.Error:
            outcomes["refused"] += 1
        except Exception as error:
            outcomes[f"{subject} {seed}: {error!r}"] += 1
        else:
            outcomes["ran"] += 1
    assert outcomes.keys() == {"refused", "ran"}, "\n".join(outcomes)
