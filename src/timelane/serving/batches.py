"""Runs the texts of a request through an encoder, in turns with those of other requests."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..text.model import CALLS_AT_ONCE
from .pacing import loop_pacer, pace

T = TypeVar("T")

MAX_CALLS = 256
"""Of all batches for one model. Each is a task, and the loop may have to run them all in a turn."""
TEXTS_IN_A_PART = 256
"""After this many, a batch lets those that have waited go first."""
MAX_LONG_BATCHES = 8
"""Of more than one part, that hold their tokens at once. The garbage collector visits those."""
SECONDS_PER_CALL = 5e-5


class Batches:
    """Those of one model."""

    def __init__(self) -> None:
        self._calls, self._line = asyncio.Semaphore(MAX_CALLS), asyncio.Lock()
        self._long_batches = asyncio.Semaphore(MAX_LONG_BATCHES)

    def turn(self, count: int) -> contextlib.AbstractAsyncContextManager[None]:
        """For a batch of `count` texts to be tokenised and run in."""
        return self._long_batches if count > TEXTS_IN_A_PART else contextlib.nullcontext()

    async def run(
        self, encode: Callable[[Sequence[T]], Awaitable[NDArray[Any]]], texts: Sequence[T]
    ) -> NDArray[Any]:
        """The rows that `encode` gives for `texts`."""
        if len(texts) == 1:  # The limit on requests bounds these.
            return await encode(texts)
        rows = []
        for start in range(0, len(texts), TEXTS_IN_A_PART):
            part = texts[start : start + TEXTS_IN_A_PART]
            calls = min(len(part), CALLS_AT_ONCE)
            with contextlib.ExitStack() as held:
                async with self._line:  # Or several could each hold some of what they need.
                    for _ in range(calls):
                        await self._calls.acquire()
                        held.callback(self._calls.release)
                    await pace()
                loop_pacer().spend(calls * SECONDS_PER_CALL)
                rows.append(await encode(part))
        return np.concatenate(rows)
