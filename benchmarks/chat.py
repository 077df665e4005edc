"""python -m benchmarks.chat [PART ...] [--model NAME] [--weights int4] [--tokens N]

What the prefix cache, prompt lookup and a schema gain or cost, each as a ratio to the same
generator without it. The two sides take turns, and each figure is the best of its trials.
"""

import argparse
import asyncio
import secrets
import time
from pydoc_data.topics import topics
from unittest import mock

from timelane.text import Generator, cache

PROSE = " ".join(topics["execmodel"].split())
STORY = "Write a long story about a lighthouse keeper."
SCHEMA = {"type": "object", "properties": {"story": {"type": "string", "minLength": 2000}}}


def chat(question, system="You are a helpful assistant."):
    return [{"role": "system", "content": system}, {"role": "user", "content": question}]


async def timed(generator, prompt, tokens, **options):
    """The seconds to the first token, the tokens a second after it, and the text."""
    started, stream = time.perf_counter(), generator.stream(prompt, tokens, **options)
    text = "".join([piece async for piece in stream])
    rate = (stream.completion_tokens - 1) / (time.perf_counter() - stream.first_token_at)
    return stream.first_token_at - started, rate, text


async def prefix(generator, options):
    """A new question after a system prompt of about 1,000 tokens."""
    cold, warm = [], []
    for _ in range(options.trials):
        salt = secrets.token_hex()
        for seconds, question in (cold, "What is a block?"), (warm, "When is a name local?"):
            prompt = chat(question, PROSE[:4600])
            seconds.append((await timed(generator, prompt, 1, cache_salt=salt))[0])
    print(f"first token: {min(cold):.3f} s, then {min(warm):.3f} s: {min(cold) / min(warm):.1f}x")


async def lookup(generator, options):
    rewrite = f"Repeat this text exactly, but write 'routine' for 'function':\n\n{PROSE[45:900]}"
    for name, question in ("rewriting", rewrite), ("free writing", STORY):
        plain, guessed = [], []
        for _ in range(options.trials):
            with mock.patch.object(cache.Guesser, "guess", lambda self, ids: ids[:0]):
                plain.append((await timed(generator, chat(question), options.tokens))[1:])
            guessed.append((await timed(generator, chat(question), options.tokens))[1:])
        assert len({text for _, text in plain + guessed}) == 1, "the texts differ"
        report(name, max(guessed)[0], max(plain)[0])


async def schema(generator, options):
    free, bound, required = [], [], SCHEMA | {"required": ["story"]}
    with mock.patch.object(cache, "MAX_STREAMS_TO_GUESS", 0):
        for _ in range(options.trials):
            for rates, given in (free, None), (bound, required):
                result = await timed(generator, chat(STORY), options.tokens, json_schema=given)
                rates.append(result[1])
    report("with a schema", max(bound), max(free))


def report(name, rate, plain):
    print(f"{name}: {rate:.1f} tokens/s, against {plain:.1f}: {rate / plain:.2f}x", flush=True)


PARTS = {"prefix": prefix, "lookup": lookup, "schema": schema}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--weights", default="int4", choices=["int4", "int8", "float"])
    parser.add_argument("--tokens", type=int, default=160)
    parser.add_argument("--trials", type=int, default=3)
    options = parser.parse_args()
    weights = None if options.weights == "float" else options.weights
    generator = Generator(options.model, "model.safetensors", weights=weights)
    for name in options.parts or PARTS:
        asyncio.run(PARTS[name](generator, options))


if __name__ == "__main__":
    main()
