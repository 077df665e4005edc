"""The operators of ai.onnx.ml: what random nodes leave out."""

import numpy as np
import pytest
from onnx import helper

import timelane as tl
from helpers.onnx_models import assert_matches, normal, parse, peer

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


def test_thresholds_are_exact_over_the_whole_range_of_floats(cpu):
    limits = np.array([-3e38, -1, -1e-45, 0, 1e-39, 1 / 3, 3e38, np.inf], np.float32)
    near = [limits, *(np.nextafter(limits, np.float32(way)) for way in (-np.inf, np.inf))]
    x = np.append(near, np.float32([-0.0, -np.inf, np.nan])).repeat(2).reshape(-1, 2)
    model = chain(len(limits), nodes_values=[*limits.tolist(), *[0.0] * 9])
    assert_matches(model, {"x": x}, device=cpu)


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


LABELLED = """g (string[n, 1] colour, float[n, 2] x) => (string[n] label, chances) {
    hot = ai.onnx.ml.OneHotEncoder<cats_strings=["red", "grün"], zeros=0>(colour)
    flat = Flatten(hot)
    all = Concat<axis=1>(flat, x)
    label, scores = ai.onnx.ml.LinearClassifier<classlabels_strings=["no", "red"],
        coefficients=[3., -3., 1., 0., -3., 3., 0., 1.], intercepts=[0., 0.]>(all)
    chances = ai.onnx.ml.ZipMap<classlabels_strings=["no", "red"]>(scores)
}"""
ROWS = {"colour": np.array([["red"], ["grün"]]), "x": np.array([[1, 2], [0.5, 0]], "f4")}


@pytest.mark.anyio
async def test_strings_and_maps_at_the_edge_of_a_saved_module(cpu, tmp_path):
    model = parse(LABELLED)
    labels, chances = peer(model).run(None, ROWS)
    tl.compile(model, device=cpu).save(tmp_path / "saved.tlm")
    module = await tl.load(tmp_path / "saved.tlm", device=cpu)
    assert module.inputs["colour"].dtype == module.outputs["label"].dtype == object
    pending = module.submit(ROWS["colour"].tolist(), ROWS["x"])
    for result in (await module.invoke(ROWS), await module.invoke(*ROWS.values()), await pending):
        np.testing.assert_array_equal(result["label"], labels, strict=True)
        assert result["chances"] == chances
    assert await pending["chances"][1] == chances[1]
    encoder = parse(
        'g (string[n] s) => (y) { y = ai.onnx.ml.OneHotEncoder<cats_strings=["red"]>(s) }'
    )
    hot = await tl.compile(encoder, device=cpu).invoke(module.submit(ROWS)["label"])
    assert hot.tolist() == [[0], [1]]


def test_strings_that_do_not_fit_are_refused(cpu):
    module = tl.compile(parse(LABELLED), device=cpu)
    with pytest.raises(tl.InputError, match="a category that the model does not know"):
        module([["blue"]], normal(1, 2))
    with pytest.raises(tl.InputError, match="'colour' must hold strings, but holds int"):
        module(np.zeros((1, 1), int), normal(1, 2))
    for step in ("Identity(a)", "Equal(a, b)", "StringConcat(a, b)", "Cast<to=1>(a)"):
        with pytest.raises(tl.CompileError, match="strings"):
            tl.compile(parse(f"g (string[n] a, string[n] b) => (y) {{ y = {step} }}"))


def test_categories_map_to_numbers_and_back(cpu):
    model = parse(
        """g (string[n] a) => (numbers, words) <string[1] b = {"b"}> {
            numbers = ai.onnx.ml.CategoryMapper<cats_strings=["a", "b"], cats_int64s=[4, 9]>(a)
            names = ai.onnx.ml.LabelEncoder<keys_int64s=[4], values_strings=["four"]>(numbers)
            words = Concat<axis=0>(names, b)
        }"""
    )
    assert_matches(model, {"a": np.array(["b", "?", "a"])}, device=cpu)
