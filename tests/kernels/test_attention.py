import itertools

import anyio
import numpy as np
import pytest

import timelane as tl
from helpers.onnx_models import parse, peer
from helpers.oracle import agree, assert_close, floats


def softmax(x):
    raised = np.exp(x - x.max(axis=-1, keepdims=True))
    return raised / raised.sum(axis=-1, keepdims=True)


def is_one_kernel(module):
    text = module.ir("flow")
    return text.count("dispatch(") == text.count("attention(") == 1


def by_onnxruntime(q, k, v, mask, causal, window):
    """Its causal queries are the first ones, so causality and the window go into its mask."""
    queries, keys = q.shape[-2], k.shape[-2]
    behind = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
    visible = (abs(behind) < (window or np.inf)) & ((behind >= 0) | (not causal))
    bias = np.where(mask, 0, -np.inf) if mask.dtype == bool else mask
    bias = np.broadcast_to(np.where(visible, bias, -np.inf), (*q.shape[:-1], keys)).astype("f4")
    inputs = ", ".join(f"float[?, ?, ?, ?] {name}" for name in "qkvb")
    model = parse(f"g ({inputs}) => (y) {{ y = Attention(q, k, v, b) }}", opset=23)
    (result,) = peer(model).run(None, {"q": q, "k": k, "v": v, "b": bias})
    return np.where(np.isneginf(bias).all(-1, keepdims=True), 0, result)


@pytest.mark.parametrize(
    ("heads", "width", "columns", "mask_type", "causal", "window"),
    [
        ((4, 4), 64, 64, "bool", False, None),
        ((6, 2), 16, 80, "float32", True, None),
        ((9, 1), 7, 3, "bool", True, 100),
        (("h", "g"), "d", "e", "float32", False, 250),
    ],
)
def test_it_agrees_with_onnxruntime(device, heads, width, columns, mask_type, causal, window):
    def attend(q, k, v, mask):
        return tl.attention(q, k, v, mask, causal, window)

    shapes = [
        ("b", heads[0], "q", width),
        ("b", heads[1], "k", width),
        ("b", heads[1], "k", columns),
    ]
    module = tl.compile(
        attend, *map(tl.Spec, shapes), tl.Spec(("b", 1, "q", "k"), mask_type), device=device
    )
    random = np.random.default_rng(0)
    lengths = [(1, 1), (1, 241), (2, 480), (9, 5), (130, 130), (40, 777)]
    for number, (queries, keys) in enumerate(lengths):
        sizes = {"b": 1 + number % 2, "q": queries, "k": keys, "h": 2 + 2 * number, "g": 2}
        sizes |= {
            "d": random.integers(1, 300),
            "e": 1000 if number == 3 else random.integers(1, 99),
        }
        q, k, v = (random.standard_normal([sizes.get(n, n) for n in s], "f4") for s in shapes)
        mask = random.random((sizes["b"], 1, queries, keys)) < 0.7
        mask[:, :, 1::7] = False
        if mask_type != "bool":
            mask = np.where(mask, random.standard_normal(mask.shape, "f4"), -np.inf)
        expected = by_onnxruntime(q, k, v, mask, causal, window)
        assert_close(module(q, k, v, mask), expected)
        assert_close(attend(q, k, v, mask), expected)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_operands_broadcast_and_may_be_empty(cpu, dtype):
    def attend(q, k, scale):
        return tl.attention(q, k, k[:, :3], scale=scale), tl.attention(k, k, k, causal=True)

    specs = [tl.Spec(shape, dtype) for shape in ((2, 3, "q", 5), ("k", 5), ())]
    calls = [
        [x.astype(dtype) for x in (floats(2, 3, queries, 5), floats(keys, 5), np.array(0.3))]
        for queries, keys in [(0, 3), (3, 0), (2, 300)]
    ]
    agree(attend, specs, calls, cpu)


def test_a_hidden_key_may_hold_anything_but_a_nan_that_is_seen_stays(device):
    q, k, mask = floats(2, 8), floats(5, 8), np.ones((2, 5), bool)
    k[3], mask[0, 3] = np.nan, False
    result = tl.compile(tl.attention, q, k, k[:, :1], mask, device=device)(q, k, floats(5, 1), mask)
    assert np.isfinite(result[0]).all() and np.isnan(result[1]).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": floats(8)}, "floats of shape"),
        ({"v": np.ones((2, 5, 8), int)}, "floats of shape"),
        ({"q": floats(3, 4, 8)}, "share|do not fit"),
        ({"k": floats(2, 5, 7)}, "must have shape|do not fit"),
        ({"v": floats(2, 6, 8)}, "must have shape|do not fit"),
        ({"mask": np.ones((4, 6), bool)}, "broadcast"),
        ({"mask": np.ones((4, 5), int)}, "mask != 0"),
        ({"window": 0}, "at least 1"),
        ({"window": 2.5}, "at least 1"),
    ],
)
def test_what_does_not_fit_is_refused(change, message):
    given = {"q": floats(4, 4, 8), "k": floats(2, 5, 8), "v": floats(2, 5, 8)} | change
    with pytest.raises(tl.InputError, match=message):
        tl.attention(**given)
    with pytest.raises(tl.Error, match=message):
        tl.compile(lambda q: tl.attention(**given | {"q": q}), given["q"])


