import threading

import anyio
import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

import timelane as tl
from support.text_models import END, START, TABLE, tiny_embedder, tiny_reranker, write
from support.waiting import at_rest
from timelane.runtime import hub
from timelane.runtime.text import model
from timelane.text import Embedder, Reranker

pytestmark = pytest.mark.anyio

ROWS = TABLE[[START, *b"Hi", END]]


def unit(vector):
    return vector / np.linalg.norm(vector)


def modules(*kinds):
    listed = [("", "Transformer"), *((f"{n}_{kind}", kind) for n, kind in enumerate(kinds, 1))]
    return [{"path": path, "type": f"sentence_transformers.models.{k}"} for path, k in listed]


def pooled_by(config):
    return {"modules.json": modules("Pooling"), "1_Pooling/config.json": config}


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    with tl.Device(lanes=2) as device:
        yield Embedder(tiny_embedder(tmp_path_factory.mktemp("embedder")), device=device)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, unit(ROWS.mean(0))),
        ({"1_Pooling/config.json": {"pooling_mode_cls_token": True}}, unit(ROWS[0])),
        (pooled_by({"pooling_mode_mean_tokens": True}), ROWS.mean(0)),
        (pooled_by({"pooling_mode_lasttoken": True}), ROWS[-1]),
        (pooled_by({"pooling_mode_mean_sqrt_len_tokens": True}), ROWS.sum(0) / 2),
        (pooled_by({"pooling_mode_weightedmean_tokens": True}), [0.1, 0.2, 0.3, 0.4] @ ROWS),
        (pooled_by({"pooling_mode": "max"}), ROWS.max(0)),
        (
            pooled_by({"pooling_mode_max_tokens": True, "pooling_mode_cls_token": True}),
            [*ROWS[0], *ROWS.max(0)],
        ),
        (
            {"sentence_bert_config.json": {"do_lower_case": True, "max_seq_length": 3}},
            unit(TABLE[[START, *b"h", END]].sum(0)),
        ),
        (
            {
                "config_sentence_transformers.json": {
                    "prompts": {"q": "?"},
                    "default_prompt_name": "q",
                }
            },
            unit(TABLE[[START, *b"?Hi", END]].sum(0)),
        ),
    ],
)
def test_it_follows_the_files_of_the_model(tmp_path, files, expected):
    embedder = Embedder(tiny_embedder(tmp_path, files))
    (vector,) = anyio.run(embedder.embed, ["Hi"])
    assert (vector.dtype, embedder.dimensions) == (np.float32, len(expected))
    np.testing.assert_allclose(vector, expected, atol=1e-6)


def test_a_dense_module_and_a_chosen_pooling(tmp_path):
    files = {
        "modules.json": modules("Pooling", "Dense", "Normalize"),
        "2_Dense/config.json": {"activation_function": "torch.nn.modules.activation.Tanh"},
    }
    tiny_embedder(tmp_path, files)
    weights = {"linear.weight": TABLE[:3] / 4, "linear.bias": TABLE[3, :3]}
    save_file(weights, tmp_path / "2_Dense" / "model.safetensors")
    vectors = anyio.run(Embedder(tmp_path, pooling="cls").embed, ["Hi"])
    expected = unit(np.tanh(TABLE[:3] / 4 @ ROWS[0] + TABLE[3, :3]))
    np.testing.assert_allclose(vectors, [expected], atol=1e-6)


