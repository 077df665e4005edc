import json

import numpy as np
import openai
import pytest
from scipy.special import expit

from helpers.servers import serving
from helpers.text_models import SCRIPT, tiny_generator, tiny_reranker
from timelane.text import Generator, Reranker

# The client calls /v1/completions deprecated.
pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore:deprecated")]

HELLO = [{"role": "user", "content": "Hi"}]
TEXT_PART = {"type": "text", "text": "a"}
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


async def test_the_logprobs_of_a_completion(client):
    options = {"model": "write", "prompt": "0", "max_tokens": 2, "temperature": 0}
    logprobs = (await client.completions.create(**options, logprobs=0)).choices[0].logprobs
    assert (logprobs.tokens, logprobs.text_offset) == (["1", "2"], [0, 1])
    assert logprobs.token_logprobs == pytest.approx([-np.log1p(257 * np.exp(-8))] * 2, abs=1e-5)


async def test_a_seed_repeats_a_text_and_its_choices_differ(client):
    options = {"model": "write", "prompt": "0", "seed": -5, "temperature": 2, "n": 2}
    first, second = [(await client.completions.create(**options)).choices for _ in range(2)]
    assert first == second and first[0].text != first[1].text


@pytest.mark.parametrize(
    ("route", "changes", "named"),
    [
        ("chat/completions", {"tools": [{"type": "function"}]}, "tools"),
        ("chat/completions", {"response_format": {"type": "json_schema"}}, "response_format"),
        ("chat/completions", {"presence_penalty": 2.5, "stream": True}, "presence_penalty"),
        ("chat/completions", {"messages": [{"role": "cat", "content": "a"}]}, "messages.0.role"),
        ("chat/completions", {"messages": [{"content": [{"type": "image_url"}]}]}, "image_url"),
        ("chat/completions", {"max_tokens": 100}, "limit is 99"),
        ("completions", {"logprobs": 21}, "logprobs"),
        ("completions", {"logit_bias": {"a": 1}}, "logit_bias"),
        ("completions", {"typical_p": 0.5}, "typical_p"),
        ("completions", {"top_k": -2}, "top_k"),
        ("completions", {"prompt": ["?", [999]], "stream": True}, "999"),
        ("completions", {"prompt": [HELLO]}, "takes a chat"),
        ("completions", {"n": 5}, "limit is 4"),
        ("embeddings", {"dimensions": 9}, "dimensions"),
        ("embeddings", {"input": ["a"] * 9}, "limit is 8"),
        ("embeddings", {"input": "a" * 31}, "limit of 32 tokens"),
        ("embeddings", {"input": [[2**63]]}, "no token id"),
        ("embeddings", {"input": "a", "temperature": 0}, "temperature"),
        ("rerank", {"documents": ["a" * 31]}, "limit of 32 tokens"),
        ("rerank", {"max_chunks_per_doc": 2}, "max_chunks_per_doc"),
        ("completions", {"repetition_penalty": 0}, "repetition_penalty"),
        ("chat/completions", {"tools": [{}], "tool_choice": "auto"}, "tools"),
        ("chat/completions", {"messages": [{"content": [TEXT_PART | {"bold": 1}]}]}, "bold"),
        ("rerank", {"documents": ["a"] * 9}, "limit is 8"),
    ],
)
async def test_a_refusal_names_its_cause(served, route, changes, named):
    answer = await served.client.post(f"/v1/{route}", json=VALID[route] | changes)
    assert answer.status_code == 400
    assert named in answer.json()["error"]["message"]


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.0, "top_k": -1, "min_p": 0, "typical_p": 1, "stop": ""},
        {"tools": [{"type": "function"}], "tool_choice": "none", "service_tier": "flex"},
        {"functions": [{"name": "f"}], "function_call": "none", "made_up": None},
    ],
    ids=lambda options: next(iter(options)),
)
async def test_options_that_ask_for_nothing_change_nothing(served, options):
    body = {"messages": HELLO, "temperature": 0} | options
    answer = await served.client.post("/v1/chat/completions", json=body)
    assert answer.json()["choices"][0]["message"]["content"] == SCRIPT


