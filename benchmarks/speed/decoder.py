"""The rows for distilgpt2: streams that each ask for one token after another."""

import asyncio
import time

import numpy as np

from examples.gpt2 import load_gpt2

from .contest import OURS, Result, Turn, close_to, hold
from .peers import EXPORTS, Batching, fused_for_transformers, iree_peer, onnxruntime_peers

LAYERS, HEADS, WIDTH, WORDS = 6, 12, 768, 50257
WEIGHTS = LAYERS * 12 * WIDTH**2 + WORDS * WIDTH
CACHES = [f"past_key_values.{n}.{part}" for n in range(LAYERS) for part in ("key", "value")]
STEPS = 24


def past_of(feed):
    return feed[CACHES[0]].shape[2]


def feed_of(tokens, caches):
    start = caches[0].shape[2]
    return {
        "input_ids": tokens[None],
        "attention_mask": np.ones((1, start + len(tokens)), np.int64),
        "position_ids": start + np.arange(len(tokens))[None],
        **dict(zip(CACHES, caches, strict=True)),
    }


def pad_left(feeds):
    longest = max(map(past_of, feeds))
    caches = np.zeros((len(CACHES), len(feeds), HEADS, longest, WIDTH // HEADS), np.float32)
    mask = np.zeros((len(feeds), longest + 1), np.int64)
    for row, feed in enumerate(feeds):
        start = longest - past_of(feed)
        mask[row, start:] = 1
        for cache, name in zip(caches, CACHES, strict=True):
            cache[row, :, start:] = feed[name][0]
    joined = {n: np.concatenate([feed[n] for feed in feeds]) for n in ("input_ids", "position_ids")}
    return joined | {"attention_mask": mask} | dict(zip(CACHES, caches, strict=True))


def unpad(feeds, outputs):
    logits, *caches = outputs
    return [
        [logits[row : row + 1], *(each[row : row + 1, :, -past_of(feed) - 1 :] for each in caches)]
        for row, feed in enumerate(feeds)
    ]


def with_cache_inputs(serve, read_prompt):
    """Opens streams on a peer, to which the caller passes the cache at every step."""

    async def open_stream(prompt):
        empty = np.zeros((1, HEADS, 0, WIDTH // HEADS), np.float32)
        caches = (await read_prompt(feed_of(prompt, [empty] * len(CACHES))))[1:]

        async def step(token):
            logits, *caches[:] = await serve(feed_of(token, caches))
            return logits[0, -1]

        return step

    return open_stream


def streaming(open_stream, texts):
    """Only the steps after the prompts are timed. Every contender is fed the same tokens."""

    async def finish(step, tokens):
        for token in tokens:
            logits = await step(token[None])
            logits.argmax()
        return logits

    async def turn():
        steps = [await open_stream(text[:-STEPS]) for text in texts]
        started = time.perf_counter()
        answers = await asyncio.gather(*map(finish, steps, (text[-STEPS:] for text in texts)))
        return Turn(time.perf_counter() - started, answers)

    return turn


async def decoding(rounds):
    model, path = load_gpt2(), EXPORTS / "distilgpt2.onnx"

    async def ours(prompt):
        stream = model.instance()
        await stream.invoke(prompt)
        return stream.invoke

    batching = Batching(past_of, pad_left, unpad, (8, 16))
    for streams, target in ((1, 1.0), (16, 2.0)):
        lengths = np.linspace(8, 128, streams, dtype=int) if streams > 1 else [64]
        texts = [np.random.default_rng(n).integers(0, WORDS, n + STEPS) for n in lengths]
        peers = onnxruntime_peers(path, batching if streams > 1 else None)
        if streams == 1:
            fused = fused_for_transformers(str(path), "gpt2", HEADS, WIDTH)
            peers |= onnxruntime_peers(fused, None, "onnxruntime (fused offline)")
            peers |= iree_peer(path, "distilgpt2")
        plain = next(iter(peers.values()))
        openers = {OURS: ours} | {n: with_cache_inputs(serve, plain) for n, serve in peers.items()}
        work = f"distilgpt2 decoding, {streams} stream{'s' * (streams > 1)}"
        result = Result(work, target, "tokens", streams * STEPS, {})
        result.operations, result.traffic = 2 * WEIGHTS * result.items, 4 * WEIGHTS * STEPS
        contenders = {name: streaming(opener, texts) for name, opener in openers.items()}
        yield await hold(result, contenders, close_to(2e-3), rounds)
