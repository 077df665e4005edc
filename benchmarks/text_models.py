"""python -m benchmarks.text_models [PART ...] [--exports FOLDER]

Models that load from their checkpoints: how they load, their speed beside their ONNX exports in
Timelane, and what quantising costs in perplexity.
"""

import argparse
import asyncio
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnxruntime
from huggingface_hub import snapshot_download

from timelane.text import Embedder, Generator, Reranker

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CHAT = "HuggingFaceTB/SmolLM2-{}-Instruct"
PROSE = " ".join(" ".join(topics[name] for name in ("execmodel", "import", "types")).split())
PROCESS = """
import asyncio, json, re, sys, time
import psutil
from timelane import text
kind = text.Generator if "Instruct" in sys.argv[1] else text.Embedder
before, started = psutil.Process().memory_info(), time.time()
model = kind(sys.argv[1])
if "Instruct" in sys.argv[1]:
    asyncio.run(anext(model.stream("Hello", 1)))
else:
    asyncio.run(model.embed(["Hello"]))
ended, after = time.time(), psutil.Process().memory_info()
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
held, mapped = after.rss - before.rss, after.shared - before.shared
print(json.dumps([started, ended, held, mapped, peak - after.rss]))
"""


def folder_of(name):
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


def loading(exports):
    """In a new process, up to the first answer. Memory is what it gains after its imports."""
    for name in (MINILM, CHAT.format("135M"), CHAT.format("1.7B")):
        file = folder_of(name) / "model.safetensors"
        reading = min(seconds_for(file.read_bytes) for _ in range(2))
        with tempfile.TemporaryDirectory() as cache:
            settings = os.environ | {"TIMELANE_CACHE": cache}
            settings.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
            for state in ("cold", "warm", "warm"):
                command, launched = [sys.executable, "-P", "-c", PROCESS, file.parent], time.time()
                started, ended, held, mapped, more = json.loads(
                    subprocess.check_output(command, env=settings)
                )
                print(
                    f"{name}, {state}: {ended - started:.2f} s after {started - launched:.2f} s of "
                    f"imports, {(ended - started) / reading:.2f}x reading the file; holds "
                    f"{held / file.stat().st_size:.2f}x its size, or "
                    f"{(held - mapped) / file.stat().st_size:.2f}x without mapped files; "
                    f"peak {more / 1e6:.0f} MB more"
                )


def seconds_for(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def race(title, models, work):
    """The first of `models` is the checkpoint. They take turns."""
    rounds = [[seconds_for(lambda m=m: asyncio.run(work(m))) for m in models] for _ in range(8)][1:]
    ratio = statistics.median(min(others) / ours for ours, *others in rounds)
    print(
        f"{title}: {1e3 * min(r[0] for r in rounds):.1f} ms, {ratio:.2f}x the best export's speed"
    )


async def write(generator, length, count, streams=1):
    """Nothing is shared, and no text repeats itself: prompt lookup would save that one steps."""

    async def one():
        stream = generator.stream(ids, count, presence_penalty=2, cache_salt=os.urandom(8).hex())
        assert [piece async for piece in stream] and stream.completion_tokens == count

    ids = generator._tokenizer.encode(PROSE[:4000], length, "right").ids[:length]
    await asyncio.gather(*(one() for _ in range(streams)))


def encoders(exports):
    short, long = [PROSE[n * 90 : n * 91 + 60] for n in range(64)], [PROSE[:800]] * 8
    pair = Embedder(folder_of(MINILM)), Embedder("Xenova/all-MiniLM-L6-v2")
    race("MiniLM, 1 short text x 32", pair, lambda m: one_by_one(m, short[:32]))
    race("MiniLM, 64 short texts", pair, lambda m: m.embed(short))
    race("MiniLM, 8 long texts", pair, lambda m: m.embed(long))
    pair = Reranker(folder_of(RERANKER)), Reranker(exports / "optimum")
    race("The reranker, 64 short texts", pair, lambda m: m.score("What is a block?", short))


async def one_by_one(embedder, texts):
    for text in texts:
        await embedder.embed([text])


def decoders(exports):
    for weights, names in [(None, ["smollm2", "smollm2_optimum"]), ("int4", ["smollm2_nbits"])]:
        models = [Generator(folder_of(CHAT.format("135M")), weights=weights)]
        models += [Generator(exports / name) for name in names]
        title = f"SmolLM2-135M, {weights or 'as stored'}"
        race(f"{title}, a prompt of 256", models, lambda m: write(m, 256, 1))
        race(f"{title}, 32 tokens", models, lambda m: write(m, 8, 32))
        race(f"{title}, 8 streams of 16", models, lambda m: write(m, 8, 16, 8))


def perplexity(exports):
    """On 16 pieces of Python's reference manual, of 256 tokens each."""
    folder = folder_of(CHAT.format("135M"))
    tokens = Generator(folder)._tokenizer.encode(PROSE, 4096, "right").ids[:4096].reshape(16, 256)

    def loss(logits, following):
        return np.logaddexp.reduce(logits.astype(np.float64)) - logits[following]

    async def ours(module):
        async def piece(ids):
            stream = module.instance()
            return [
                loss((await stream.invoke([[a]], [0]))[0, 0], b) for a, b in itertools.pairwise(ids)
            ]

        return np.exp(np.mean(await asyncio.gather(*map(piece, tokens))))

    exact = asyncio.run(ours(Generator(folder).module))
    print(f"As stored: {exact:.3f}")
    for weights in ("int8", "int4"):
        found = asyncio.run(ours(Generator(folder, weights=weights).module))
        print(f"{weights}: {found / exact - 1:+.2%}")
    session, losses = onnxruntime.InferenceSession(exports / "smollm2_nbits" / "model.onnx"), []
    empty = {
        e.name: np.zeros((1, 3, 0, 64), "f4") for e in session.get_inputs() if "past" in e.name
    }
    for ids in tokens[:, None]:
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), **empty}
        losses += map(loss, session.run(["logits"], feed)[0][0], ids[0, 1:])
    print(f"onnxruntime-genai's 4-bit export: {np.exp(np.mean(losses)) / exact - 1:+.2%}")


PARTS = {part.__name__: part for part in (loading, encoders, decoders, perplexity)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.split("\n\n")[1])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--exports", type=Path, default=Path("build/models"))
    options = parser.parse_args()
    for name in options.parts or PARTS:
        PARTS[name](options.exports)


if __name__ == "__main__":
    main()
