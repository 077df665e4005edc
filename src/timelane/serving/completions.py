"""Generates the choices of a completion or a chat, as one response or as events."""

import itertools
import secrets
import time
from collections.abc import Sequence
from typing import Any

from ..text.generator import Generator, Prompt, Stream
from ..text.tasks import concurrently
from ..text.tokens import TooLong
from .exchange import Exchange
from .pacing import pace
from .refusals import Refusal
from .replies import Reply, to_json
from .schemas import GenerationRequest
from .service import Served


class Completion:
    """The shapes of /v1/completions."""

    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    @staticmethod
    def whole(text: str) -> dict[str, Any]:
        return {"text": text}

    @staticmethod
    def chunk(text: str, is_first: bool) -> dict[str, Any]:
        return {"text": text}

    @staticmethod
    def message(content: dict[str, Any]) -> Any:
        """What is sent for a response or an event."""
        return content


class Generation(Completion):
    """The shapes of Text Generation Inference, with only the text of each token."""

    @staticmethod
    def message(content: dict[str, Any]) -> Any:
        text = content["choices"][0]["text"]
        if "usage" in content:
            return [{"generated_text": text}]
        return {"index": 0, "token": {"id": None, "logprob": None, "special": False, "text": text}}


class Chat(Completion):
    """The shapes of /v1/chat/completions."""

    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    @staticmethod
    def whole(text: str) -> dict[str, Any]:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    @staticmethod
    def chunk(text: str, is_first: bool) -> dict[str, Any]:
        return {"delta": {"role": "assistant", "content": text} if is_first else {"content": text}}


async def generate(
    exchange: Exchange,
    served: Served,
    generator: Generator,
    request: GenerationRequest,
    prompts: Sequence[Prompt],
    max_tokens: int,
    form: type[Completion],
) -> Reply | None:
    """`n` choices for each prompt, all at once."""
    limits, count = exchange.service.limits, len(prompts) * request.n
    if max_tokens > limits.max_tokens:
        message = f"max_tokens is {max_tokens}, but the limit is {limits.max_tokens}"
        raise Refusal(400, message, "max_tokens")
    if count > limits.max_streams:
        raise Refusal(400, f"that is {count} choices, but the limit is {limits.max_streams}", "n")
    served.streams.take(count, exchange.held)
    seeds = [None if request.seed is None else request.seed + n for n in range(request.n)]
    streams: list[Stream] = []
    head = {
        "id": f"{form.id_prefix}-{secrets.token_hex(12)}",
        "object": form.chunk_object if request.stream else form.whole_object,
        "created": int(time.time()),
        "model": served.name,
    }
    choices: dict[int, Any] = {}

    async def collect(index: int) -> None:
        text = "".join([piece async for piece in streams[index]])
        choices[index] = _choice(index, form.whole(text), streams[index].finish_reason)

    async def send(index: int) -> None:
        stream, is_first = streams[index], True
        async for piece in stream:
            await send_choice(_choice(index, form.chunk(piece, is_first), None))
            is_first = False
        await send_choice(_choice(index, form.chunk("", is_first), stream.finish_reason))

    async def send_choice(choice: dict[str, Any]) -> None:
        await exchange.send_event(to_json(form.message({**head, "choices": [choice]})))

    try:
        # Any prompt may yet be refused, so nothing is sent before all have been read.
        for prompt, seed in itertools.product(prompts, seeds):
            if streams:
                await pace()
            streams.append(await _started(generator, request, prompt, max_tokens, seed))
        await concurrently(send if request.stream else collect, range(count), count)
    finally:
        for stream in streams:
            await stream.aclose()
            if stream.first_token_at is not None:
                seconds = stream.first_token_at - exchange.started
                exchange.service.metrics.first_token_seconds(served.name).observe(seconds)
        read = sum(stream.prompt_tokens for stream in streams[:: request.n])
        written = sum(stream.completion_tokens for stream in streams)
        exchange.count_tokens("prompt", read)
        exchange.count_tokens("completion", written)
    usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    ending = {**head, "choices": [choices[index] for index in sorted(choices)], "usage": usage}
    if not request.stream:
        reply = exchange.new_reply()
        reply.add_json(form.message(ending))
        return reply
    if request.stream_options.include_usage:
        await exchange.send_event(to_json(ending))
    return None


async def _started(
    generator: Generator,
    request: GenerationRequest,
    prompt: Prompt,
    max_tokens: int,
    seed: int | None,
    truncate: bool = False,
) -> Stream:
    stream = generator.stream(
        prompt,
        max_tokens,
        request.temperature,
        request.top_p,
        seed,
        request.stop,
        top_k=request.top_k,
        min_p=request.min_p,
        repetition_penalty=request.repetition_penalty or request.repeat_penalty,
        truncate=truncate,
    )
    try:
        await stream.start()
    except BaseException as error:
        await stream.aclose()
        # A generator that is told to truncate also cuts a prompt that fits, to leave more room.
        if not (isinstance(error, TooLong) and request.truncate and not truncate):
            raise
        return await _started(generator, request, prompt, max_tokens, seed, truncate=True)
    return stream


def _choice(index: int, content: dict[str, Any], reason: str | None) -> dict[str, Any]:
    return {"index": index, **content, "logprobs": None, "finish_reason": reason}
