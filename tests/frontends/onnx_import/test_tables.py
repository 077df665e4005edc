"""The operators of ai.onnx.ml: what random nodes leave out."""

import pytest
from onnx import helper

import timelane as tl
from support.onnx_models import assert_matches, normal, parse

pytestmark = pytest.mark.filterwarnings("error:no native kernels")


def chain(depth, **changes):
    """One tree, in which test `n` leads to leaf `depth + n` or else to the next test."""
    tests, leaves = range(depth), range(depth, 2 * depth + 1)
    rest = [0] * len(leaves)
    attributes = {
        "n_targets": 1,
        "nodes_treeids": [0] * (2 * depth + 1),
        "nodes_nodeids": [*tests, *leaves],
        "nodes_featureids": [*(n % 2 for n in tests), *rest],
        "nodes_modes": ["BRANCH_LEQ"] * depth + ["LEAF"] * len(leaves),
        "nodes_values": [*(6 * n / depth - 4 for n in tests), *map(float, rest)],
        "nodes_truenodeids": [*leaves[:-1], *rest],
        "nodes_falsenodeids": [*tests[1:], leaves[-1], *rest],
        "target_treeids": rest,
        "target_nodeids": list(leaves),
        "target_ids": rest,
        "target_weights": list(map(float, leaves)),
    }
    model = parse("g (float[n, k] x) => (y) { y = ai.onnx.ml.TreeEnsembleRegressor(x) }")
    pairs = (attributes | changes).items()
    model.graph.node[0].attribute.extend(helper.make_attribute(*pair) for pair in pairs)
    return model


@pytest.mark.parametrize("depth", [5, 300])
def test_a_tree_of_any_depth(depth, cpu):
    assert_matches(chain(depth), {"x": normal(40, 2)}, {"x": normal(1, 3)}, device=cpu)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nodes_falsenodeids": [1, 0, 0, 0, 0]}, "a tree is cyclic"),
        ({"nodes_truenodeids": [0, 3, 0, 0, 0]}, "a tree is cyclic"),
        ({"nodes_truenodeids": [2, 9, 0, 0, 0]}, "a node that it does not have"),
        ({"target_nodeids": [2, 3, -1]}, "a node that it does not have"),
        ({"nodes_featureids": [0, -1, 0, 0, 0]}, "a feature that is out of range"),
        ({"target_ids": [0, 0, 1]}, "a target that is out of range"),
        ({"n_targets": 2**40}, "a target that is out of range"),
        ({"nodes_nodeids": [0, 1, 2, 3, 3]}, "share an id"),
        ({"nodes_values": [0.5]}, "differ in length"),
        ({"nodes_modes": ["BRANCH_ODD"] * 2 + ["LEAF"] * 3}, "unknown mode"),
    ],
)
def test_a_damaged_tree_is_refused_at_load(changes, message):
    with pytest.raises(tl.CompileError, match=message):
        tl.compile(chain(2, **changes))


def test_too_few_features_fail_the_call(cpu):
    with pytest.raises(tl.InputError, match="the trees need 2 features"):
        tl.compile(chain(2), device=cpu)(normal(3, 1))
