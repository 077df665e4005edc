"""The rows for MiniLM: many short queries, one caller, a corpus, and the quantised model."""

import asyncio
import functools
import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import timelane as tl
from timelane.text.tokenizer import from_json

from .contest import OURS, Race, Result, close_to, closed_loop, hold, hold_together, timed
from .machine import CORES
from .peers import PLAIN, Batching, fused_for_transformers, iree_peer, onnxruntime_peers, session
from .precisions import error_of

LAYERS, WIDTH, HEADS = 6, 384, 12
NAMES = ("input_ids", "attention_mask", "token_type_ids")
download = functools.partial(hf_hub_download, "Xenova/all-MiniLM-L6-v2")


def operations(length):
    """In the matmuls of one text: twelve squares of weights a layer, and attention."""
    return LAYERS * 2 * length * WIDTH * (12 * WIDTH + 2 * length)


def feed_of(ids):
    return dict(zip(NAMES, (ids, np.ones_like(ids), np.zeros_like(ids)), strict=True))


def queries(count):
    generator = np.random.default_rng(0)
    lengths = np.clip(np.rint(generator.lognormal(np.log(12), 0.6, count)), 4, 64).astype(int)
    return [feed_of(generator.integers(1000, 30000, (1, length))) for length in lengths]


def length_of(feed):
    return feed["input_ids"].shape[1]


def pad(feeds):
    merged = np.zeros((3, len(feeds), max(map(length_of, feeds))), np.int64)
    for row, feed in enumerate(feeds):
        merged[0, row, : length_of(feed)] = feed["input_ids"][0]
        merged[1, row, : length_of(feed)] = 1
    return dict(zip(NAMES, merged, strict=True))


def unpad(feeds, outputs):
    return [[outputs[0][row : row + 1, : length_of(feed)]] for row, feed in enumerate(feeds)]


BATCHING = Batching(length_of, pad, unpad, (4, 8, 16))


def fused(path):
    return fused_for_transformers(path, "bert", HEADS, WIDTH)


def peers_of(path, batching=None):
    return (
        onnxruntime_peers(path, batching)
        | onnxruntime_peers(fused(path), batching, "onnxruntime (fused offline)")
        | iree_peer(path, f"minilm-{Path(path).stem}")
    )


def same_hidden(ours, theirs):
    close_to(1e-4)(ours, theirs[0])


def similar_hidden(ours, theirs):
    """Quantised activations round differently, the more so in a padded batch."""
    ours, theirs = ours.mean(axis=(0, 1)), theirs[0].mean(axis=(0, 1))
    assert ours @ theirs / np.linalg.norm(ours) / np.linalg.norm(theirs) > 0.95


async def _many_callers(file, result, agree, rounds):
    path, requests = download(file), queries(result.items)
    serves = {OURS: tl.compile(path).invoke} | peers_of(path, BATCHING)
    for serve in serves.values():
        await asyncio.gather(*map(serve, requests[:16]))
    contenders = {name: closed_loop(serve, requests, 64) for name, serve in serves.items()}
    return await hold(result, contenders, agree, rounds, always=[PLAIN], warm=True)


async def many_callers(rounds):
    result = Result("MiniLM, 64 callers", 1.4, "queries", 256, {})
    result.operations = sum(operations(length_of(feed)) for feed in queries(result.items))
    yield await _many_callers("onnx/model.onnx", result, same_hidden, rounds)


async def quantised(rounds):
    result = Result("Quantised MiniLM, 64 callers", 1.0, "queries", 256, {})
    result.operations = sum(operations(length_of(feed)) for feed in queries(result.items))
    yield await _many_callers("onnx/model_quantized.onnx", result, similar_hidden, rounds)


async def one_caller(rounds):
    path = download("onnx/model.onnx")
    serves = {OURS: tl.compile(path).invoke} | peers_of(path)
    for batch, length, count in ((1, 16, 100), (1, 128, 25), (8, 128, 4), (1, 512, 5)):
        ids = np.random.default_rng(0).integers(1000, 30000, (count, batch, length))
        requests = list(map(feed_of, ids))
        result = Result(f"MiniLM, one caller, {batch}x{length}", 1.1, "calls", count, {})
        result.operations = count * batch * operations(length)
        contenders = {name: closed_loop(serve, requests, 1) for name, serve in serves.items()}
        yield await hold(result, contenders, same_hidden, 2 * rounds)


def load_tokenizer():
    """MiniLM's, with no padding, and cutting at 256 tokens."""
    spec = json.loads(Path(download("tokenizer.json")).read_bytes())
    spec["padding"], spec["truncation"]["max_length"] = None, 256
    return from_json(json.dumps(spec))


async def corpus(rounds):
    path, vocabulary = download("onnx/model.onnx"), download("tokenizer.json")
    tokenizer = load_tokenizer()
    words = [w for w in json.loads(Path(vocabulary).read_text())["model"]["vocab"] if w.isalpha()]
    generator = np.random.default_rng(0)
    counts = np.clip(generator.lognormal(np.log(20), 0.8, 2000), 2, 250).astype(int)
    texts = [" ".join(words[n] for n in generator.integers(1000, len(words), c)) for c in counts]

    def tokenize(text):
        return feed_of(np.array([tokenizer.encode(text).ids]))

    def pool(hidden):
        return hidden[0].mean(axis=0)

    async def ours(module):
        async with tl.pipeline(texts, tokenize, module, pool) as results:
            return [vector async for vector in results]

    def theirs(model, workers, size):
        """The usual script: tokenise all, sort the whole corpus by length, run padded batches."""
        chosen, threads = session(model, CORES // workers), ThreadPoolExecutor(workers)

        def run(feeds):
            return [pool(each[0]) for each in unpad(feeds, chosen.run(None, pad(feeds)))]

        def script():
            encodings = tokenizer.encode_batch(texts)
            feeds = [feed_of(np.array([each.ids])) for each in encodings]
            order = sorted(range(len(feeds)), key=lambda n: length_of(feeds[n]))
            batches = ([feeds[n] for n in order[s : s + size]] for s in range(0, len(order), size))
            vectors = [vector for batch in threads.map(run, batches) for vector in batch]
            return [vectors[n] for n in np.argsort(order)]

        return timed(lambda: asyncio.to_thread(script))

    high = f"{OURS}, high"
    contenders = {
        name: timed(partial(ours, tl.compile(path, precision=level)))
        for name, level in ((OURS, "highest"), (high, "high"))
    }
    for label, model in (("onnxruntime", path), ("onnxruntime (fused offline)", fused(path))):
        contenders[f"{label}, sorted batches of 16"] = theirs(model, 1, 16)
        contenders[f"{label}, sorted batches of 8 a core"] = theirs(model, CORES, 8)
    result = Result("MiniLM, 2,000 texts through a pipeline", 1.25, "texts", len(texts), {})
    result.operations = sum(operations(length_of(tokenize(text))) for text in texts)
    vectors = [np.array((await contenders[name]()).answers) for name in (high, OURS)]
    result.errors["high"] = error_of(*vectors)
    race = Race(result, contenders, {"high": [high]})
    await hold_together([race], close_to(1e-4), max(rounds // 2, 3))
    yield result
