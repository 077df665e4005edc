"""The text classes on checkpoints, and what they gain with them."""

import json
import shutil

import cloudpickle
import numpy as np
import pytest
from scipy.special import expit, softmax

import timelane as tl
from helpers.checkpoints import WIDTH, tiny_bert, tiny_llama
from helpers.models import download
from helpers.text_models import ANSWERS, END, START, modules, text_of, tiny_embedder, write
from timelane.models import Checkpoint, Decoder, Encoder
from timelane.text import Classifier, Embedder, Generator, Reranker
from timelane.text.kinds import load_any

pytestmark = pytest.mark.anyio

POOLED = {
    "modules.json": modules("Pooling", "Normalize"),
    "1_Pooling/config.json": {"pooling_mode": "mean"},
}


@pytest.fixture
def anyio_backend():
    return "asyncio"


def wrapped(text):
    return np.array([[START, *text.encode(), END]])


async def test_a_checkpoint_with_no_modules_pools_as_in_sentence_transformers(tmp_path):
    folder = tiny_bert(tmp_path / "bert")
    rows = Encoder(Checkpoint(folder)).features(wrapped("é a"))["last_hidden_state"]
    embedder = cloudpickle.loads(cloudpickle.dumps(await Embedder.load(folder)))
    np.testing.assert_allclose(await embedder.embed(["é a"]), rows.mean(1), atol=1e-5)
    folder = tiny_llama(tmp_path / "llama")
    rows = Decoder(Checkpoint(folder)).features(np.array([list(b"abc")]))["last_hidden_state"]
    np.testing.assert_allclose(await Embedder(folder).embed(["abc"]), rows[:, -1], atol=1e-5)


async def test_an_onnx_file_goes_first_unless_the_checkpoint_is_asked_for(tmp_path):
    tiny_bert(tiny_embedder(tmp_path))
    assert Embedder(tmp_path).dimensions == 8
    assert Embedder(tmp_path, "model.safetensors").dimensions == WIDTH
    assert Embedder(tmp_path, weights="int8").dimensions == WIDTH
    with pytest.raises(tl.InputError, match="quantises a safetensors file"):
        Embedder(tmp_path, "model.onnx", weights="int8")
    with pytest.raises(tl.InputError, match="weights= is None"):
        Embedder(tmp_path, weights="int2")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(tl.CompileError, match=r"has no model\.safetensors"):
        Embedder(tmp_path, weights="int8")


def test_another_architecture_gets_the_advice_to_export(tmp_path):
    with pytest.raises(tl.CompileError, match=r"(?s)model_type, t5, is not one of.*optimum-cli"):
        Embedder(tiny_bert(tmp_path, config={"model_type": "t5"}))


@pytest.mark.parametrize("includes", [True, False])
async def test_prompts_by_name(tmp_path, includes):
    files = {
        "config_sentence_transformers.json": {"prompts": {"query": "q: "}},
        "1_Pooling/config.json": {"pooling_mode": "mean", "include_prompt": includes},
    }
    embedder = Embedder(tiny_bert(tmp_path, files=POOLED | files))
    rows = Encoder(Checkpoint(tmp_path)).features(wrapped("q: ab"))["last_hidden_state"]
    mean = rows[:, 0 if includes else 4 :].mean(1)
    got = await embedder.embed(["ab"], prompt_name="query")
    np.testing.assert_allclose(got, mean / np.linalg.norm(mean), atol=1e-5)
    assert (
        await embedder.embed(["ab"], prompt_name="document") == await embedder.embed(["ab"])
    ).all()
    with pytest.raises(tl.InputError, match=r"one of \['query', 'document'\]"):
        await embedder.embed(["ab"], prompt_name="passage")
    with pytest.raises(tl.InputError, match="token ids"):
        await embedder.embed([[1]], prompt_name="query")


@pytest.mark.parametrize("is_unit", [True, False])
async def test_a_shortened_vector_has_unit_length_if_the_whole_one_has(tmp_path, is_unit):
    embedder = Embedder(
        tiny_embedder(tmp_path, {} if is_unit else {"modules.json": modules("Pooling")})
    )
    start = (await embedder.embed(["abc"]))[:, :3]
    expected = start / np.linalg.norm(start) if is_unit else start
    np.testing.assert_allclose(await embedder.embed(["abc"], dimensions=3), expected, 1e-6)
    assert (await embedder.embed([], dimensions=3)).shape == (0, 3)
    for wrong in (0, 9, 2.0, True):
        with pytest.raises(tl.InputError, match="from 1 to 8"):
            await embedder.embed(["abc"], dimensions=wrong)


