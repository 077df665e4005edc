"""python -m benchmarks.servers.conversations [--gguf FILE] [--primed] [--peer-options TEXT ...]

Clients hold chats with `timelane serve` in 4 bits, after one system prompt of about 1,000 tokens.
llama.cpp joins in if `llama-server` is on the path and `--gguf` names the same model in Q4_0, as
its convert_hf_to_gguf.py and llama-quantize make it. Each server is new, and the only one running.
"""

import argparse
import asyncio
import contextlib
import json
import shlex
import shutil
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np
from huggingface_hub import hf_hub_download

from ..speed.machine import CORES
from .client import Server, post

SYSTEM = "Answer from this manual. " + " ".join(topics["execmodel"].split())[:4700]
SENTENCES = [each for each in " ".join(topics["types"].split()).split(". ") if 60 < len(each) < 160]
SLOT_TOKENS = 2048


class Answer(NamedTuple):
    text: str
    first_token_seconds: float
    usage: dict


def our_server(model, *options):
    timelane = Path(sys.executable).with_name("timelane")
    return Server([timelane, "serve", f"chat=hf:{model}", "--weights", "int4", *options])


async def ask(server, messages, settings):
    request = {"model": "chat", "messages": messages, "stream": True, "temperature": 0}
    request |= {"stream_options": {"include_usage": True}} | settings
    started, first, pieces = time.perf_counter(), None, []
    reader, writer = await server.connect()
    with contextlib.closing(writer):
        writer.write(post("/v1/chat/completions", request))
        if b" 200 " not in (status := await reader.readline()):
            raise RuntimeError(f"{status}\n{server.log()}")
        while (line := await reader.readuntil()).strip() != b"data: [DONE]":
            if line.startswith(b"data: "):  # Both servers send each event as one chunk.
                event = json.loads(line[6:])
                if event["choices"] and (piece := event["choices"][0]["delta"].get("content")):
                    first = first or time.perf_counter()
                    pieces.append(piece)
    return Answer("".join(pieces), (first or time.perf_counter()) - started, event["usage"])


async def converse(server, questions, settings):
    messages, answers = [{"role": "system", "content": SYSTEM}], []
    for question in questions:
        messages.append({"role": "user", "content": question})
        answers.append(await ask(server, messages, settings))
        messages.append({"role": "assistant", "content": answers[-1].text})
    return answers


async def measure(name, server, options):
    """Gives the tokens a second."""
    config = json.loads(Path(hf_hub_download(options.model, "config.json")).read_text())
    # With its stop token banned, each server writes the same number of tokens.
    settings = {"max_tokens": options.tokens, "logit_bias": {config["eos_token_id"]: -100}}
    chosen = np.random.default_rng(0).choice(SENTENCES, (options.clients, options.turns), False)
    scripts = [[f"What does this mean? {sentence}." for sentence in row] for row in chosen]
    with server:
        await server.ready()
        await ask(server, [{"role": "user", "content": "Hello"}], settings | {"max_tokens": 4})
        if options.primed:
            short = settings | {"max_tokens": 4}
            await asyncio.gather(*(converse(server, ["Hello"], short) for _ in scripts))
        started = time.perf_counter()
        chats = await asyncio.gather(*(converse(server, script, settings) for script in scripts))
        seconds = time.perf_counter() - started
    answers = [answer for chat in chats for answer in chat]
    written = sum(each.usage["completion_tokens"] for each in answers)
    read = sum(
        each.usage["prompt_tokens"] - each.usage["prompt_tokens_details"]["cached_tokens"]
        for each in answers
    )
    median, late = np.percentile([each.first_token_seconds for each in answers], [50, 95])
    print(
        f"{name}: {written / seconds:.1f} tokens/s. First token in {median:.2f} s, and "
        f"{late:.2f} s at p95. It read {read} tokens and wrote {written} in {seconds:.1f} s",
        flush=True,
    )
    return written / seconds


async def race(options):
    ours = await measure("Timelane", our_server(options.model), options)
    if not (options.gguf and shutil.which("llama-server")):
        return
    peer = ["llama-server", "--model", options.gguf, "--offline", "--threads", CORES]
    peer += ["--parallel", options.clients, "--ctx-size", options.clients * SLOT_TOKENS]
    rates = [
        await measure(f"llama-server {more}".strip(), Server([*peer, *shlex.split(more)]), options)
        for more in options.peer_options
    ]
    print(f"{ours / max(rates):.2f}x the best of those")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--gguf", type=Path)
    parser.add_argument(
        "--peer-options",
        nargs="+",
        default=["", "--flash-attn off"],
        metavar="TEXT",
        help="llama-server runs once with each",
    )
    parser.add_argument(
        "--primed", action="store_true", help="first have each client send the system prompt"
    )
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--turns", type=int, default=6)
    parser.add_argument("--tokens", type=int, default=64, help="in each answer")
    asyncio.run(race(parser.parse_args()))


if __name__ == "__main__":
    main()
