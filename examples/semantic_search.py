"""Embed some sentences with concurrent calls, and find those closest to a query.

python examples/semantic_search.py ["your query"]
"""

import asyncio
import sys
import time

import numpy as np
from encoder import load_encoder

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


async def main(query: str) -> None:
    encoder = await asyncio.to_thread(load_encoder)

    async def embed(text):
        return (await encoder.module.invoke(*encoder.tokenize([text])))[0]

    # One call a sentence, with no batching code: calls that are ready together run together.
    started = time.perf_counter()
    vectors = np.stack(await asyncio.gather(*map(embed, SENTENCES)))
    elapsed = (time.perf_counter() - started) * 1000
    print(f"Embedded {len(SENTENCES)} sentences with {encoder.name} in {elapsed:.0f} ms.\n")

    scores = vectors @ await embed(query)
    print(query)
    for index in np.argsort(-scores)[:3]:
        print(f"  {scores[index]:.2f}  {SENTENCES[index]}")


if __name__ == "__main__":
    asyncio.run(main(" ".join(sys.argv[1:]) or QUERY))
