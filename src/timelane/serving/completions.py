"""Generates the choices of a completion or a chat, as one response or as events."""

import itertools
import secrets
import time
from collections.abc import Sequence
from typing import Any

from ..text.generator import Generator, Prompt, Stream
from ..text.tasks import concurrently
from ..text.tokens import TooLong
from .answers import Completion
from .exchange import Exchange
from .pacing import pace
from .refusals import Refusal
from .replies import Reply, to_json
from .schemas import GenerationRequest
from .service import Served

MAX_LOGPROBS = 100_000
"""In a response that is not streamed, which is written in one call."""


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
    options = request.options()
    tops = options["logprobs"]
    if not (tops is None or request.stream) and count * max_tokens * (tops + 1) > MAX_LOGPROBS:
        message = f"that may be over {MAX_LOGPROBS} logprobs: lower max_tokens, or stream them"
        raise Refusal(400, message, "logprobs")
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
        stream, shapes = streams[index], form()
        text = "".join([piece async for piece in stream])
        logprobs = None if tops is None else shapes.logprobs(stream.logprobs)
        content = shapes.whole(text, stream.tool_calls)
        choices[index] = _choice(index, content, logprobs, stream.finish_reason)

    async def send(index: int) -> None:
        stream, shapes, is_first = streams[index], form(), True

        def new_logprobs() -> dict[str, Any] | None:
            entries, stream.logprobs = stream.logprobs, []
            return shapes.logprobs(entries) if entries else None

        async for piece in stream:
            content = shapes.chunk(piece, (), is_first)
            await send_choice(_choice(index, content, new_logprobs(), None))
            is_first = False
        content = shapes.chunk("", stream.tool_calls, is_first)
        await send_choice(_choice(index, content, new_logprobs(), stream.finish_reason))

    async def send_choice(choice: dict[str, Any]) -> None:
        await exchange.send_event(to_json(form.message({**head, "choices": [choice]})))

    try:
        # Any prompt may yet be refused, so nothing is sent before all have been read.
        for prompt, seed in itertools.product(prompts, seeds):
            if streams:
                await pace()
            streams.append(await _started(generator, request, options, prompt, max_tokens, seed))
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
    cached = sum(stream.cached_tokens for stream in streams[:: request.n])
    usage = {
        "prompt_tokens": read,
        "completion_tokens": written,
        "total_tokens": read + written,
        "prompt_tokens_details": {"cached_tokens": cached},
    }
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
    options: dict[str, Any],
    prompt: Prompt,
    max_tokens: int,
    seed: int | None,
    truncate: bool = False,
) -> Stream:
    stream = generator.stream(prompt, max_tokens, seed=seed, truncate=truncate, **options)
    try:
        await stream.start()
    except BaseException as error:
        await stream.aclose()
        # A generator that is told to truncate also cuts a prompt that fits, to leave more room.
        if not (isinstance(error, TooLong) and request.truncate and not truncate):
            raise
        return await _started(generator, request, options, prompt, max_tokens, seed, truncate=True)
    return stream


def _choice(
    index: int, content: dict[str, Any], logprobs: Any, reason: str | None
) -> dict[str, Any]:
    return {"index": index, **content, "logprobs": logprobs, "finish_reason": reason}
