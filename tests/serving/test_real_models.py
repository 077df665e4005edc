"""`timelane serve` with three real models, driven by the official clients."""

import asyncio
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import tritonclient.http.aio as triton
from scipy.special import expit

from helpers.models import tokens
from helpers.servers import serve_command
from helpers.text_models import ANSWERS, MINILM, cross_encoder, smollm2

pytestmark = pytest.mark.timeout(400)


@pytest.mark.posix
def test_the_answers_are_those_of_the_models_own_libraries(tmp_path, minilm_path, minilm):
    """One test, so that the models load once however the tests are shared among workers."""
    models = f"hf:{MINILM}", cross_encoder(tmp_path / "rank"), f"chat={smollm2(tmp_path / 'lm')}"
    with (
        serve_command(*models, "--api-key", "secret", "--truncate") as (child, url),
        openai.OpenAI(base_url=f"{url}/v1", api_key="secret", max_retries=0) as client,
    ):
        assert [model.id for model in client.models.list()] == [MINILM, "rank", "chat"]
        check_embeddings(client)
        check_scores(client)
        with ThreadPoolExecutor() as pool:
            list(pool.map(check_chat, [client] * 3, ANSWERS["chats"]))
        asyncio.run(check_tensors(url, minilm))
        child.send_signal(signal.SIGTERM)
        assert (child.wait(60), child.stderr.read()) == (0, "")


def check_embeddings(client):
    answer = client.embeddings.create(model=MINILM, input=ANSWERS["texts"])
    vectors = [each.embedding for each in answer.data]
    np.testing.assert_allclose(vectors, ANSWERS["vectors"], atol=1e-5)
    assert answer.usage.prompt_tokens == ANSWERS["token_count"]


def check_scores(client):
    body = {"model": "rank", "query": ANSWERS["query"], "documents": ANSWERS["documents"]}
    results = client.post("/rerank", body=body, cast_to=object)["results"]
    scores = {each["index"]: each["relevance_score"] for each in results}
    assert scores == pytest.approx(dict(enumerate(expit(ANSWERS["scores"]))), rel=1e-3)
    assert list(scores) == list(np.argsort(ANSWERS["scores"])[::-1])


def check_chat(client, chat):
    options = {"model": "chat", "temperature": 0, "max_tokens": ANSWERS["max_tokens"]}
    answer = client.chat.completions.create(messages=chat["messages"], **options)
    (choice,) = answer.choices
    assert (choice.message.content, choice.finish_reason) == (chat["text"], chat["finish_reason"])
    assert answer.usage.prompt_tokens == chat["prompt_tokens"]
    assert answer.usage.completion_tokens == chat["completion_tokens"]
    chunks = client.chat.completions.create(messages=chat["messages"], stream=True, **options)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == chat["text"]


async def check_tensors(url, module):
    """The blocking client leaves a thread of gevent's, which can crash free-threaded Python."""
    feed = tokens(2, 9)
    inputs = [
        triton.InferInput(n, x.shape, "INT64").set_data_from_numpy(x) for n, x in feed.items()
    ]
    async with triton.InferenceServerClient(url.removeprefix("http://")) as client:
        assert await client.is_server_live() and await client.is_server_ready()
        result = await client.infer(MINILM, inputs, headers={"Authorization": "Bearer secret"})
    np.testing.assert_array_equal(result.as_numpy("last_hidden_state"), module(feed))