def test_it_is_saved_as_one_operation(tmp_path):
    x = floats(2, 9, 8)
    module = tl.compile(lambda x: tl.attention(x, x[:1], x[1:], x[0, :, 0] > 0, True, 3), x)
    module.save(tmp_path / "attend.tlm")
    loaded = tl.compile(tmp_path / "attend.tlm")
    assert "attention(" in loaded.ir("input")
    np.testing.assert_array_equal(loaded(x), module(x))


def exported(q, k, v, bias):
    """As transformers writes it: keys and values repeated for each head, and the keys scaled."""
    keys, values = (np.repeat(x[:, :, None], 3, 2).reshape(1, 6, -1, x.shape[-1]) for x in (k, v))
    return softmax((q * np.float32(0.4)) @ (keys.mT * np.float32(0.4)) + bias) @ values


STREAMS = {
    "causal": lambda q, k, v, bias: tl.attention(q, k, v, causal=True),
    "window": lambda q, k, v, bias: tl.attention(q, k, v, causal=True, window=270),
    "exported": exported,
}


@pytest.mark.parametrize(
    ("form", "width", "stored"),
    [("causal", 64, "f4"), ("window", 22, "f4"), ("causal", 9, "f8"), ("exported", 40, "f2")],
)
def test_a_query_has_the_same_bits_however_its_sequence_is_cut(cpu, form, width, stored):
    """The cache has its tokens outermost, and is in two segments that meet anywhere."""
    dtype, length, random = np.result_type(stored, "f4"), 600, np.random.default_rng(width)

    def step(q, bias, old_keys, old_values, new_keys, new_values):
        k, v = (
            np.concatenate([each.transpose(1, 2, 0, 3) for each in pair], 2).astype(dtype)
            for pair in ((old_keys, new_keys), (old_values, new_values))
        )
        return STREAMS[form](q, k, v, bias[:, : k.shape[2]])

    specs = [tl.Spec((1, 6, "queries", width), dtype), tl.Spec(("queries", length), dtype)]
    specs += [tl.Spec((size, 1, 2, width), stored) for size in ("old", "old", "new", "new")]
    module = tl.compile(step, *specs, device=cpu)
    assert "concat(" not in module.ir("flow") and " cast(" not in module.ir("flow")
    q = random.standard_normal((1, 6, length, width), dtype)
    k, v = random.standard_normal((2, length, 1, 2, width)).astype(stored)
    bias = np.triu(np.full((length, length), np.finfo("f4").min, dtype), 1)

    def arguments(start, stop, boundary):
        cache = [x[part] for part in (slice(boundary), slice(boundary, stop)) for x in (k, v)]
        return q[:, :, start:stop], bias[start:stop], *cache

    whole = module(*arguments(0, length, 0))
    assert_close(whole, step(*arguments(0, length, 0)))
    for longest in (1, 3, 12, 400):
        cuts = np.minimum(np.cumsum([0, *random.integers(1, longest + 1, length)]), length)
        for start, stop in itertools.pairwise(np.unique(cuts)):
            part = module(*arguments(start, stop, random.integers(0, stop + 1)))
            assert part.tobytes() == whole[:, :, start:stop].tobytes(), (start, stop)


def normalised_late(scores, v):
    raised = np.exp(scores - scores.max(-1, keepdims=True))
    return (raised @ v) / raised.sum(-1)[..., None]


def by_inverse(scores, v):
    raised = np.exp(scores - scores.max(-1, keepdims=True))
    return (1 / raised.sum(-1, keepdims=True) * raised) @ v


def usual(scores, v):
    return softmax(scores) @ v


LOWEST = np.finfo(np.float32).min


@pytest.mark.parametrize(
    ("mix", "adjust"),
    [
        (usual, lambda s, bias: s / np.float32(5)),
        (normalised_late, lambda s, bias: (bias + s) * 0.25 - bias[:1]),
        (by_inverse, lambda s, bias: np.where(bias > 1, -9, np.where(bias > -1, s / 4, bias) + 2)),
        (usual, lambda s, bias: np.tanh(s / 30) * 30 / 4 + bias),
        (usual, lambda s, bias: s * (bias > 0) / 8 - 1e4 * (bias <= 0).astype("float32")),
        (usual, lambda s, bias: np.maximum(s / 8 + np.where(bias > 0, bias, -np.inf), LOWEST)),
    ],
)
def test_plain_arithmetic_is_raised_to_one_kernel(cpu, mix, adjust):
    def attend(q, k, v, bias):
        return mix(adjust(q @ k.mT, np.broadcast_to(bias, (3, *bias.shape))), v)

    shapes = (3, "queries", 40), (3, "keys", 40), (3, "keys", 40), ("queries", "keys")
    calls = [
        (
            floats(3, n, 40),
            floats(3, keys, 40, seed=1),
            floats(3, keys, 40, seed=2),
            floats(n, keys),
        )
        for n, keys in [(1, 1), (1, 70), (12, 12), (300, 515)]
    ]
    text = agree(attend, list(map(tl.Spec, shapes)), calls, cpu).ir("flow")
    assert "attention(" in text and "matmul(" not in text and "reduce(" not in text