@pytest.mark.parametrize(
    ("problem", "function"),
    [(None, softmax), ("multi_label_classification", expit), ("regression", np.asarray)],
)
async def test_classify(tmp_path, problem, function):
    classifier = await Classifier.load(tiny_bert(tmp_path, "xyz", {"problem_type": problem}))
    encoder, pair = Encoder(Checkpoint(tmp_path)), np.array([[START, 97, END, 98, END]])
    expected = encoder.classify(wrapped("hi")), encoder.classify(pair, np.array([[0, 0, 0, 1, 1]]))
    for got, outputs in zip(await classifier.classify(["hi", ("a", "b")]), expected, strict=True):
        assert got == pytest.approx(
            dict(zip("xyz", function(outputs["logits"][0]), strict=True)), abs=1e-5
        )
    assert await classifier.classify([]) == []
    assert await classifier.classify(["a" * 99], truncate=True) == await classifier.classify(
        ["a" * 62]
    )
    for wrong, message in [("hi", "list of texts"), ([1], "neither"), (["a" * 63], "limit of 64")]:
        with pytest.raises(tl.InputError, match=message):
            await classifier.classify(wrong)


def test_the_number_of_labels_tells_a_classifier_from_a_reranker(tmp_path):
    assert type(load_any(tiny_bert(tmp_path / "1", "x"), None, None)) is Reranker
    unnamed = load_any(tiny_bert(tmp_path / "2", "xy", {"id2label": None}), None, None)
    assert (type(unnamed), unnamed.labels) == (Classifier, ["LABEL_0", "LABEL_1"])
    with pytest.raises(tl.CompileError, match="2 different labels"):
        Classifier(tiny_bert(tmp_path / "same", "xx"))
    with pytest.raises(tl.CompileError, match="does not classify"):
        Classifier(tiny_bert(tmp_path / "none"))


async def test_generation_is_greedy_on_the_decoder_past_a_switch_of_angles(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1] * 5, "long_factor": [9] * 5}
    config = {"rope_scaling": rope | {"original_max_position_embeddings": 4}}
    decoder, ids = Decoder(Checkpoint(tiny_llama(tmp_path, config))), list(b"abc")
    for _ in range(5):
        ids.append(int(decoder.generate(np.array([ids]))["logits"].argmax()))
    await text_of(stream := Generator(tmp_path).stream("abc", 5))
    assert stream._ids.tolist() == ids


def test_precision_reaches_the_module(tmp_path):
    bert, llama = tiny_bert(tmp_path / "bert", "x"), tiny_llama(tmp_path / "llama")
    kinds = [(Embedder, tiny_embedder(tmp_path)), (Reranker, bert), (Classifier, bert)]
    for kind, folder in [*kinds, (Generator, llama)]:
        assert kind(folder, precision="high").module.precision == "high"


@pytest.mark.parametrize(
    ("repository", "kind", "names"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", "Bert", ["vocab.txt"]),
        ("FacebookAI/roberta-base", "Roberta", ["vocab.json", "merges.txt"]),
    ],
)
async def test_a_vocabulary_stands_in_for_tokenizer_json(tmp_path, repository, kind, names):
    found, files = [], {"tokenizer_config.json": {"tokenizer_class": f"{kind}Tokenizer"}}
    for number, own in enumerate([["tokenizer.json"], names]):
        folder = tiny_embedder(tmp_path / str(number), files | {"tokenizer.json": None})
        write(folder, {"config.json": json.dumps({"max_position_embeddings": 512})})
        for name in own:
            shutil.copyfile(download(repository, name), folder / name)
        tokens = await Embedder(folder).tokenize([*ANSWERS["texts"], "É [SEP] </s>駅"], True)
        found.append([each.ids.tolist() for each in tokens])
    assert found[0] == found[1]


async def test_minilm_from_its_usual_name():
    download(name := "sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    assert len(tl.parameters(f"hf:{name}")) == 104
    embedders = Embedder(name, "model.safetensors"), Embedder("Xenova/all-MiniLM-L6-v2")
    ours, exported = [await each.embed(ANSWERS["texts"], truncate=True) for each in embedders]
    np.testing.assert_allclose(ours, exported, atol=1e-5)
