"""Large requests get the same answers as small ones, and let the loop turn at every stage."""

import asyncio
import gzip
import json

import numpy as np
import onnx
import pytest

import timelane as tl
from helpers.servers import serving
from helpers.waiting import until
from timelane.serving import Limits, batches, create_app, pacing

pytestmark = pytest.mark.anyio

LABELS = """<ir_version: 8, opset_import: ["ai.onnx.ml" : 2]>
    labels (string[n] word, float[n, 2] scores) => (string[n] other, seq(map(int64, float)) maps) {
        other = ai.onnx.ml.LabelEncoder<keys_strings = ["é"], values_strings = ["駅"]>(word)
        maps = ai.onnx.ml.ZipMap<classlabels_int64s = [3, 4]>(scores)
    }"""
COUNT = 400_000
NUMBERS = np.random.default_rng(0).standard_normal((COUNT, 1), "float32")


@pytest.fixture(scope="module")
def app(shared_device, text_models):
    programs = {
        "first": (lambda x: x[0], tl.Spec(("n", 1))),
        "same": (lambda x: x * 1, tl.Spec(("n", 1))),
        "spread": (lambda x: x * NUMBERS, tl.Spec((1, 1))),
        "labels": (onnx.parser.parse_model(LABELS),),
    }
    models = {name: tl.compile(*each, device=shared_device) for name, each in programs.items()}
    return create_app(models | text_models, truncate=True)


async def post(app, path, body, headers=()):
    """The status and the body. Neither `receive` nor `send` gives the loop a turn."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    waiting, sent = [{"type": "http.request", "body": data}], []

    async def receive():
        return waiting.pop() if waiting else await asyncio.Future()

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "method": "POST", "path": path, "query_string": b""}
    await app(scope | {"headers": list(headers)}, receive, send)
    return sent[0]["status"], b"".join(message["body"] for message in sent[1:])


def tensor(name, datatype, array):
    return {"name": name, "datatype": datatype, "shape": array.shape, "data": array.tolist()}


ONE = {"inputs": [tensor("x", "FP32", np.ones((1, 1)))]}
ONE_IN_BINARY = ONE | {"parameters": {"binary_data_output": True}}
GZIP = [(b"content-encoding", b"gzip")]
STAGES = {
    "inflating": lambda: ("/v2/repository/index", gzip.compress(bytes(8 << 20)), GZIP),
    "white space": lambda: ("/v1/embeddings", b" " * (1 << 20) + b'{"input": "a"}'),
    "a string": lambda: ("/v1/embeddings", {"input": "a", "user": "\n" * (1 << 20)}),
    "values": lambda: ("/v1/embeddings", {"input": "a", "metadata": [[]] * 200_000}),
    "messages": lambda: (
        "/v1/chat/completions",
        {"messages": [{"role": "user", "content": "a"}] * 2000, "max_tokens": 1},
    ),
    "tensor data": lambda: ("/v2/models/first/infer", {"inputs": [tensor("x", "FP32", NUMBERS)]}),
    "serialising": lambda: ("/v2/models/spread/infer", ONE),
    "sending": lambda: ("/v2/models/spread/infer", ONE_IN_BINARY),
}


@pytest.fixture
def waits(monkeypatch):
    """With no time in a slice, each piece but the first of a turn waits for another turn."""
    noted, wait = [], pacing.Pacer.wait
    monkeypatch.setattr(pacing, "SLICE_SECONDS", 0)
    monkeypatch.setattr(pacing.Pacer, "wait", lambda pacer: noted.append(None) or wait(pacer))
    return noted


@pytest.mark.parametrize("stage", STAGES)
async def test_each_stage_works_in_pieces(app, waits, stage):
    assert (await post(app, *STAGES[stage]()))[0] == 200
    assert len(waits) >= (5 if stage == "sending" else 15)


async def test_a_small_request_never_queues_behind_large_ones(app, waits):
    pacing.loop_pacer().has_time()
    assert (await post(app, "/v2/models/first/infer", ONE))[0] == 200
    assert (await post(app, "/v1/embeddings", {"input": "a"}))[0] == 200
    assert not waits


async def test_paced_tasks_take_turns_and_one_that_is_cancelled_holds_up_none(waits):
    order = []

    async def work(name):
        for _ in range(3):
            await pacing.pace()
            order.append(name)

    pacing.loop_pacer().has_time()
    tasks = [asyncio.ensure_future(work(name)) for name in "abcd"]
    await until(lambda: len(waits) >= 3)
    tasks[3].cancel()
    await asyncio.wait(tasks)
    assert sorted(order) == list("aaabbbccc") and "abcabc" in "".join(order)


async def test_a_large_tensor_comes_back_exactly(app):
    _, answer = await post(app, "/v2/models/same/infer", {"inputs": [tensor("x", "FP32", NUMBERS)]})
    assert json.loads(answer)["outputs"][0]["data"] == NUMBERS.ravel().tolist()
    assert (await post(app, "/v2/models/spread/infer", ONE_IN_BINARY))[1].endswith(
        NUMBERS.tobytes()
    )


async def test_many_strings_and_maps(app):
    words, scores = np.array(["é", "a"] * 5000), np.arange(20_000).reshape(-1, 2)
    inputs = [tensor("word", "BYTES", words), tensor("scores", "FP32", scores)]
    _, answer = await post(app, "/v2/models/labels/infer", {"inputs": inputs})
    other, maps = (output["data"] for output in json.loads(answer)["outputs"])
    assert other == ["駅", "_Unused"] * 5000
    assert list(map(json.loads, maps)) == [{"3": a, "4": b} for a, b in scores.tolist()]

    inputs[1] = tensor("scores", "FP32", scores[:, :1])
    assert (await post(app, "/v2/models/labels/infer", {"inputs": inputs}))[0] == 400
    for count, limited in (Limits().max_values + 1, b"inputs"), (200_000, b"outputs"):
        words, scores = np.full(count, ""), np.zeros((count, 2), int)
        inputs = [tensor("word", "BYTES", words), tensor("scores", "FP32", scores)]
        status, answer = await post(app, "/v2/models/labels/infer", {"inputs": inputs})
        assert (status, limited + b" are over the limit" in answer) == (413, True)


async def test_an_error_among_many_messages_says_which(app):
    messages = [{"role": "user", "content": "a"}] * 2000 + [{"role": "user"}]
    status, answer = await post(app, "/v1/chat/completions", {"messages": messages})
    assert (status, json.loads(answer)["error"]["param"]) == (400, "messages.2000.content")


async def test_batches_share_a_bound_on_their_calls_and_keep_their_order(text_models, monkeypatch):
    embedder, under_way, most = text_models["us/embed"], [], []
    texts = [[f"{request} {number}" for number in range(100)] for request in range(12)]
    expected = [await embedder.embed(each) for each in texts]

    async def embed_tokens(part, run=embedder.embed_tokens, **options):
        under_way.append(len(part))
        most.append(sum(under_way))
        try:
            return await run(part, **options)
        finally:
            under_way.remove(len(part))

    monkeypatch.setattr(embedder, "embed_tokens", embed_tokens)
    monkeypatch.setattr(batches, "MAX_CALLS", 40)
    monkeypatch.setattr(batches, "TEXTS_IN_A_PART", 30)
    async with serving(text_models) as served:
        asked = [served.client.post("/v1/embeddings", json={"input": each}) for each in texts]
        for answer, vectors in zip(await asyncio.gather(*asked), expected, strict=True):
            assert [row["embedding"] for row in answer.json()["data"]] == vectors.tolist()
    assert max(most) <= 40
