import threading

import anyio
import cloudpickle
import ml_dtypes
import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

import timelane as tl
from helpers.text_models import END, START, TABLE, modules, tiny_embedder, tiny_reranker
from helpers.waiting import at_rest
from timelane.text import Embedder, Reranker
from timelane.text.kinds import kind_of
from timelane.text.tokenizer import Tokenizer

pytestmark = pytest.mark.anyio

ROWS = TABLE[[START, *b"Hi", END]]
MODEL, TRANSFORMER = "config_sentence_transformers.json", "sentence_bert_config.json"
PROMPTED = {"prompts": {"q": "?"}, "default_prompt_name": "q"}


def unit(vector):
    return vector / np.linalg.norm(vector)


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
        (pooled_by({"pooling_mode_cls_token": True}) | {"modules.json": None}, unit(ROWS[0])),
        ({MODEL: {"truncate_dim": 3}}, unit(ROWS.mean(0))[:3]),
        ({MODEL: PROMPTED} | pooled_by({"include_prompt": False}), ROWS[1:].mean(0)),
        (
            {"config.json": {"text_config": {"max_position_embeddings": 3}}}
            | {"tokenizer_config.json": {"truncation_side": "left"}},
            unit(TABLE[[START, *b"i", END]].sum(0)),
        ),
        (
            {"tokenizer_config.json": {"model_max_length": 3}, TRANSFORMER: {"max_seq_length": 4}},
            unit(ROWS.mean(0)),
        ),
        (
            {
                TRANSFORMER: {"modality_config": {"message": {"format": "flat"}}},
                "chat_template.jinja": "{{ messages[0].content }}!</s>",
            },
            unit(TABLE[[*b"Hi!", END]].sum(0)),
        ),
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
            {TRANSFORMER: {"do_lower_case": True, "max_seq_length": 3}},
            unit(TABLE[[START, *b"h", END]].sum(0)),
        ),
        ({MODEL: PROMPTED}, unit(TABLE[[START, *b"?Hi", END]].sum(0))),
    ],
)
def test_it_follows_the_files_of_the_model(tmp_path, files, expected):
    embedder = Embedder(tiny_embedder(tmp_path, files))
    (vector,) = anyio.run(lambda: embedder.embed(["Hi"], truncate=True))
    assert (vector.dtype, embedder.dimensions) == (np.float32, len(expected))
    np.testing.assert_allclose(vector, expected, atol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_a_dense_module_and_a_chosen_pooling(tmp_path, dtype):
    files = {
        "modules.json": modules("Pooling", "Dense", "Normalize"),
        "2_Dense/config.json": {"activation_function": "torch.nn.Tanh", "use_residual": True},
    }
    tiny_embedder(tmp_path, files)
    matrix, bias, residual = (w.astype(dtype) for w in (TABLE[:3] / 4, TABLE[3, :3], TABLE[4:7]))
    weights = {"linear.weight": matrix, "linear.bias": bias, "residual.weight": residual}
    save_file(weights, tmp_path / "2_Dense" / "model.safetensors")
    vectors = anyio.run(Embedder(tmp_path, pooling="cls").embed, ["Hi"])
    expected = unit(np.tanh(matrix @ ROWS[0] + bias) + residual @ ROWS[0])
    np.testing.assert_allclose(vectors, [expected], atol=1e-6)


async def test_outer_spaces_count_and_a_copy_gives_the_same(embedder):
    copy = cloudpickle.loads(cloudpickle.dumps(embedder))
    expected = unit(TABLE[[START, *b" Hi\n", END]].sum(0))
    np.testing.assert_allclose(await copy.embed([" Hi\n"]), [expected], atol=1e-6)


def test_a_pooled_output_is_used_unless_it_has_pooled_a_prompt_that_it_should_not(tmp_path):
    graph = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["" : 17]>
        m (int64[b, n] input_ids)
            => (float[b, n, 1] token_embeddings, float[b, 1] sentence_embedding)
            <int64[1] last = {2}> {
            ids = Cast<to = 1>(input_ids)
            token_embeddings = Unsqueeze(ids, last)
            sentence_embedding = ReduceMin<axes = [1]>(ids)
        }""")
    files = {"model.onnx": graph, MODEL: PROMPTED}
    whole = Embedder(tiny_embedder(tmp_path / "whole", files | {"modules.json": None}))
    files |= pooled_by({"pooling_mode": "cls", "include_prompt": False})
    part = Embedder(tiny_embedder(tmp_path / "part", files))
    assert [anyio.run(each.embed, ["Hi"]).item() for each in (whole, part)] == [*b"?H"]


def test_roberta_counts_its_positions_from_after_the_padding(tmp_path):
    graph = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["" : 17]>
        m (int64[b, n] input_ids, int64[b, n] position_ids) => (float[b, n] sentence_embedding) {
            sentence_embedding = Cast<to = 1>(position_ids)
        }""")
    config = {"model_type": "roberta", "pad_token_id": 3, "max_position_embeddings": 9}
    embedder = Embedder(tiny_embedder(tmp_path, {"model.onnx": graph, "config.json": config}))
    assert embedder.max_length == 5
    assert [anyio.run(embedder.embed, [[token]]).item() for token in (7, 3)] == [4, 3]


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


