"""Whole models, against onnxruntime."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import timelane as tl
from helpers.models import download, exported, tokens
from helpers.onnx_models import assert_matches, normal, peer
from helpers.random_nodes import assert_alike
from timelane.text.tokenizer import from_json

pytestmark = [pytest.mark.filterwarnings("error:no native kernels"), pytest.mark.timeout(900)]

LIGHT = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"
LARGE = "bvlc_alexnet densenet121 inception_v1 inception_v2 resnet50 shufflenet vgg19 zfnet512"


def with_random_weights(model):
    """The light networks fill each weight with one number, which would hide a wrong layout."""
    graph, generator = model.graph, np.random.default_rng(0)
    stored = {tensor.name: tensor for tensor in graph.initializer}
    variances = {node.input[4] for node in graph.node if node.op_type == "BatchNormalization"}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        shape, name = numpy_helper.to_array(stored[node.input[0]]), node.output[0]
        weight = generator.standard_normal(shape, np.float32)
        if name in variances:
            weight = 1 + abs(weight)
        elif len(shape) > 1:
            weight *= np.sqrt(2 / np.prod(shape[1:] if shape[0] > 1 else shape[-1]))
        else:
            weight *= 0.7
        graph.initializer.append(numpy_helper.from_array(weight, name))
        graph.node.remove(node)
    # A softmax may saturate, and a deep network forget its input, so look inside as well.
    for node in (graph.node[len(graph.node) // 2], graph.node[-2]):
        graph.output.add(name=node.output[0])
    model.ir_version = 4  # The first in which a weight need not be an input too.
    return model


@pytest.mark.parametrize(
    "name", ["squeezenet", *(pytest.param(n, marks=pytest.mark.models) for n in LARGE.split())]
)
def test_light_network(name, cpu):
    model = with_random_weights(onnx.load(LIGHT / f"light_{name}.onnx"))
    (image,) = {each.name for each in model.graph.input} - {t.name for t in model.graph.initializer}
    assert_matches(model, {image: normal(1, 3, 224, 224)}, device=cpu, tolerance=1e-4)


def test_quantised_minilm(cpu):
    path = download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    module, session = tl.compile(path, device=cpu), peer(path)
    for feeds in (tokens(1, 12), tokens(3, 40, padded=True)):
        ours, theirs = (each.mean(1) for each in (module(feeds), session.run(None, feeds)[0]))
        lengths = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
        assert ((ours * theirs).sum(1) / lengths).min() > 0.99


@pytest.mark.models
@pytest.mark.parametrize(
    ("name", "label", "shape"),
    [
        ("resnet18", "pixel_values", (3, 224, 224)),
        ("vit", "pixel_values", (3, 224, 224)),
        ("whisper_encoder", "input_features", (80, 3000)),
    ],
)
def test_exported_encoder(name, label, shape, cpu):
    calls = ({label: normal(batch, *shape)} for batch in (1, 3))
    assert_matches(exported(name), *calls, device=cpu, tolerance=1e-4)


@pytest.mark.models
def test_exported_decoder_with_its_cache(cpu):
    def call(batch, past, length):
        mask = np.ones((batch, past + length), np.int64)
        mask[1:, 1:2] = 0
        cache = [f"past_key_values.{n}.{part}" for n in range(6) for part in ("key", "value")]
        return {
            "input_ids": np.random.default_rng(past).integers(0, 50257, (batch, length)),
            "attention_mask": mask,
            "position_ids": np.tile(np.arange(past, past + length), (batch, 1)),
            **{name: normal(batch, 12, past, 64, seed=at) for at, name in enumerate(cache)},
        }

    calls = (call(1, 0, 7), call(1, 7, 1), call(2, 20, 3), call(3, 0, 1))
    assert_matches(exported("distilgpt2"), *calls, device=cpu, tolerance=1e-4)


def published(name):
    return exported(f"{name}/model")


def pairs():
    ids = np.random.default_rng(1).integers(1000, 20000, (48, 24))
    ids[:, 0], ids[:, [7, -1]] = 101, 102
    mask = np.arange(24) < np.arange(48)[:, None] % 12 + 13
    segments = np.broadcast_to(np.arange(24) > 7, ids.shape)
    return {"input_ids": ids, "attention_mask": mask * 1, "token_type_ids": segments * 1}


def decoder_step(past, length):
    names = [f"past_key_values.{n}.{part}" for n in range(30) for part in ("key", "value")]
    return {
        "input_ids": np.random.default_rng(past).integers(0, 20000, (2, length)),
        "attention_mask": np.ones((2, past + length), np.int64),
        **{name: normal(2, 3, past, 64, seed=at) for at, name in enumerate(names)},
    }


FORMS = ("optimised", "int8", "qdq", "float16", "nbits", "int4")
DERIVED = [(f"{base}_{form}", pairs) for base in ("optimum", "dynamo") for form in FORMS]
DERIVED += [("optimum_optimised_int8", pairs), ("smollm2_nbits", lambda: decoder_step(0, 12))]
DERIVED += [
    (f"resnet50_{form}", lambda: {"pixel_values": normal(2, 3, 224, 224)})
    for form in ("qdq", "qlinear")
]


@pytest.mark.models
@pytest.mark.parametrize(("name", "make_feeds"), DERIVED, ids=[name for name, _ in DERIVED])
def test_a_published_form_is_as_near_its_original_as_in_onnxruntime(name, make_feeds, cpu):
    feeds, original = make_feeds(), name.partition("_")[0]
    truth, theirs = (peer(published(n)).run(["logits"], feeds)[0] for n in (original, name))
    ours = tl.compile(published(name), device=cpu)(feeds, named=True)["logits"]
    errors = [np.linalg.norm(each - truth) / np.linalg.norm(truth) for each in (ours, theirs)]
    print(f"{name}: Timelane's error is {errors[0]:.2g}, and onnxruntime's {errors[1]:.2g}")
    assert errors[0] <= 1.5 * errors[1] + 1e-5


@pytest.mark.models
def test_a_decoder_from_the_model_builder(cpu):
    calls = decoder_step(0, 5), decoder_step(5, 1)
    assert_matches(published("smollm2"), *calls, device=cpu, tolerance=1e-4)


@pytest.mark.models
@pytest.mark.parametrize(("model", "heads"), [("whisper", 6), ("t5", 8)])
def test_a_merged_decoder_with_and_without_its_cache(model, heads, cpu):
    path = published(f"{model}_merged")
    names = [each.name for each in peer(path).get_inputs()]

    def call(past, length):
        feeds = {
            "input_ids": np.full((2, length), 30000),
            "encoder_hidden_states": normal(2, 30, heads * 64),
            "encoder_attention_mask": np.ones((2, 30), np.int64),
            "use_cache_branch": np.array([past > 0]),
            "cache_position": np.arange(past, past + length),
        }
        sizes = {name: 30 * bool(past) if "encoder" in name else past for name in names}
        return {name: feeds.get(name, normal(2, heads, sizes[name], 64)) for name in names}

    assert_matches(path, call(0, 3), call(3, 1), device=cpu, tolerance=1e-4)


def greedy(path, prompt, inputs_at, device):
    """Twenty tokens from Timelane with `carry=`, and from onnxruntime with the caches by hand."""
    stream, session = tl.compile(path, carry="auto", device=device), peer(path)
    inputs = {each.name: each.shape for each in session.get_inputs()}
    past = {n: normal(1, shape[1], 0, 64) for n, shape in inputs.items() if n.startswith("past")}
    names = [name.replace("past_key_values", "present") for name in past]

    def theirs(feed):
        flag = {"use_cache_branch": [next(iter(past.values())).size > 0]}
        given = {name: x for name, x in (feed | past | flag).items() if name in inputs}
        logits, *present = session.run(["logits", *names], given)
        past.update((name, x) for name, x in zip(list(past), present, strict=True) if x.size)
        return logits

    def write(step):
        text, new = list(prompt), prompt
        for _ in range(20):
            feed = inputs_at(np.arange(len(text) - len(new), len(text))) | {"input_ids": [new]}
            logits = step({name: x for name, x in feed.items() if name in inputs})
            text += (new := [int(logits[0, -1].argmax())])
        return text

    return write(stream), write(theirs)


def token_ids(path, text):
    return from_json(path.with_name("tokenizer.json").read_text("utf-8")).encode(text).ids


@pytest.mark.models
@pytest.mark.parametrize("name", ["smollm2", "smollm2_optimum"])
def test_a_decoder_that_carries_its_cache_writes_the_text_of_onnxruntime(name, cpu):
    def inputs_at(places):
        return {"attention_mask": np.ones((1, places[-1] + 1), int), "position_ids": places[None]}

    prompt = token_ids(published(name), "The three largest cities of France are")
    ours, theirs = greedy(published(name), prompt, inputs_at, cpu)
    assert ours == theirs and len(set(ours[-20:])) > 8


@pytest.mark.models
@pytest.mark.parametrize("name", ["t5_merged", "whisper_merged"])
def test_a_merged_decoder_that_carries_its_cache_writes_the_text_of_onnxruntime(name, cpu):
    path = published(name)
    if name == "t5_merged":
        ids = np.array([token_ids(path, "translate English to German: The old house is for sale.")])
        source, prompt = {"input_ids": ids, "attention_mask": np.ones_like(ids)}, [0]
    else:
        source, prompt = {"input_features": normal(1, 80, 3000) / 2}, [50258, 50259, 50359, 50363]
    (encoded,) = peer(path.with_name("encoder_model.onnx")).run(None, source)
    given = {
        "encoder_hidden_states": encoded,
        "encoder_attention_mask": source.get("attention_mask"),
    }
    ours, theirs = greedy(path, prompt, lambda places: given | {"cache_position": places}, cpu)
    assert ours == theirs


@pytest.mark.models
@pytest.mark.parametrize("name", ["forest", "xgboost", "lightgbm"])
def test_an_ensemble_of_trees(name, cpu):
    rows, path = normal(300, 20), published(name)
    results = tl.compile(path, device=cpu)(rows)
    for got, expected in zip(results, peer(path).run(None, {"X": rows}), strict=True):
        assert_alike(got, expected, 1e-5, 0)
