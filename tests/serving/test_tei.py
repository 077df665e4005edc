"""The routes of TEI and Cohere, through their own clients where those have them."""

import re
from functools import partial

import cohere
import httpx
import numpy as np
import pytest
from anyio.to_thread import run_sync
from huggingface_hub import InferenceClient
from huggingface_hub.errors import BadRequestError
from scipy.special import expit

from helpers.checkpoints import tiny_bert
from helpers.servers import serve_command, serving
from helpers.text_models import END, SCRIPT, START, TABLE
from timelane.text import Classifier

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def classifier(tmp_path_factory, shared_device):
    return Classifier(tiny_bert(tmp_path_factory.mktemp("sort"), "xyz"), device=shared_device)


@pytest.fixture(scope="module")
async def served(text_models, classifier, shared_device):
    async with serving(text_models | {"sort": classifier}, shared_device, max_batch=8) as served:
        yield served


async def answer(served, path, **body):
    response = await served.client.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def ranked(scores):
    return [{"label": k, "score": scores[k]} for k in sorted(scores, key=scores.get, reverse=True)]


async def test_inference_client(served, text_models, classifier):
    async def call(method, *arguments, path="", **options):
        client = InferenceClient(served.url + path, token="unused", provider="hf-inference")
        return await run_sync(partial(getattr(client, method), *arguments, **options))

    vectors = await text_models["us/embed"].embed(["a", "bc"])
    for path in ("", "/embed", "/models/us/embed"):
        np.testing.assert_array_equal(await call("feature_extraction", "a", path=path), vectors[:1])
    assert (await call("feature_extraction", ["a", "bc"], dimensions=3)).shape == (2, 3)
    similar = await call("sentence_similarity", "a", ["a", "bc"])
    np.testing.assert_allclose(similar, vectors @ vectors[0], 1e-5)

    expected = ranked(*await classifier.classify(["hi"]))
    found = await call("text_classification", "hi", path="/models/sort", top_k=2)
    assert [{"label": each.label, "score": each.score} for each in found] == expected[:2]
    with pytest.raises(BadRequestError, match="/models/NAME"):
        await call("text_classification", "hi")  # A generator's request looks the same.

    chat = await call("chat_completion", [{"role": "user", "content": "Hi"}], temperature=0)
    assert chat.choices[0].message.content == SCRIPT
    assert await call("text_generation", "?", max_new_tokens=2) == SCRIPT[:2]
    assert await run_sync("".join, await call("text_generation", "?", stream=True)) == SCRIPT
    assert (await call("get_endpoint_info"))["model_type"] == {"embedding": {"pooling": "mean"}}
    assert await call("health_check")


async def test_a_lone_model_needs_no_name(classifier):
    async with serving({"sort": classifier}) as served:
        found = await run_sync(InferenceClient(served.url, token="unused").text_classification, "a")
    assert [each.label for each in found] == [
        each["label"] for each in ranked(*await classifier.classify(["a"]))
    ]


@pytest.mark.parametrize("kind", [cohere.AsyncClient, cohere.AsyncClientV2])
async def test_cohere_client(served, kind):
    client = kind("unused", base_url=served.url, httpx_client=served.client)
    found = await client.rerank(model="rank", query="q", documents=["a", "abc", "ab"], top_n=2)
    assert [(each.index, each.relevance_score) for each in found.results] == [
        (1, pytest.approx(expit(4))),
        (2, pytest.approx(expit(3))),
    ]
    with pytest.raises(cohere.NotFoundError):
        await client.rerank(model="rerank-v3.5", query="q", documents=["a"])


@pytest.mark.parametrize(("most", "kept"), [(2, 2), (4000, 28)])
async def test_a_limit_on_documents_cuts_them(served, most, kept):
    cut = await answer(
        served, "/v2/rerank", query="q", documents=["a" * 99], max_tokens_per_doc=most
    )
    assert cut["usage"]["total_tokens"] == kept + 4


async def test_embed(served):
    plain = await answer(served, "/embed", inputs="ab", normalize=False)
    np.testing.assert_allclose(plain, [TABLE[[START, *b"ab", END]].mean(0)], 1e-5)
    long = "a" * 30 + "b" * 30
    for side, kept in [("Left", long[30:]), ("right", long[:30])]:
        cut = await answer(served, "/embed", inputs=long, truncate=True, truncation_direction=side)
        assert cut == await answer(served, "/embed", inputs=[kept])
    short = await answer(served, "/v1/embeddings", input="ab", dimensions=3)
    assert [short["data"][0]["embedding"]] == await answer(
        served, "/embed", inputs="ab", dimensions=3
    )