@pytest.mark.parametrize(
    ("setting", "neutral"),
    [
        ({"temperature": 0}, {"temperature": 2}),
        ({"top_p": 0.01, "temperature": 2}, {"top_p": 1}),
        ({"top_k": 1, "temperature": 2}, {"top_k": -1}),
        ({"min_p": 0.9, "temperature": 2}, {"min_p": 0}),
    ],
    ids=str,
)
async def test_the_models_own_sampling_applies_unless_a_request_sets_it(tmp_path, setting, neutral):
    generator = Generator(tiny_generator(tmp_path, {"generation_config.json": setting}))
    async with serving({"write": generator}) as served:
        for options in ({}, neutral):
            body = {"prompt": "0", "max_tokens": 9, "seed": 0} | options
            answer = await served.client.post("/v1/completions", json=body)
            assert (answer.json()["choices"][0]["text"] == "123456789") == (not options)


@pytest.mark.parametrize("flag", [False, True])
@pytest.mark.parametrize("asked", [None, False, True])
async def test_a_text_is_cut_only_if_the_request_or_else_the_server_says(text_models, flag, asked):
    is_cut = flag if asked is None else asked
    async with serving(text_models, truncate=flag) as served:
        for route, text in ("embeddings", {"input": "a" * 99}), ("rerank", {"query": "a" * 99}):
            body = VALID[route] | text | {"truncate": asked}
            answer = (await served.client.post(f"/v1/{route}", json=body)).json()
            if is_cut:
                assert answer["usage"]["total_tokens"] == 32
            else:
                assert answer["error"]["code"] == "context_length_exceeded"


async def test_a_prompt_is_cut_only_if_it_is_too_long_and_its_request_says(tmp_path):
    folder = tiny_generator(tmp_path, {"config.json": {"max_position_embeddings": 32}})
    async with serving({"write": Generator(folder)}, truncate=True) as served:

        async def complete(length, **options):
            body = {"prompt": "0" * length, "max_tokens": 8} | options
            return (await served.client.post("/v1/completions", json=body)).json()

        assert (await complete(40))["error"]["code"] == "context_length_exceeded"
        assert (await complete(40, truncate=True))["usage"]["prompt_tokens"] == 24
        assert (await complete(30, truncate=True))["usage"]["prompt_tokens"] == 30


@pytest.mark.parametrize("ids", [[1, 2], [[1, 2]], ["a", [1]]], ids=str)
async def test_token_ids_are_refused_unless_the_server_takes_them(text_models, ids):
    async with serving(text_models) as served:
        for route, field in ("embeddings", "input"), ("completions", "prompt"):
            answer = await served.client.post(f"/v1/{route}", json={field: ids})
            error = answer.json()["error"]
            assert (answer.status_code, error["param"]) == (400, field)
            assert "check_embedding_ctx_length=False" in error["message"]
            assert "--token-ids" in error["message"]


async def test_relevance_is_from_0_to_1_for_a_model_that_gives_logits(tmp_path):
    config = {
        "architectures": ["TinyForSequenceClassification"],
        "max_position_embeddings": 32,
        "sentence_transformers": {"activation_fn": "torch.nn.Identity"},
    }
    reranker = Reranker(tiny_reranker(tmp_path, {"config.json": config}))
    async with serving({"rank": reranker}) as served:
        body = {"query": "q", "documents": ["a" * length for length in range(26)]}
        results = (await served.client.post("/v1/rerank", json=body)).json()["results"]
    logits = np.arange(26, 0, -1)
    assert [each["index"] for each in results] == list(logits - 1)
    assert [each["relevance_score"] for each in results] == pytest.approx(expit(logits))


ODD = [None, True, -1, 10**30, 1e308, float("nan"), "", "\ud800", "\0", [], [[]], [None], [1, "a"]]
ODD += [{}, [{}], [{"role": "user", "content": [5]}], [[[1]]], [True], [{"text": 1}]]
FIELDS = {
    "embeddings": ["model", "input", "encoding_format", "dimensions"],
    "rerank": ["query", "documents", "top_n"],
    "completions": [
        "prompt",
        "max_tokens",
        "temperature",
        "top_p",
        "seed",
        "stop",
        "n",
        "logprobs",
    ],
    "chat/completions": [
        "messages",
        "stream_options",
        "\ud800",
        "tools",
        "tool_choice",
        "logit_bias",
        "response_format",
        "chat_template_kwargs",
    ],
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