async def test_a_long_text_is_refused_unless_it_may_be_cut(embedder):
    (exact,) = await embedder.embed(["a" * 30])
    ids = [START, *b"a" * 30, *b"b" * 99, END]
    for long in ("a" * 30 + "b", "a" * 30 + "b" * 50_000, ids, np.array(ids)):
        np.testing.assert_array_equal(await embedder.embed([long], truncate=True), [exact])
        with pytest.raises(tl.InputError, match=r"text 1 .* limit of 32 tokens.* truncate"):
            await embedder.embed(["a", long])


async def test_only_long_texts_are_tokenised_on_a_thread(embedder, monkeypatch):
    threads, encode = [], Tokenizer.encode
    monkeypatch.setattr(
        Tokenizer, "encode", lambda *a: threads.append(threading.get_ident()) or encode(*a)
    )
    await embedder.embed(["short"])
    await embedder.embed(["long " * 1000], truncate=True)
    await embedder.embed([""] * 100)
    assert threads[0] == threading.get_ident() and threads[0] not in threads[1:]


async def test_cancelling_a_load_stops_its_work(tmp_path):
    begun, cancelled, ended, errors = *(threading.Event() for _ in range(3)), []

    class Watched(Embedder):
        def __init__(self, *arguments):
            begun.set()
            cancelled.wait()
            try:
                super().__init__(*arguments)
            except tl.Error as error:
                errors.append(type(error))
            ended.set()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(Watched.load, tiny_embedder(tmp_path))
        await anyio.to_thread.run_sync(begun.wait)
        tasks.cancel_scope.cancel()
    cancelled.set()
    await anyio.to_thread.run_sync(ended.wait)
    assert errors == [tl.Cancelled]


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
    assert (await raw.score("q", ["ab", "a" * 99], truncate=True)).tolist() == [3, 29]
    for reranker in (plain, raw):
        relevance = await reranker.relevance("q", ["", "ab"])
        np.testing.assert_allclose(relevance, 1 / (1 + np.exp([-1, -3])), 1e-6)
    high, higher = await raw.relevance("q", ["a" * 20, "a" * 21])
    assert high < higher <= 1
    assert (await raw.score("q", [])).shape == (0,)
    with pytest.raises(tl.InputError, match="limit of 32 tokens"):
        await raw.score("q", ["a" * 99])
    with pytest.raises(tl.InputError, match="list of documents"):
        await raw.score("q", "a document")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"model.onnx": None, "a.onnx": "", "b.onnx": ""}, r"choose.*\['a.onnx', 'b.onnx'\]"),
        ({"tokenizer.json": None}, "no tokenizer.json"),
        ({"tokenizer.json": "{}"}, "cannot read tokenizer.json"),
        ({"config.json": "{"}, "cannot read config.json"),
        ({"1_Pooling/config.json": None}, "lacks 1_Pooling/config.json"),
        ({"modules.json": None, "1_Pooling/config.json": None}, "not say how it pools.*pooling="),
        ({"modules.json": None, "2_Dense/config.json": {}}, "lacks modules.json"),
        ({"modules.json": modules("Normalize")}, "makes the sentence_embedding"),
        ({"modules.json": [{"type": "custom.Transformer"}]}, "custom.Transformer module"),
        ({"modules.json": [5]}, "has the entry 5"),
        (pooled_by({"pooling_mode": "median"}), "pooling_mode to 'median'"),
        (pooled_by({"pooling_mode_median": True}), "1_Pooling/config.json .* pooling_mode_median"),
        ({MODEL: {"model_type": "SparseEncoder"}}, "is a SparseEncoder"),
        ({MODEL: {"default_prompt_name": "other"}}, "not among its prompts"),
        ({MODEL: {"truncate_dim": "4"}}, "truncate_dim to '4', which must be of type int"),
        ({MODEL: {"whiten": True}}, "sets whiten"),
        ({TRANSFORMER: {"transformer_task": "fill-mask"}}, "sets transformer_task"),
        ({TRANSFORMER: {"max_seq_length": 2}}, "no room"),
        ({TRANSFORMER: {"modality_config": {"message": {}}}}, "has no chat template"),
        ({"tokenizer_config.json": {"src_lang": "deu_Latn"}}, "sets src_lang"),
        ({"modules.json": modules("LSTM")}, "LSTM module"),
    ],
)
def test_a_folder_that_cannot_be_used_says_why(tmp_path, files, message):
    with pytest.raises(tl.CompileError, match=message):
        Embedder(tiny_embedder(tmp_path, files))


