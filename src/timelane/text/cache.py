"""One stream's keys and values, which may be forked from others, paused, and run ahead."""

import threading
from collections import deque
from typing import Any

import numpy as np

from .. import OutOfMemory
from .decoder import PROMPT_CHUNK, Decoder
from .lookup import Guesser
from .scheduler import Entry, Scheduler, scheduler_of
from .tokens import Array

MAX_STREAMS_TO_GUESS = 2
"""With more, their batch already fills the rows that a step computes cheaply."""


class PrefixCache:
    """Owns the texts that one generator has finished, until their scheduler evicts them."""

    def __init__(self) -> None:
        self.identity = object()
        self._lock, self._entries = threading.Lock(), dict[Entry, Scheduler]()

    def add(self, entry: Entry, scheduler: Scheduler) -> None:
        with self._lock:
            entries = (self._entries | {entry: scheduler}).items()
            self._entries = {each: its for each, its in entries if each.state == "cached"}

    def clear(self) -> None:
        with self._lock:
            entries, self._entries = self._entries, {}
        for entry, scheduler in entries.items():
            scheduler.evict(entry)

    def __reduce__(self) -> tuple[Any, ...]:
        return PrefixCache, ()


class Cache:
    """The keys and values of one text. Texts with different `salt`s share none."""

    def __init__(self, decoder: Decoder, prefixes: PrefixCache, salt: str | None) -> None:
        self._decoder, self._prefixes, self._salt = decoder, prefixes, salt
        self._scheduler = scheduler_of(decoder.module.device)
        self._entry = Entry(None, decoder.token_bytes)
        self._guesser = Guesser() if decoder.is_reusable and decoder.gives_many_rows else None
        self._ahead = deque[tuple[int, Array]]()
        """Guessed tokens, each with the logits that follow it."""
        self.reused = 0
        """How many tokens of the last step's text another stream computed."""

    async def logits_after(self, ids: Array, room: int) -> Array:
        """`ids` are those of the last call and one more. At most `room` others will follow."""
        guesses = self._guesser.guess(ids) if self._guesser else ids[:0]
        if self._ahead:
            token, logits = self._ahead.popleft()
            if token == ids[-1]:
                return logits
        if (switch := self._decoder.switch) is not None:
            if len(ids) > switch:
                await self._decoder.check_long_angles(switch)
            else:
                room = min(room, switch - len(ids))
        if len(guesses) and self._scheduler.admitted_count() > MAX_STREAMS_TO_GUESS:
            room = 0
        rows = await self._run(ids, guesses[:room])
        self._ahead = deque(zip(guesses.tolist(), rows[1:], strict=False))
        return np.asarray(rows[0])

    def close(self) -> None:
        self._ahead.clear()
        self._scheduler.finish(self._entry, self._decoder.is_reusable)
        self._prefixes.add(self._entry, self._scheduler)

    async def _run(self, ids: Array, guesses: Array) -> Array:
        """The logits after `ids`, and after each guess unless memory is short."""
        wanted = np.concatenate([ids, guesses]) if len(guesses) else ids
        try:
            return await self._read(wanted, 1 + len(guesses))
        except OutOfMemory:
            if not len(guesses):
                raise
        self._guesser = None
        return await self._read(ids, 1)

    async def _read(self, ids: Array, rows: int) -> Array:
        """The last `rows` rows of logits."""
        decoder, scheduler, entry = self._decoder, self._scheduler, self._entry
        # Past LongRoPE's switch, every key must come from a call that ends past it.
        switch = decoder.switch
        first_end = switch + 1 if switch is not None and len(ids) > switch else 0
        chunk, reuses = PROMPT_CHUNK, decoder.is_reusable
        with scheduler.step(entry, ids, (self._prefixes.identity, self._salt, first_end)):
            while True:
                instance = await scheduler.instance_for(entry, decoder.module, rows, reuses)
                start, releases, self.reused = len(entry.ids), scheduler.releases, entry.forked
                end = max(start + chunk, first_end)
                is_last = end > len(ids) - rows
                end = len(ids) if is_last else end
                try:
                    kept = slice(-rows if is_last else -1, None)
                    logits = await decoder.extend(instance, start, ids[start:end], kept)
                except OutOfMemory:
                    if rows > 1:
                        raise
                    if await scheduler.make_room(entry, releases):
                        continue
                    # It is alone, and may still fit if it is read in another way.
                    if (chunk := min(chunk, end - start) // 2) > 0:
                        continue
                    if not entry.has_branched:
                        raise
                    chunk, reuses = PROMPT_CHUNK, False
                    scheduler.start_afresh(entry)
                    continue
                scheduler.extended(entry, end)
                if is_last:
                    return logits
