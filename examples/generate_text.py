"""Continue many prompts at once with distilgpt2, showing each text as it grows.

    python examples/generate_text.py "The meaning of life is" "My cat" --tokens 40

Each stream is an ordinary loop around `await`. The streams' steps run in lock-step, so the
weights are read once for all of them. `gpt2.py` has each stream carry its own cache.
"""

import argparse
import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence

import numpy as np
from gpt2 import END_OF_TEXT, REPOSITORY, load_gpt2
from huggingface_hub import hf_hub_download
from rich.console import Group
from rich.live import Live
from rich.text import Text
from tokenizers import Tokenizer

import timelane as tl

CONTEXT = 1024
PROMPTS = [
    "The lighthouse keeper opened the door and",
    "To make a good soup, you first",
    "Scientists were surprised to find that",
    "The last train of the night",
]


async def generate(
    model: tl.Module, prompt: Sequence[int], count: int, choose: Callable = np.argmax
) -> AsyncIterator[int]:
    """Up to `count` tokens that follow `prompt`. Only the newest one goes to the device."""
    stream = model.instance()
    try:
        for _ in range(count):
            token = int(choose(await stream.invoke(np.array(prompt, "int64"))))
            if token == END_OF_TEXT:
                return
            yield token
            prompt = [token]
    finally:
        stream.close()


def sampler(temperature: float, seed: int, top: int = 40) -> Callable:
    """Draws one of the `top` likeliest tokens, or at a temperature of 0, the likeliest."""
    random = np.random.default_rng(seed)

    def choose(logits):
        best = np.argpartition(logits, -top)[-top:]
        return best[np.argmax(logits[best] + temperature * random.gumbel(size=top))]

    return choose


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--tokens", type=int, default=40, help="how many to add to each prompt")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 is greedy")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.tokens < 1 or not options.temperature >= 0 or options.seed < 0:
        parser.error("--tokens must be at least 1, and --temperature and --seed at least 0")

    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    prompts = [tokenizer.encode(text).ids or [END_OF_TEXT] for text in options.prompts]
    context = max(map(len, prompts)) + options.tokens
    if context > CONTEXT:
        parser.error(f"a prompt and --tokens come to {context} tokens; the limit is {CONTEXT}")
    model = await asyncio.to_thread(load_gpt2)
    texts = [Text.assemble((text, "bold"), end="\n\n") for text in options.prompts]

    async def write(number: int) -> int:
        choose = sampler(options.temperature, options.seed + number)
        decoder, written = tokenizer.decode_stream(prompts[number]), 0
        async for token in generate(model, prompts[number], options.tokens, choose):
            texts[number].append((decoder.step(token) or "").replace("\n", " "))
            written += 1
        return written

    started = time.perf_counter()
    with Live(Group(*texts), refresh_per_second=10):
        total = sum(await asyncio.gather(*map(write, range(len(prompts)))))
    rate = total / (time.perf_counter() - started)
    print(f"{total} tokens in {len(prompts)} streams, {rate:.0f} a second")


if __name__ == "__main__":
    asyncio.run(main())
