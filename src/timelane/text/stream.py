"""One text as it is generated."""

import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from .cache import Cache
from .detokenizer import Detokenizer
from .grammar import Constraint
from .sampling import Sampler, likeliest, log_softmax
from .tasks import ARITHMETIC
from .tokens import Array
from .tools import CallReader


class Logprob(NamedTuple):
    """A token's bytes, and the log of the probability that the model itself gave it."""

    token: bytes
    logprob: float
    top: tuple["Logprob", ...] = ()
    """The likeliest tokens in its place, best first."""


class Beginning(NamedTuple):
    """What a stream starts from."""

    ids: Array
    text: Detokenizer
    stop_ids: frozenset[int]
    max_tokens: int
    constraint: Constraint | None
    calls: CallReader | None
    tags: Mapping[int, str]
    """The special tokens that `calls` must see, though `text` leaves them out."""
    bytes_of: Callable[[int], bytes] | None
    """Only if logprobs are asked for."""


class Stream:
    """An async iterator of text, for one task at a time.

    Its keys and values go to the prefix cache when it ends, fails, is cancelled or is closed, and
    are freed if it is dropped. It is no async generator, because one that is dropped would keep
    them until the loop closed it.
    """

    def __init__(
        self,
        begin: Callable[[], Awaitable[Beginning]],
        cache: Cache,
        sampler: Sampler,
        top_logprobs: int,
    ) -> None:
        self._begin, self._sampler, self._top_logprobs = begin, sampler, top_logprobs
        self._cache: Cache | None = cache
        self.prompt_tokens = self.completion_tokens = 0
        self.cached_tokens = 0
        """Those of the prompt that it did not have to read."""
        self.first_token_at: float | None = None
        """By `time.perf_counter`."""
        self.finish_reason: Literal["stop", "length", "tool_calls"] | None = None
        self.logprobs: list[Logprob] = []
        self.tool_calls: list[dict[str, Any]] = []
        """In OpenAI's form, once the stream has ended."""

    async def start(self) -> None:
        """Tokenise and check the prompt, and compile any schema, if that is still to do."""
        if not self.prompt_tokens:
            self._setup = await self._begin()
            self._ids = self._setup.ids
            self.prompt_tokens = len(self._ids)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        try:
            while (cache := self._cache) is not None:
                await self.start()
                if piece := await self._step(cache):
                    return piece
        except GeneratorExit:
            self._cache = None  # The garbage collector may be running, so no lock can be taken.
            raise
        except BaseException:
            self._close()
            raise
        raise StopAsyncIteration

    async def aclose(self) -> None:
        self._close()

    async def _step(self, cache: Cache) -> str:
        setup, ids = self._setup, self._ids
        logits = await cache.logits_after(ids, setup.max_tokens - self.completion_tokens - 1)
        is_slow = bool(setup.constraint or setup.bytes_of) or self._sampler.is_slow(logits, ids)
        token, logprob = await ARITHMETIC.run(partial(self._choose, logits), is_slow)
        self._ids = np.append(ids, token)
        self.completion_tokens += 1
        if self.first_token_at is None:
            self.first_token_at, self.cached_tokens = time.perf_counter(), cache.reused
        if token in setup.stop_ids:
            return self._finish("", "stop")
        if logprob is not None:
            self.logprobs.append(logprob)
        piece = setup.text.add(token) + setup.tags.get(token, "")
        if setup.text.is_stopped or (setup.constraint and setup.constraint.is_complete):
            return self._finish(piece, "stop")
        if self.completion_tokens >= setup.max_tokens:
            return self._finish(piece, "length")
        return setup.calls.add(piece) if setup.calls else piece

    def _choose(self, logits: Array) -> tuple[int, Logprob | None]:
        constraint, bytes_of = self._setup.constraint, self._setup.bytes_of
        scores = log_softmax(logits) if bytes_of else logits
        allowed = constraint.allowed(len(logits)) if constraint else None
        token = self._sampler.choose(
            logits, self._ids, self.completion_tokens, self._setup.stop_ids, allowed
        )
        if constraint:
            constraint.advance(token)
        if bytes_of is None:
            return token, None
        best = likeliest(scores, self._top_logprobs)
        top = tuple(Logprob(bytes_of(each), float(scores[each])) for each in best)
        return token, Logprob(bytes_of(token), float(scores[token]), top)

    def _finish(self, piece: str, reason: Literal["stop", "length"]) -> str:
        piece += self._setup.text.flush()
        if (reader := self._setup.calls) is not None:
            piece = reader.add(piece) + reader.flush()
            self.tool_calls = reader.calls
        self.finish_reason = "tool_calls" if self.tool_calls and reason == "stop" else reason
        self._close()
        return piece

    def _close(self) -> None:
        if self._cache is not None:
            self._cache.close()
            self._cache = None