@pytest.mark.parametrize("filtered", [False, True])
def test_masks_and_scores_that_are_not_finite(device, filtered):
    def attend(q, k, v, bias):
        weights = softmax(q @ k.T + bias)
        return (np.where(np.isnan(weights), 0, weights) if filtered else weights) @ v

    bias = np.zeros((7, 500), np.float32)
    bias[0], bias[1, :450], bias[2, 5:] = -np.inf, -np.inf, -np.inf
    bias[3], bias[4, 300], bias[5, 7] = LOWEST, np.nan, np.inf
    bias[6] = np.linspace(-300, 0, 500)
    arrays = floats(7, 8), floats(500, 8, seed=1), floats(500, 3, seed=2), bias
    assert is_one_kernel(agree(attend, arrays, [arrays], device))


def test_scores_that_come_from_memory(cpu):
    calls = [(floats(5, keys), floats(keys, 16)) for keys in (1, 200)]
    specs = [tl.Spec((5, "keys")), tl.Spec(("keys", 16))]
    module = agree(lambda scores, v: np.tanh(softmax(scores) @ v).T, specs, calls, cpu)
    assert "attention(" in module.ir("flow")


@pytest.mark.parametrize("adjust", [np.sin, lambda s: np.maximum(s, 0), lambda s: np.tanh(s + 1)])
def test_scores_of_another_form_keep_their_meaning(cpu, adjust):
    arrays = floats(5, 8).astype("float64"), floats(20, 8).astype("float64"), floats(20, 4)
    agree(lambda q, k, v: softmax(adjust(q @ k.T)) @ v, arrays, [arrays], cpu)


def test_keys_that_lie_by_columns_or_backwards(cpu):
    def attend(q, k, v):
        return tl.attention(q, k.mT, v[:, ::-1]), tl.attention(q, v[:, ::-2], v[::-1, ::2])

    arrays = floats(2, 3, 16), floats(2, 16, 51), floats(2, 51, 16, seed=1)
    agree(attend, arrays, [arrays], cpu)


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("window", "width", "dtype", "lanes"),
    [(None, 64, "f4", 2), (300, 22, "f4", 5), (None, 560, "f8", 2)],
)
async def test_calls_with_keys_in_common_have_the_bits_that_they_have_alone(
    make_device, window, width, dtype, lanes
):
    """As forks do, they have a part of one of two prefixes, and then keys of their own."""
    random = np.random.default_rng(width)

    def step(q, bias, *segments):
        keys, values = (
            np.concatenate([each.transpose(1, 2, 0, 3) for each in pair], 2)
            for pair in (segments[::2], segments[1::2])
        )
        return tl.attention(q, keys, values, bias[: keys.shape[2]], True, window)

    specs = [tl.Spec((1, 8, "queries", width), dtype), tl.Spec(900, dtype)]
    specs += [tl.Spec((size, 1, 2, width), dtype) for size in ("old", "old", "new", "new")]
    module = tl.compile(step, *specs, device=make_device("cpu", lanes=lanes))
    keys, values = random.standard_normal((2, 2, 750, 1, 2, width), dtype)
    calls = []
    for _ in range(40):
        q = random.standard_normal((1, 8, random.choice([1, 4, 4, 4, 5]), width), dtype)
        length = random.choice([100, 240, 479, 480, 750, 750])
        old = (each[int(random.random() < 0.1), :length] for each in (keys, values))
        new = random.standard_normal((2, random.integers(5, 150), 1, 2, width), dtype)
        calls.append((q, random.standard_normal(900, dtype), *old, *new))
    gate, together = tl.Semaphore(), {}

    async def call(number):  # Unlike `submit`, this copies no input.
        together[number] = await module.invoke(*calls[number], wait=gate.at(1))

    async with anyio.create_task_group() as tasks:
        for number in range(len(calls)):
            tasks.start_soon(call, number)
        await anyio.wait_all_tasks_blocked()
        gate.signal(1)
    assert_close(together[0], step(*calls[0]))
    for number, arguments in enumerate(calls):
        assert together[number].tobytes() == (await module.invoke(*arguments)).tobytes(), number