async def test_rerank(served):
    found = await answer(
        served, "/rerank", query="q", texts=["a", "bc"], raw_scores=True, return_text=True
    )
    assert found == [{"index": 1, "score": 3, "text": "bc"}, {"index": 0, "score": 2, "text": "a"}]
    scores = await answer(served, "/rerank", query="q", texts=["a"])
    assert scores == [{"index": 0, "score": pytest.approx(expit(2))}]
    assert (await answer(served, "/rerank", query="q", documents=["a"]))["results"][0]["index"] == 0


async def test_predict(served, classifier):
    one, pair = map(ranked, await classifier.classify(["a", ("a", "b")]))
    assert await answer(served, "/predict", inputs="a") == one
    assert await answer(served, "/predict", inputs=["a", "b"]) == pair
    assert await answer(served, "/predict", inputs=[["a"], ["a", "b"]]) == [one, pair]
    raw = await answer(served, "/predict", model="rank", inputs=["q", "ab"], raw_scores=True)
    assert raw == [{"label": "LABEL_0", "score": 3}]
    info = (await served.client.get("/models/sort/info")).json()
    assert info["model_type"]["classifier"]["id2label"] == {"0": "x", "1": "y", "2": "z"}
    assert (info["max_input_length"], info["max_client_batch_size"]) == (64, 8)


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/embed", [], "JSON object"),
        ("/embed", {"inputs": []}, "inputs"),
        ("/embed", {"inputs": "a" * 31}, "limit of 32"),
        ("/embed", {"inputs": ["a"] * 9}, "limit is 8"),
        ("/embed", {"inputs": [[1]]}, "token ids"),
        ("/embed", {"inputs": "a", "dimensions": 9}, "from 1 to 8"),
        ("/embed", {"inputs": "a", "prompt_name": "other"}, "prompt_name"),
        ("/embed", {"inputs": "a", "truncation_direction": []}, "truncation_direction"),
        ("/embed", {"inputs": "a", "model": "rank"}, "embedders here"),
        ("/rerank", {"query": "q", "texts": [1]}, "texts.0"),
        ("/predict", {"inputs": ["a", "b", "c"]}, "neither"),
        ("/predict", {"inputs": [[]]}, "neither"),
        ("/similarity", {"inputs": {"sentences": ["a"]}}, "source_sentence"),
        ("/", {}, "inputs"),
        ("/", {"inputs": "?", "parameters": {"details": True}}, "details is not supported"),
        ("/", {"inputs": "?", "parameters": {"temperature": "hot"}}, "temperature"),
    ],
)
async def test_refusals(served, path, body, message):
    response = await served.client.post(path, json=body)
    assert (response.status_code, response.json()["error_type"]) == (400, "validation")
    assert message in response.json()["error"]


async def test_the_time_to_the_first_token_and_in_the_queue(served, monkeypatch):
    monkeypatch.setattr("timelane.text.cache.MAX_STREAMS_TO_GUESS", 0)  # A call for each token.

    async def read():
        names = r"timelane_(time_to_first_token|queue|request)_seconds_(count|sum)"
        lines = re.findall(
            rf"^{names}(?:\{{.*write.*\}})? (\S+)", (await served.client.get("/metrics")).text, re.M
        )
        return {
            (name, kind): sum(float(v) for n, k, v in lines if (n, k) == (name, kind))
            for name, kind, _ in lines
        }

    before = await read()
    await answer(served, "/v1/completions", prompt="0", temperature=0, max_tokens=50)
    added = {key: value - before.get(key, 0) for key, value in (await read()).items()}
    assert added["time_to_first_token", "count"] == 1
    assert 0 < added["time_to_first_token", "sum"] < added["request", "sum"]
    assert added["queue", "count"] == 50
    assert 0 <= added["queue", "sum"] < added["request", "sum"]


@pytest.mark.posix
def test_the_command_takes_its_options_and_logs_each_request(tmp_path, capfd):
    options = "--access-log", "--precision", "high", "--weights", "int8"
    with serve_command(f"a b={tiny_bert(tmp_path, 'xy')}", *options) as (child, url):
        with httpx.Client(base_url=url, trust_env=False) as client:
            assert len(client.post("/predict", json={"inputs": "abc"}).json()) == 2
            client.get("/no%0Awhere")
        child.terminate()
        assert child.wait(60) == 0
    start = r"\d{4}-\d\d-\d\dT[\d:.]+\+00:00 127\.0\.0\.1:\d+"
    first, second = capfd.readouterr().out.splitlines()
    tokens = "prompt_tokens=5 completion_tokens=0"
    assert re.fullmatch(
        rf'{start} "POST /predict HTTP/1.1" 200 [\d.]+ms model=a%20b {tokens}', first
    )
    assert re.fullmatch(rf'{start} "GET /no%0Awhere HTTP/1.1" 404 [\d.]+ms', second)
