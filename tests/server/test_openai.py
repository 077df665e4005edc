import json

import numpy as np
import openai
import pytest

from support.servers import serving
from support.text_models import SCRIPT

# The client calls /v1/completions deprecated.
pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore:deprecated")]

HELLO = [{"role": "user", "content": "Hi"}]
VALID = {
    "embeddings": {"input": "a"},
    "rerank": {"query": "a", "documents": ["b"]},
    "completions": {"prompt": "?"},
    "chat/completions": {"messages": HELLO},
}


@pytest.fixture(scope="module")
async def served(text_models):
    async with serving(
        text_models, max_batch=8, max_streams=4, max_tokens=99, token_ids=True
    ) as served:
        yield served


@pytest.fixture(scope="module")
async def client(served):
    async with openai.AsyncOpenAI(
        base_url=f"{served.url}/v1", api_key="-", max_retries=0
    ) as client:
        yield client


async def test_models(client):
    assert [model.id async for model in client.models.list()] == ["us/embed", "rank", "write"]
    assert (await client.models.retrieve("us/embed")).id == "us/embed"
    with pytest.raises(openai.NotFoundError, match="only"):
        await client.embeddings.create(model="other", input="a")
    with pytest.raises(openai.BadRequestError, match="us/embed"):
        await client.embeddings.create(model="write", input="a")


@pytest.mark.parametrize(
    "options", [{}, {"encoding_format": "float", "dimensions": 8, "user": "u"}]
)
@pytest.mark.parametrize("texts", ["é", ["a", ""], [1, 2], [[1], [2, 3]]], ids=str)
async def test_embeddings(client, text_models, texts, options):
    answer = await client.embeddings.create(model="us/embed", input=texts, **options)
    batch = [texts] if texts in ("é", [1, 2]) else texts
    expected = await text_models["us/embed"].embed(batch)
    np.testing.assert_array_equal([each.embedding for each in answer.data], expected)
    assert [each.index for each in answer.data] == list(range(len(batch)))


async def test_rerank(served):
    body = {"query": "q", "documents": ["a", {"text": "abc"}, "ab"], "top_n": 2}
    answer = await served.client.post("/v1/rerank", json=body | {"return_documents": True})
    results = [(each["index"], each["document"]["text"]) for each in answer.json()["results"]]
    assert results == [(1, "abc"), (2, "ab")]
    assert answer.json()["usage"]["total_tokens"] == 3 * 4 + 6


async def test_completions_of_several_prompts(client):
    options = {"model": "write", "prompt": ["0", "?"], "n": 2, "temperature": 0, "stop": "駅"}
    answer = await client.completions.create(**options, best_of=1, logit_bias={}, echo=False)
    expected = [("1234567890123456", "length")] * 2 + [("ab é", "stop")] * 2
    assert [(choice.text, choice.finish_reason) for choice in answer.choices] == expected
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (2, 2 * 16 + 2 * 8)

    texts, usage = [""] * 4, {"include_usage": True}
    async for chunk in await client.completions.create(
        **options, stream=True, stream_options=usage
    ):
        for choice in chunk.choices:
            texts[choice.index] += choice.text
    assert (texts, chunk.usage) == ([text for text, _ in expected], answer.usage)


async def test_a_chat_goes_on_from_the_clients_own_messages(client):
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief"}]},
        {"role": "user", "content": "Hi", "name": "Sam"},
    ]
    async with client.chat.completions.stream(model="write", messages=messages, top_p=0) as stream:
        message = (await stream.get_final_completion()).choices[0].message
    assert (message.role, message.content) == ("assistant", SCRIPT)
    answer = await client.chat.completions.create(
        model="write",
        messages=[message.model_dump(), *HELLO],
        max_completion_tokens=2,
        temperature=0,
        frequency_penalty=0,
        logprobs=False,
        stop=None,
    )
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == ("ab", "length")


async def test_a_seed_repeats_a_text_and_its_choices_differ(client):
    options = {"model": "write", "prompt": "0", "seed": -5, "temperature": 2, "n": 2}
    first, second = [(await client.completions.create(**options)).choices for _ in range(2)]
    assert first == second and first[0].text != first[1].text


@pytest.mark.parametrize(
    ("route", "changes", "named"),
    [
        ("chat/completions", {"tools": [{"type": "function"}]}, "tools"),
        ("chat/completions", {"response_format": {"type": "json_object"}}, "response_format"),
        ("chat/completions", {"presence_penalty": 0.5, "stream": True}, "presence_penalty"),
        ("chat/completions", {"messages": [{"role": "tool", "content": "a"}]}, "messages.0.role"),
        ("chat/completions", {"messages": [{"content": [{"type": "image_url"}]}]}, "image_url"),
        ("chat/completions", {"max_tokens": 100}, "limit is 99"),
        ("completions", {"logprobs": 0}, "logprobs"),
        ("completions", {"top_k": 5}, "top_k"),
        ("completions", {"prompt": ["?", [999]], "stream": True}, "999"),
        ("completions", {"prompt": [HELLO]}, "takes a chat"),
        ("completions", {"n": 5}, "limit is 4"),
        ("embeddings", {"dimensions": 4}, "dimensions"),
        ("embeddings", {"input": ["a"] * 9}, "limit is 8"),
        ("embeddings", {"input": "a" * 31, "truncate": False}, "limit of 32 tokens"),
        ("rerank", {"documents": ["a"] * 9}, "limit is 8"),
    ],
)
async def test_a_refusal_names_its_cause(served, route, changes, named):
    answer = await served.client.post(f"/v1/{route}", json=VALID[route] | changes)
    assert answer.status_code == 400
    assert named in answer.json()["error"]["message"]


ODD = [None, True, -1, 10**30, 1e308, float("nan"), "", "\ud800", "\0", [], [[]], [None], [1, "a"]]
ODD += [{}, [{}], [{"role": "user", "content": [5]}], [[[1]]], [True], [{"text": 1}]]
FIELDS = {
    "embeddings": ["model", "input", "encoding_format", "dimensions"],
    "rerank": ["query", "documents", "top_n"],
    "completions": ["prompt", "max_tokens", "temperature", "top_p", "seed", "stop", "n"],
    "chat/completions": ["messages", "stream_options", "\ud800"],
}


@pytest.mark.parametrize("route", VALID)
async def test_no_odd_value_is_a_server_error(served, route):
    bodies = [b"", b"{", b"\xff", b"[]", b"[" * 100_000, b"9" * 10_000]
    bodies += [json.dumps(VALID[route] | {name: odd}) for name in FIELDS[route] for odd in ODD]
    for body in bodies:
        answer = await served.client.post(f"/v1/{route}", content=body)
        assert answer.status_code in (200, 400, 404), body[:100]
        if answer.status_code != 200:
            assert list(answer.json()["error"]) == ["message", "type", "param", "code"]


async def test_a_wrong_route_is_answered_in_the_shape_of_its_protocol(served):
    assert "message" in (await served.client.get("/v1/files")).json()["error"]
    assert (await served.client.get("/v1/embeddings")).status_code == 405
    assert "/v2/logging" in (await served.client.get("/v2/logging")).json()["error"]
