"""The GPU's memory: a few large buffers, of which tensors get pieces.

WebGPU has no pointers, and a dispatch binds only some buffers. It can serve many calls because
their tensors lie in the same ones.
"""

from __future__ import annotations

import bisect
import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from ...errors import OutOfMemory
from ...scheduler.ir.program import Array

CHUNK_BYTES = 256 << 20
ALIGNMENT = 256
"""Of pieces, and of a window: the part of a buffer that is bound, if all of it cannot be."""


class GpuMemory:
    """An allocation. It gets its place only when a command needs it, so making one is free."""

    __slots__ = ("nbytes", "contents", "chunk", "offset", "error", "__weakref__")

    def __init__(self, nbytes: int, contents: Array | None = None) -> None:
        self.nbytes = nbytes
        self.contents = contents
        """An array that is still to be uploaded."""
        self.chunk: Chunk | None = None
        self.offset = 0
        self.error: BaseException | None = None
        """Why a write to it has failed, which any later use of it then does too."""


class Chunk:
    def __init__(self, buffer: Any, number: int, is_for_weights: bool) -> None:
        self.buffer, self.number, self.is_for_weights = buffer, number, is_for_weights
        self.gaps = [(0, buffer.size)]
        """The start and the stop of each, in order."""

    @property
    def is_empty(self) -> bool:
        return self.gaps == [(0, self.buffer.size)]

    def take(self, nbytes: int) -> int | None:
        for position, (start, stop) in enumerate(self.gaps):
            if stop - start >= nbytes:
                self.gaps[position : position + 1] = [(start + nbytes, stop)][
                    : stop - start > nbytes
                ]
                return start
        return None

    def give(self, start: int, stop: int) -> None:
        first = last = bisect.bisect(self.gaps, (start, stop))
        if first and self.gaps[first - 1][1] == start:
            first, start = first - 1, self.gaps[first - 1][0]
        if last < len(self.gaps) and self.gaps[last][0] == stop:
            last, stop = last + 1, self.gaps[last][1]
        self.gaps[first:last] = [(start, stop)]


class Heap:
    """Weights have chunks of their own, so that they do not scatter the tensors of calls."""

    def __init__(self, create: Callable[[int], Any], max_binding: int, max_buffer: int) -> None:
        self.chunks: dict[int, Chunk] = {}
        """By number. That of one which is too large to be bound whole is odd."""
        self._create, self._max_binding, self._max_buffer = create, max_binding, max_buffer
        self._chunk_bytes = min(max_binding, CHUNK_BYTES)
        self._lock = threading.Lock()
        self._numbers = itertools.count(0, 2)
        self._pieces: dict[weakref.ref[GpuMemory], tuple[Chunk, int, int]] = {}
        self._dropped: deque[weakref.ref[GpuMemory]] = deque()

    def place(self, memory: GpuMemory, is_weight: bool = False) -> Chunk:
        nbytes = max(memory.nbytes, 1) + -max(memory.nbytes, 1) % ALIGNMENT
        with self._lock:
            self._collect(keeps_spares=True)
            for chunk in self.chunks.values():
                if chunk.is_for_weights == is_weight and (start := chunk.take(nbytes)) is not None:
                    break
            else:
                chunk, start = self._grow(nbytes, is_weight), 0
                chunk.take(nbytes)
            # The callback is no Python function, so Ctrl-C cannot be lost in it.
            self._pieces[weakref.ref(memory, self._dropped.append)] = chunk, start, start + nbytes
            memory.chunk, memory.offset = chunk, start
        return chunk

    def _grow(self, nbytes: int, is_weight: bool) -> Chunk:
        if nbytes > self._max_buffer:
            raise OutOfMemory(
                f"{nbytes} bytes were asked for at once, but the largest buffer that this adapter "
                f"allows has {self._max_buffer}"
            )
        try:
            buffer = self._create(max(nbytes, self._chunk_bytes))
        except OutOfMemory:
            self._collect(keeps_spares=False)
            buffer = self._create(nbytes)
        number = next(self._numbers) + (buffer.size > self._max_binding)
        self.chunks[number] = Chunk(buffer, number, is_weight)
        return self.chunks[number]

    def trim(self, keeps_spares: bool) -> None:
        """Give back the empty chunks, except perhaps one of each kind."""
        with self._lock:
            self._collect(keeps_spares)

    def _collect(self, keeps_spares: bool) -> None:
        if keeps_spares and not self._dropped:
            return
        while self._dropped:
            chunk, start, stop = self._pieces.pop(self._dropped.popleft())
            chunk.give(start, stop)
        wanted = {False, True} if keeps_spares else set()
        for chunk in [each for each in self.chunks.values() if each.is_empty]:
            if chunk.is_for_weights in wanted and chunk.buffer.size == self._chunk_bytes:
                wanted.remove(chunk.is_for_weights)
            else:
                self.chunks.pop(chunk.number).buffer.destroy()
