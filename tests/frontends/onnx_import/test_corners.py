"""Large integers, the declared shapes of a loop's inputs, and attributes that go unused."""

import itertools
import math
from collections import Counter, defaultdict
from fractions import Fraction

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import timelane as tl
from helpers.onnx_models import assert_matches, normal, parse, single
from helpers.random_nodes import SCHEMAS, compare, random_model, subjects
from timelane.frontends.onnx_import.importer import import_model
from timelane.frontends.onnx_import.node import OPERATORS, Node

NEWEST = list({subject[:2]: subject for subject in subjects()}.values())
EXACT = {
    "Sum": sum,
    "Prod": math.prod,
    "L1": lambda row: sum(map(abs, row)),
    "SumSquare": lambda row: sum(x * x for x in row),
    "Mean": lambda row: int(Fraction(sum(row), len(row))),
    "L2": lambda row: math.isqrt(sum(x * x for x in row)),
    "LogSum": lambda row: int(math.log(sum(row))),
    "LogSumExp": lambda row: max(row) + int(math.log(sum(math.exp(x - max(row)) for x in row))),
}
"""In Python's integers, which have no limit."""


def integers(dtype, signed):
    """Rows of every magnitude up to the dtype's limits."""
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    rows = rng.integers(limits.min if signed else 1, limits.max, (limits.bits - 2, 4), dtype)
    rows = (rows >> np.arange(len(rows), dtype=dtype)[:, None]) | 1
    return np.concatenate([rows, np.full((1, 4), limits.max, dtype)])


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64"])
def test_no_step_of_a_reduction_of_integers_overflows(dtype, device):
    nodes = " ".join(
        f"{name} = Reduce{name}<keepdims = 0>({'y' if 'Log' in name else 'x'}, axes)"
        for name in EXACT
    )
    text = f"g ({dtype}[n, 4] x, {dtype}[n, 4] y) => ({', '.join(EXACT)}) {{ {nodes} }}"
    x, y, limits = integers(dtype, True), integers(dtype, False), np.iinfo(dtype)
    results = tl.compile(parse(text, axes=[1]), device=device)(x, y)
    for name, exact in EXACT.items():
        wanted = [exact(row) for row in (y if "Log" in name else x).tolist()]
        if limits.bits == 64 and name in ("Sum", "Prod", "L1", "SumSquare"):
            wanted = [(each - limits.min) % 2**64 + limits.min for each in wanted]
        wanted = [min(max(each, limits.min), limits.max) for each in wanted]
        if limits.bits == 64 and name in ("L2", "LogSumExp"):
            np.testing.assert_allclose(results[name] * 1.0, np.array(wanted, float), 1e-15)
        else:
            assert results[name].tolist() == wanted, name


@pytest.mark.parametrize("name", ["Sum", "Prod", "L1", "L2", "SumSquare", "Mean"])
def test_reductions_of_int32_are_those_of_onnxruntime(name, make_device):
    device = make_device("reference")
    for x in (integers("int32", True), np.zeros((2, 0), np.int32)):
        assert_matches(*single(f"Reduce{name}", x, np.array([1])), device=device)


def test_a_product_of_int32_sizes_is_still_known_as_a_size():
    text = """g (float[n, m] x) => (y) {
        shape = Shape(x) narrow = Cast<to = 6>(shape) count = ReduceProd(narrow)
        wide = Cast<to = 7>(count) y = Reshape(x, wide)
    }"""
    assert "item" not in tl.compile(parse(text)).ir("input")


NOT_ABOUT_LARGE_INTEGERS = (
    *("Range", "Pow", "Normalizer", "ConvInteger", "MatMulInteger", "QLinearConv", "QLinearMatMul"),
)
"""Ones that would be huge, or in which onnxruntime itself overflows or rounds."""


def test_other_operators_keep_every_digit_of_large_integers(make_device):
    device, outcomes = make_device("reference"), Counter()
    for subject in NEWEST:
        domain, name, _ = subject
        if (name.startswith("Reduce") and name[6:] in EXACT) or name in NOT_ABOUT_LARGE_INTEGERS:
            continue
        for seed in range(3 * (domain != "com.microsoft")):
            _, feeds = random_model(*subject, seed, large=True)
            if any(each.dtype.kind in "iu" for each in feeds.values()):
                outcomes[compare(subject, seed, device, large=True)] += 1
    assert outcomes["agrees"] > 150


def result_of(operator, *inputs, **attributes):
    model, feeds = single(operator, *inputs, **attributes)
    with tl.Device("reference") as device:
        return tl.compile(model, device=device)(feeds)


def test_integers_do_not_go_through_floats_that_are_too_short():
    big = np.array([[2**60 + 1]])
    assert result_of("Gemm", big, np.array([[1]]), big, alpha=2.0, beta=-1.0) == big
    assert result_of("Pow", np.array([3]), np.array([39], np.uint64)) == 3**39
    assert_matches(*single("Pow", np.float32([-1, -1, 1]), np.array([2**24 + 1, 2**40, 2**40 + 1])))
    row, scales = np.full((1, 1, 1, 2), 2**24 + 1, np.int32), np.float32([1, 1, 1, 2])
    assert (result_of("Resize", row, None, scales, mode="linear") == 2**24 + 1).all()


