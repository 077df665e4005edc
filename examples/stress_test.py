"""Finds a race in an embedding service, shrinks it, replays it, and passes once it is mended.

python examples/stress_test.py [failure.html]
"""

import asyncio
import re
import sys
from functools import partial

import numpy as np

import timelane as tl
from timelane.testing import explore

MODELS = {version: tl.compile(partial(np.multiply, version), tl.Spec(("n",))) for version in (1, 2)}


class Service:
    """Embeds texts, caches the vectors, and can change its model while it serves."""

    def __init__(self) -> None:
        self.model = MODELS[1]
        self.cache: dict[str, np.ndarray] = {}

    async def embed(self, text: str) -> np.ndarray:
        if text in self.cache:
            return self.cache[text]
        vector = await self.model.invoke([len(text)])
        self.cache[text] = vector
        return vector

    async def upgrade(self, version: int) -> None:
        # Warm it up first.
        await MODELS[version].invoke([0])
        self.model, self.cache = MODELS[version], {}


class MendedService(Service):
    async def embed(self, text: str) -> np.ndarray:
        # An upgrade may come during the call. The old model's vector must go to the old cache.
        model, cache = self.model, self.cache
        if text not in cache:
            cache[text] = await model.invoke([len(text)])
        return cache[text]


async def no_old_vector_outlives_an_upgrade(kind: type[Service]) -> None:
    service, texts = kind(), ["a", "bb", "ccc"]
    await asyncio.gather(*map(service.embed, texts), service.upgrade(2))
    for text in texts:
        assert await service.embed(text) == 2 * len(text), f"the vector of {text!r} is stale"


async def failure(kind: type[Service], seeds: int | list[int], page: str | None = None) -> str:
    try:
        await explore(lambda _: no_old_vector_outlives_an_upgrade(kind), seeds, trace=page)
    except AssertionError as error:
        return str(error)
    return ""


async def main(page: str | None = None) -> None:
    for _ in range(1000):
        await no_old_vector_outlives_an_upgrade(Service)
    print("Run plainly, the test passes 1000 times.\n")

    found = await failure(Service, 100, page)
    print(f"Explored, it {found}\n")

    seed = int(re.findall(r"seed (\d+)", found)[0])
    replayed = await failure(Service, [seed], page)
    print(f"Replaying seed {seed} gives {'the same' if replayed == found else 'another'} report.\n")

    print(f"Once it is mended, {await failure(MendedService, 100) or 'all 100 seeds pass.'}")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
