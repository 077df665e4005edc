"""Embed some sentences with concurrent calls, and find those closest to a query.

python examples/semantic_search.py ["your query"]
"""

import asyncio
import sys
import time
import zlib

import numpy as np

import timelane as tl
from timelane.text import Embedder

MODEL = "Xenova/all-MiniLM-L6-v2"
QUERY = "How do I bake bread at home?"
SENTENCES = [
    "Knead the dough, let it rise for an hour, then put the loaf in a hot oven.",
    "A sourdough starter needs flour and water every day.",
    "Home bakers get a crisper crust on their bread with a pan of steam.",
    "The train to the coast leaves from platform four at noon.",
    "Interest rates were left unchanged for a third month.",
    "Our cat sleeps on the radiator all winter.",
    "The telescope found water vapour around a distant planet.",
    "She scored twice in the second half of the final.",
    "An event loop runs one task at a time and switches when it waits.",
    "Tomatoes want full sun and deep, regular watering.",
    "The violin section came in half a bar late.",
    "Change the bicycle's chain before it wears out the gears.",
]


class Trigrams:
    """For when there is no network: the sum of a random vector for each run of three letters."""

    def __init__(self) -> None:
        table = np.random.default_rng(0).standard_normal((8192, 384), "float32")

        def model(ids):
            total = tl.asarray(table)[ids].sum(axis=0)
            return total / np.sqrt(np.sum(total * total))

        self.module = tl.compile(model, tl.Spec("length", "int64"))

    async def embed(self, texts: list[str]) -> np.ndarray:
        def ids(text):
            return [zlib.crc32(text[at : at + 3].encode()) % 8192 for at in range(len(text))]

        return np.stack([await self.module.invoke(ids(f" {text.lower()}")) for text in texts])


async def main(query: str) -> None:
    try:
        embedder = await Embedder.load(MODEL)
    except tl.CompileError as error:
        print(error, file=sys.stderr)
        print("Using a small built-in model, which matches spelling only.", file=sys.stderr)
        embedder = Trigrams()

    # Each sentence is a call of its own. Calls that are ready together run as one batch.
    started = time.perf_counter()
    vectors = await embedder.embed(SENTENCES)
    elapsed = (time.perf_counter() - started) * 1000
    print(f"Embedded {len(SENTENCES)} sentences in {elapsed:.0f} ms.\n")

    scores = vectors @ (await embedder.embed([query]))[0]
    print(query)
    for index in np.argsort(-scores)[:3]:
        print(f"  {scores[index]:.2f}  {SENTENCES[index]}")


if __name__ == "__main__":
    asyncio.run(main(" ".join(sys.argv[1:]) or QUERY))