@pytest.mark.parametrize("ends", [(0.1, 1.1, 1), (0.1, -7.9, -4), (0, 0.3, 0.1)])
def test_a_range_of_floats_has_the_length_that_onnxruntime_gives(ends):
    assert_matches(*single("Range", *(np.array(each, np.float32) for each in ends)))


@pytest.mark.parametrize("operator", ["Div", "Mod"])
def test_dividing_an_integer_by_zero_is_an_error(operator, device):
    text = f"g (int32[n] x, int32[n] y) => (z) {{ z = {operator}(x, y) }}"
    assert_matches(parse(text), {"x": np.int32([7, -7]), "y": np.int32([2, 2])}, device=device)
    with pytest.raises(tl.InputError, match="divided by 0"):
        tl.compile(parse(text), device=device)([7, 7], [2, 0])
    text = f"g (int64[1] x, float[n] y) => (z) {{ n = Shape(y) z = {operator}(x, n) }}"
    with pytest.raises(tl.InputError, match="divided by 0"):
        tl.compile(parse(text), device=device)([7], normal(0))


def test_the_hardmax_of_nothing_is_empty():
    assert_matches(*single("Hardmax", normal(3, 0), varying=[1]))


@pytest.mark.parametrize(("number", "flag"), [*itertools.product(("", "[1]", "[k]"), ("", "[1]"))])
@pytest.mark.parametrize("again", ["Identity(c)", "And(c, c)"])
def test_a_loop_gets_its_number_and_condition_as_it_declares_them(number, flag, again, make_device):
    text = f"""g (int64{flag} n, bool{flag} k) => (numbers, flags) {{
        numbers, flags = Loop(n, k) <body = b (int64{number} i, bool{flag} c) => (d, r, q) {{
            d = {again} r = Identity(i) q = Not(c)
        }}>
    }}"""
    shape = (1,) * bool(flag)
    feeds = {"n": np.full(shape, 3), "k": np.full(shape, True)}
    assert_matches(parse(text), feeds, device=make_device("reference"))


def test_many_forms_of_grouped_attention(make_device):
    device, subject = make_device("reference"), ("com.microsoft", "GroupQueryAttention", 1)
    outcomes = Counter(compare(subject, seed, device) for seed in range(60))
    assert outcomes["agrees"] > 50


CHANGE_NO_ANSWER = {
    "stash_type": "the precision of a step, which is float32 or the input's, whichever is wider",
    "saturate": "for float8, which is refused",
    "round_mode": "for float8, which is refused",
    "nodes_hitrates": "a hint",
    "nodes_hitrates_as_tensor": "a hint",
    "LinearClassifier.multi_class": "says how the model was trained",
    "TopK.sorted": "the result is always sorted, which is one of the orders allowed",
    "Attention.rotary_embedding_dim": "for `do_rotary`, which is refused",
    "EmbedLayerNormalization.mask_index_type": "for inferring shapes",
    "MatMulBnb4.training_mode": "for gradients",
}
READ_IN_OTHER_WAYS = {
    *("Dropout.seed", "FusedGemm.activation_gamma", "OneHotEncoder.cats_strings"),
    *(f"GroupQueryAttention.{side}_norm_epsilon" for side in ("q", "k", "qk")),
}
"""By nodes that the recipes do not make."""


def test_every_attribute_is_read_or_is_known_to_change_no_answer(monkeypatch):
    read, declared, current = defaultdict(set), set(), [None]
    excused = CHANGE_NO_ANSWER.keys() | READ_IN_OTHER_WAYS

    def watched(method):
        def reading(node, name, *default):
            read[current[0]].add(name)
            return method(node, name, *default)

        return reading

    monkeypatch.setattr(Node, "get", watched(Node.get))
    monkeypatch.setattr(Node, "__getitem__", watched(Node.__getitem__))
    for domain, name, version in NEWEST:
        full_name, current[0] = f"{domain}.{name}".lstrip("."), name
        if full_name not in OPERATORS or name == "LabelEncoder":  # It searches its attributes.
            continue
        schema = SCHEMAS.get(full_name) or onnx.defs.get_schema(name, version, domain)
        needed = {each for each in schema.attributes if not {each, f"{name}.{each}"} & excused}
        declared |= {(name, each) for each in needed}
        for seed in range(30):
            if read[name] >= needed:
                break
            try:
                import_model(random_model(domain, name, version, seed)[0])
            except tl.CompileError:
                continue
    assert {(name, each) for name, each in declared if each not in read[name]} == set()


