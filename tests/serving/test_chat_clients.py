"""openai's and LangChain's helpers for schemas and tools, against a real server."""

from typing import Literal

import httpx
import openai
import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

from helpers.chats import CALLS, TEMPLATES, scripted
from helpers.servers import serving

pytestmark = pytest.mark.anyio

HELLO = [{"role": "user", "content": "What is the weather like?"}]


class Place(BaseModel, extra="forbid"):
    city: Literal["Oslo", "Köln"]


class Trip(BaseModel, extra="forbid"):
    start: Place
    is_booked: bool | None


class weather(Place):
    """Tells the weather."""


@pytest.fixture(scope="module")
async def url(tmp_path_factory):
    model = scripted(tmp_path_factory.mktemp("chat"), TEMPLATES["qwen"], CALLS["qwen"])
    async with serving({"chat": model}) as served:
        yield f"{served.url}/v1"


@pytest.fixture(scope="module")
async def chat(url):
    async with openai.AsyncOpenAI(base_url=url, api_key="-", max_retries=0) as client:
        yield client.chat.completions


@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # In the client, of its own message.
async def test_parse(chat):
    answer = await chat.parse(model="chat", messages=HELLO, response_format=Trip, n=3)
    assert [type(choice.message.parsed) for choice in answer.choices] == [Trip] * 3
    messages = [*HELLO, answer.choices[0].message, *HELLO]
    again = await chat.parse(model="chat", messages=messages, response_format=Place)
    assert isinstance(again.choices[0].message.parsed, Place)


@pytest.mark.parametrize("is_streamed", [False, True])
async def test_a_tool_loop(chat, is_streamed):
    async def ask(messages):
        tools = [openai.pydantic_function_tool(weather)]
        if not is_streamed:
            return (await chat.parse(model="chat", messages=messages, tools=tools)).choices[0]
        async with chat.stream(model="chat", messages=messages, tools=tools) as stream:
            return (await stream.get_final_completion()).choices[0]

    choice = await ask(HELLO)
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert call.function.parsed_arguments == weather(city="Oslo")
    result = {"role": "tool", "tool_call_id": call.id, "content": "-3"}
    assert (await ask([*HELLO, choice.message, result])).message.content == "Cold"


async def test_langchain(url):
    async with httpx.AsyncClient(trust_env=False) as client:
        model = ChatOpenAI(model="chat", base_url=url, api_key="-", http_async_client=client)
        for method in ("json_schema", "function_calling"):
            structured = model.with_structured_output(Trip, method=method)
            assert isinstance(await structured.ainvoke("Plan a trip"), Trip)
        bound, question = model.bind_tools([weather]), HumanMessage("Is it cold?")
        called = await bound.ainvoke([question])
        (call,) = called.tool_calls
        assert (call["name"], call["args"]) == ("weather", {"city": "Oslo"})
        result = ToolMessage("-3", tool_call_id=call["id"])
        assert (await bound.ainvoke([question, called, result])).content == "Cold"


async def test_usage_has_the_cached_tokens_of_the_same_salt(chat):
    found = []
    for salt in "aab":
        options = {"n": 2, "max_tokens": 1, "extra_body": {"cache_salt": salt}}
        usage = (await chat.create(model="chat", messages=HELLO, **options)).usage
        found.append(usage.prompt_tokens_details.cached_tokens)
    assert found == [0, usage.prompt_tokens - 1, 0]


async def test_logprobs_are_the_same_streamed_or_not(chat):
    options = {"model": "chat", "messages": HELLO, "logprobs": True, "top_logprobs": 2}
    (choice,) = (await chat.create(**options)).choices
    entries = choice.logprobs.content
    assert bytes(byte for each in entries for byte in each.bytes).decode() == choice.message.content
    assert {len(each.top_logprobs) for each in entries} == {2}
    chunks = [
        chunk.choices[0].logprobs async for chunk in await chat.create(**options, stream=True)
    ]
    assert [each for chunk in chunks if chunk for each in chunk.content] == entries