def test_the_kind_of_a_model_is_told_from_its_files(tmp_path):
    files = {
        MODEL: {"model_type": "CrossEncoder", "activation_fn": "torch.nn.Identity"},
        "modules.json": modules("Pooling", "Dense"),
        "2_Dense/config.json": {"bias": False, "module_output_name": "scores"},
    }
    folder = tiny_embedder(tmp_path / "modular", files)
    save_file({"linear.weight": TABLE[:1] / 4}, folder / "2_Dense" / "model.safetensors")
    scores = anyio.run(kind_of(folder, None)(folder).score, "H", ["i"])
    mean = TABLE[[START, *b"H", END, *b"i", END]].mean(0)
    np.testing.assert_allclose(scores, np.tanh(TABLE[:1] / 4 @ mean), atol=1e-6)
    with pytest.raises(tl.CompileError, match="is a CrossEncoder"):
        Embedder(folder)

    tagger = {"config.json": {"architectures": ["BertForTokenClassification"]}}
    with pytest.raises(tl.CompileError, match=r"name its ONNX file: .*model\.onnx"):
        kind_of(tiny_reranker(tmp_path / "exported", tagger), None)
    with pytest.raises(tl.CompileError, match="--task token-classification"):
        kind_of(tiny_reranker(tmp_path / "bare", tagger | {"model.onnx": None}), None)


def test_a_model_of_another_kind_is_refused(tmp_path):
    with pytest.raises(tl.CompileError, match="one score for each text"):
        Reranker(tiny_embedder(tmp_path / "embedder", {"modules.json": None}))
    with pytest.raises(tl.CompileError, match="no vector for each token"):
        Embedder(tiny_reranker(tmp_path / "reranker"))
    with pytest.raises(tl.InputError, match="neither a folder nor"):
        Embedder("./missing")