def with_changes(name, domain="com.microsoft", version=1, inputs=None, **attributes):
    """A valid node, with those attributes, and with those constants by their positions."""
    model, feeds = random_model(domain, name, version, 0)
    (node,) = model.graph.node
    kept = [each for each in node.attribute if each.name not in attributes]
    del node.attribute[:]
    node.attribute.extend([*kept, *itertools.starmap(helper.make_attribute, attributes.items())])
    for position, array in (inputs or {}).items():
        node.input.extend([""] * (position + 1 - len(node.input)))
        node.input[position] = f"extra{position}"
        model.graph.initializer.append(numpy_helper.from_array(array, node.input[position]))
    return model, feeds


@pytest.mark.parametrize(
    ("name", "operator", "changes"),
    [
        ("k_scale", "GroupQueryAttention", {"inputs": {12: normal(1)}}),
        ("v_scale", "GroupQueryAttention", {"inputs": {13: normal(1)}}),
        ("k_norm_weight", "GroupQueryAttention", {"inputs": {15: normal(16)}}),
        ("query_seqlens", "GroupQueryAttention", {"inputs": {16: np.int32([1])}}),
        ("kv_cache_bit_width", "GroupQueryAttention", {"kv_cache_bit_width": 8}),
        ("local_window_size", "GroupQueryAttention", {"local_window_size": 0}),
        ("do_rotary", "GroupQueryAttention", {"do_rotary": 2}),
        ("past_sequence_length", "Attention", {"inputs": {6: np.int32(1)}}),
        ("unidirectional", "MultiHeadAttention", {"unidirectional": 2}),
        ("scale", "RotaryEmbedding", {"scale": 2.0}),
        ("is_packed_batching", "RotaryEmbedding", {"is_packed_batching": 1}),
        ("kernel_shape", "Conv", {"domain": "", "version": 11, "kernel_shape": [9]}),
        ("hidden_size", "GRU", {"domain": "", "version": 14, "hidden_size": 99}),
        ("num_outputs", "Split", {"domain": "", "version": 18, "num_outputs": 9}),
        ("intercepts", "LinearRegressor", {"domain": "ai.onnx.ml", "intercepts": [1.0] * 9}),
    ],
)
def test_what_would_not_be_applied_is_refused_by_name(name, operator, changes):
    with pytest.raises(tl.CompileError, match=f"`{name}`"):
        import_model(with_changes(operator, **changes)[0])


def test_a_negative_token_is_an_error_and_not_the_last(device):
    model, feeds = with_changes("EmbedLayerNormalization")
    with pytest.raises(tl.InputError, match="an index is negative"):
        tl.compile(model, device=device)(feeds | {"x0": feeds["x0"] * 0 - 1})


def test_roi_align_takes_regions_of_very_different_sizes(device):
    model = parse("""g (float[2, 3, 40, 40] x, float[n, 4] boxes, int64[n] images)
        => (float[n, 3, 2, 3] y) {
        y = RoiAlign<output_height = 2, output_width = 3>(x, boxes, images)
    }""")
    random = np.random.default_rng(0)
    corners = random.uniform(0, 10, (30, 2))
    boxes = np.float32(np.c_[corners, corners + 30 ** random.random((30, 2))])
    feed = {"x": normal(2, 3, 40, 40), "boxes": boxes, "images": random.integers(2, size=30)}
    empty = feed | {"boxes": boxes[:0], "images": feed["images"][:0]}
    assert_matches(model, feed, empty, device=device)


def test_a_loop_that_ends_early_stacks_its_rows_in_few_submissions(cpu):
    model = parse("""g (float[n] x, float most) => (float[n] last, float[steps, n] rows)
        <bool yes = {1}, float one = {1}, int64 limit = {3000}> {
        last, rows = Loop(limit, yes, x) <body = b (int64 i, bool go, float[n] a)
            => (bool on, float[n] next, float[n] row) {
            next = Add(a, one)
            row = Neg(next)
            top = ReduceMax<keepdims = 0>(next)
            on = Less(top, most)
        }>
    }""")
    feeds = [{"x": normal(3), "most": np.array(most, "f4")} for most in (-9, 5, 13, 1000, 1e9)]
    assert_matches(model, *feeds, device=cpu)
    assert cpu.stats().submissions < 500


def test_suppression_tries_more_boxes_until_it_reaches_its_limit(cpu):
    model = parse("""g (float[b, n, 4] boxes, float[b, c, n] scores, int64[1] limit, float[1] least)
        => (y) <float[1] overlap = {0.5}> {
            y = NonMaxSuppression(boxes, scores, limit, overlap, least)
        }""")
    random, calls = np.random.default_rng(0), []
    for count, spread, limit, least in [
        (3000, 20, 30, 0.0),
        (3000, 900, 30, 0.0),
        (3000, 60, 2**63 - 1, 0.2),
        (700, 30, 5, 0.99),
        (700, 30, 0, 0.0),
        (700, 30, 5, 2.0),
    ]:
        corners = random.random((2, count, 2), "f4") * spread
        scores = random.integers(1, 5000, (2, 3, count)).astype("f4") / 5000
        given = np.concatenate([corners, corners + 30], 2), scores, [limit], np.float32([least])
        calls.append(
            dict(zip(("boxes", "scores", "limit", "least"), map(np.array, given), strict=True))
        )
    assert_matches(model, *calls, device=cpu)