def test_a_decoder_that_embeds_gets_an_empty_cache_and_its_own_dtypes(tmp_path):
    graph = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["" : 17]>
        m (int32[b, n] input_ids, bool[b, n] attention_mask, float[b, p, 1] past_key)
            => (float[b, t, 1] last_hidden_state) <int64[1] last = {2}> {
            ids = Cast<to = 1>(input_ids)
            rows = Unsqueeze(ids, last)
            last_hidden_state = Concat<axis = 1>(past_key, rows)
        }""")
    folder = tiny_embedder(tmp_path, {"model.onnx": graph, **pooled_by({"pooling_mode": "cls"})})
    assert anyio.run(Embedder(folder).embed, ["Hi"]).tolist() == [[START]]


async def test_many_texts_give_what_each_gives_alone(embedder):
    texts = [f"text {n} " + "é" * (n % 9) for n in range(200)]
    together = await embedder.embed(iter(texts))
    for index in (0, 77, 199):
        np.testing.assert_array_equal(together[index], (await embedder.embed([texts[index]]))[0])
    assert (await embedder.embed([])).shape == (0, 8)
    by_ids = await embedder.embed([[START, *b"Hi", END], "Hi"])
    np.testing.assert_array_equal(*by_ids)


async def test_a_long_text_is_cut_or_refused(embedder):
    cut, exact = await embedder.embed(["a" * 30 + "b" * 5000, "a" * 30])
    np.testing.assert_array_equal(cut, exact)
    await embedder.embed(["a" * 30], truncate=False)
    with pytest.raises(tl.InputError, match=r"text 1 .* limit of 32 tokens"):
        await embedder.embed(["a", "a" * 31], truncate=False)


async def test_only_long_texts_are_tokenised_on_a_thread(embedder, monkeypatch):
    threads, encode = [], model.encode
    monkeypatch.setattr(
        model, "encode", lambda *a: threads.append(threading.get_ident()) or encode(*a)
    )
    await embedder.embed(["short"])
    await embedder.embed(["long " * 1000])
    assert threads[0] == threading.get_ident() != threads[1]


async def test_cancelling_leaves_no_call_behind(embedder):
    device = embedder.module.loaded.device
    before = device.stats().submissions
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(embedder.embed, ["a"] * 900)
        while device.stats().submissions == before:
            await anyio.lowlevel.checkpoint()
        tasks.cancel_scope.cancel()
    await at_rest(device)
    assert device.stats().submissions - before < 900


@pytest.mark.parametrize("texts", ["one", None, [5], [None], [b"a"], ["\ud800"], [[258]], [[]]])
def test_what_is_no_list_of_texts_is_refused(embedder, texts):
    with pytest.raises(tl.InputError):
        anyio.run(embedder.embed, texts)


async def test_a_reranker_follows_its_activation_and_cuts_the_longer_text(tmp_path):
    plain = await Reranker.load(tiny_reranker(tmp_path / "plain"))
    np.testing.assert_allclose(await plain.score("q", ["", "ab"]), 1 / (1 + np.exp([-1, -3])), 1e-6)
    config = {"sentence_transformers": {"activation_fn": "torch.nn.Identity"}, "n_positions": 32}
    raw = await Reranker.load(tiny_reranker(tmp_path / "raw", {"config.json": config}))
    assert (await raw.score("q", ["ab", "a" * 99])).tolist() == [3, 29]
    assert (await raw.score("q", [])).shape == (0,)
    with pytest.raises(tl.InputError, match="limit of 32 tokens"):
        await raw.score("q", ["a" * 99], truncate=False)
    with pytest.raises(tl.InputError, match="list of documents"):
        await raw.score("q", "a document")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"model.onnx": None}, "no ONNX file.*optimum-cli export onnx.* --task feature-extraction"),
        ({"model.onnx": None, "a.onnx": "", "b.onnx": ""}, r"choose.*\['a.onnx', 'b.onnx'\]"),
        ({"tokenizer.json": None}, "no tokenizer.json"),
        ({"tokenizer.json": "{}"}, "cannot read tokenizer.json"),
        ({"config.json": "{"}, "cannot read config.json"),
        ({"modules.json": modules("Pooling")}, "lacks 1_Pooling/config.json"),
        ({"modules.json": modules("LSTM")}, "LSTM module"),
    ],
)
def test_a_folder_that_cannot_be_used_says_why(tmp_path, files, message):
    with pytest.raises(tl.CompileError, match=message):
        Embedder(tiny_embedder(tmp_path, files))


def test_a_model_of_another_kind_is_refused(tmp_path):
    with pytest.raises(tl.CompileError, match="one score for each text"):
        Reranker(tiny_embedder(tmp_path / "embedder"))
    with pytest.raises(tl.CompileError, match="no vector for each token"):
        Embedder(tiny_reranker(tmp_path / "reranker"))
    with pytest.raises(tl.InputError, match="neither a folder nor"):
        Embedder("./missing")


def test_a_copy_on_the_hub_pools_as_its_original_does(tmp_path, monkeypatch):
    def list_files(name):
        if not (folder := tmp_path / name.removeprefix("hf:")).is_dir():
            raise tl.CompileError(f"cannot download {name}")
        return [path.relative_to(folder).as_posix() for path in folder.rglob("*")]

    monkeypatch.setattr(hub, "list_files", list_files)
    monkeypatch.setattr(hub, "download", lambda name: tmp_path / name.removeprefix("hf:"))
    tiny_embedder(tmp_path / "them/copy", {"README.md": "---\nbase_model:\n- us/original\n---\n"})
    with pytest.warns(UserWarning, match="does not say how it pools"):
        Embedder("them/copy")
    write(tmp_path / "us/original", pooled_by({"pooling_mode": "cls"}))
    np.testing.assert_array_equal(anyio.run(Embedder("them/copy").embed, ["Hi"]), ROWS[:1])
    with pytest.raises(tl.CompileError, match=r"hf download us/original 1_Pooling/config\.json"):
        Embedder("hf:us/original")
