"""Shares one device's memory among key-value caches: admission, preemption and eviction.

Estimates decide only who starts. The device's `OutOfMemory` decides who gives way: first the prefix
cache, least recently used first, and then the youngest stream, which reads its text again later.
"""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Awaitable, Callable, Hashable, Iterator
from typing import Literal, TypeVar

import anyio
import numpy as np

from .. import Device, Fence, Module, OutOfMemory, Semaphore
from .tokens import Array

T = TypeVar("T")

MIN_PREFIX = 16
"""Tokens. A shorter prefix is read in about the time of one step, so it is not worth a fork."""
MAX_CACHED = 128
"""Finished texts on one device. Each new prompt is compared with them all."""
CACHED_SHARE = 0.5
"""Of the memory limit, what finished texts leave free at rest for modules that cannot evict."""
ADMITTED_SHARE = 0.85
"""Of the memory limit, what admitted texts may need, and the most to which finished ones add. The
rest is for calls, and for growth."""
PATIENCE_SECONDS = 1.0
"""How long a stream that nobody reads may keep memory that another waits for."""

_NO_TOKENS = np.zeros(0, np.int64)


def common_length(first: Array, second: Array) -> int:
    count = min(len(first), len(second))
    differs = first[:count] != second[:count]
    return int(differs.argmax()) if differs.any() else count


class Entry:
    """The keys and values of one text. Only entries with equal `group`s share them."""

    def __init__(self, group: Hashable, token_bytes: int) -> None:
        self.group, self.token_bytes = group, token_bytes
        self.state: Literal["waiting", "admitted", "cached", "closed"] = "waiting"
        self.instance: Module | None = None
        self.ids = _NO_TOKENS
        """The tokens whose keys `instance` has."""
        self.wanted = _NO_TOKENS
        """The tokens that it is to have by the end of the step."""
        self.forked = 0
        """How many of `ids` another entry computed."""
        self.has_branched = False
        """Whether `instance` is a fork or has had one. That may cost it copies as it grows."""
        self.shared = 0
        """How many of `wanted` another admitted entry was to hold, when this one was admitted."""
        self.in_step = self.must_pause = False
        self.arrival = self.last_used = 0
        self.most_beside: int | None = None
        """After a pause, the most other streams beside which it starts again."""

    @property
    def need(self) -> int:
        return (len(self.wanted) - self.shared) * self.token_bytes

    def overlap(self, other: "Entry", ids: Array) -> int:
        """How many of `ids`, which are `other`'s, begin the text that this one wants."""
        is_match = other is not self and other.group == self.group
        return common_length(self.wanted, ids) if is_match else 0


class Scheduler:
    """For all the generators of one device. It is safe from any thread and event loop.

    It holds entries weakly, so a stream or a generator that is dropped frees its own. The instance
    of an entry that is in a step is closed only by that step.
    """

    def __init__(self, device: Device) -> None:
        self._device, self._limit = weakref.ref(device), device.stats().memory_limit
        self._lock = threading.Lock()
        self._entries = weakref.WeakSet[Entry]()
        self._clock = itertools.count(1)
        self._changed, self._changes = Semaphore(), 0
        self._closing: list[Fence] = []
        self.releases = 0
        """How many instances have been closed."""

    @contextlib.contextmanager
    def step(self, entry: Entry, wanted: Array, group: Hashable) -> Iterator[None]:
        """While `entry` is brought up to `wanted`."""
        if (least := len(wanted) * entry.token_bytes) > self._limit:
            raise OutOfMemory(
                f"the keys and values of {len(wanted)} tokens take {least} bytes, "
                f"but the device's memory_limit is {self._limit} bytes"
            )
        with self._lock:
            if group != entry.group:
                self._release(entry)
            if not entry.arrival:
                entry.arrival = next(self._clock)
                self._entries.add(entry)
            entry.wanted, entry.group, entry.in_step = wanted, group, True
        try:
            yield
        finally:
            # Not under the lock: the garbage collector may end a step that was abandoned.
            entry.in_step, entry.last_used = False, next(self._clock)

    async def instance_for(self, entry: Entry, module: Module, rows: int, reuses: bool) -> Module:
        """Wait for `entry`'s turn, and give it the longest prefix that leaves `rows` to compute."""

        def is_ready() -> bool:
            if entry.must_pause:
                self._pause(entry)
            if entry.state == "waiting" and not self._admit(entry, reuses):
                return False
            most = len(entry.wanted) - rows
            if (valid := min(common_length(entry.ids, entry.wanted), most)) < len(entry.ids):
                self._fork(entry, entry, valid)
            return not reuses or most - valid < MIN_PREFIX or self._reuse(entry, most)

        await self._until(is_ready)
        entry.instance = entry.instance or module.instance()
        return entry.instance

    def extended(self, entry: Entry, length: int) -> None:
        """A call has brought `entry` to this many of the tokens that it wants."""
        with self._lock:
            is_prompt = length - len(entry.ids) > 1
            entry.ids = entry.wanted[:length]
            if entry.must_pause:
                self._pause(entry)
            elif is_prompt:
                self._trim()
                self._notify()

    def admitted_count(self) -> int:
        with self._lock:
            return len(self._in_state("admitted"))

    async def make_room(self, entry: Entry | None, releases: int) -> bool:
        """Whether to try again a call that ran out of memory. It began at this many `releases`.

        A call that is for no `entry` only evicts.
        """
        with self._lock:
            if releases == self.releases and not self._closing and not self._free_some(entry):
                return False
        await self._until(lambda: releases != self.releases or not self._is_pausing(entry))
        for fence in list(self._closing):
            await fence
        with self._lock:
            self._forget_closed()
        return True

    def start_afresh(self, entry: Entry) -> None:
        """Have `entry` read its text again."""
        with self._lock:
            self._release(entry)

    def finish(self, entry: Entry, keeps: bool) -> None:
        """The stream is over. If it `keeps` its text, that joins the prefix cache."""
        with self._lock:
            entry.state, entry.wanted, entry.must_pause = "cached", entry.ids, False
            if not keeps or len(entry.ids) < MIN_PREFIX:
                self._evict(entry)
            for other in self._in_state("cached"):
                overlap = entry.overlap(other, other.ids)
                if overlap == len(other.ids) and other is not entry:
                    self._evict(other)
                elif overlap == len(entry.ids) > 0:
                    other.last_used = next(self._clock)
                    self._evict(entry)
                    break
            self._trim()
            self._notify()

    def evict(self, entry: Entry) -> None:
        with self._lock:
            self._evict(entry)

    async def _until(self, is_done: Callable[[], bool]) -> None:
        """`is_done` runs under the lock."""
        with self._lock:
            if is_done():
                return
        while True:
            began = next(self._clock)
            with anyio.move_on_after(PATIENCE_SECONDS):
                while True:
                    with self._lock:
                        if is_done():
                            return
                        next_change = self._changes + 1
                    await self._changed.wait(next_change)
            self._pause_unread(began)

    def _pause_unread(self, since: int) -> None:
        """The task that would read such a stream may be the one that waits."""
        with self._lock:
            if any(each.in_step for each in self._in_state("waiting")) or self._is_pausing(None):
                for entry in self._in_state("admitted"):
                    if not entry.in_step and entry.last_used < since:
                        self._pause(entry)

    # The rest run under the lock.

    def _in_state(self, state: str) -> list[Entry]:
        return [entry for entry in self._entries if entry.state == state]

    def _is_pausing(self, but: Entry | None) -> bool:
        if but is not None and but.must_pause:
            return False
        return any(entry.must_pause for entry in self._entries)

    def _admit(self, entry: Entry, reuses: bool) -> bool:
        waiting, admitted = self._in_state("waiting"), self._in_state("admitted")
        if any(other.in_step and other.arrival < entry.arrival for other in waiting):
            return False
        overlaps = (entry.overlap(other, other.wanted) for other in admitted if reuses)
        entry.shared = max(overlaps, default=0)
        if admitted:
            if entry.most_beside is not None and len(admitted) > entry.most_beside:
                return False
            if entry.need + sum(other.need for other in admitted) > ADMITTED_SHARE * self._limit:
                return False
        entry.state = "admitted"
        self._notify()
        return True

    def _reuse(self, entry: Entry, most: int) -> bool:
        """Fork the longest known prefix. False if an older stream is reading a longer one."""
        best, length = entry, len(entry.ids) + MIN_PREFIX - 1
        for other in self._entries:
            known = min(entry.overlap(other, other.ids), most)
            if other.state == "admitted" and other.in_step and other.arrival < entry.arrival:
                coming = min(entry.overlap(other, other.wanted), most)
                if coming - max(known, len(entry.ids)) >= MIN_PREFIX:
                    return False
            if known > length:
                best, length = other, known
        if best is not entry:
            if best.state == "cached":
                best.last_used = next(self._clock)
            forked = entry.forked + length - len(entry.ids)
            self._fork(entry, best, length)
            entry.forked = forked
        return True

    def _fork(self, entry: Entry, source: Entry, length: int) -> None:
        assert source.instance is not None
        instance, ids, forked = source.instance.fork(length), source.ids[:length], entry.forked
        self._release(entry)
        entry.instance, entry.ids, entry.forked = instance, ids, forked
        entry.has_branched = source.has_branched = True

    def _free_some(self, entry: Entry | None) -> bool:
        if cached := self._in_state("cached"):
            self._evict(min(cached, key=lambda each: each.last_used))
            return True
        admitted = self._in_state("admitted")
        if entry is None or len(admitted) < 2:
            return False
        youngest = max(admitted, key=lambda each: each.arrival)
        youngest.most_beside = len(admitted) - 2
        if youngest.in_step and youngest is not entry:
            youngest.must_pause = True
            self._notify()
        else:
            self._pause(youngest)
        return True

    def _trim(self) -> None:
        cached = sorted(self._in_state("cached"), key=lambda each: each.last_used)
        device, share = (
            self._device(),
            ADMITTED_SHARE if self._in_state("admitted") else CACHED_SHARE,
        )
        for count, entry in zip(range(len(cached), 0, -1), cached, strict=True):
            is_large = device is not None and device.stats().live_bytes > share * self._limit
            if count <= MAX_CACHED and not is_large:
                break
            self._evict(entry)

    def _pause(self, entry: Entry) -> None:
        entry.state, entry.must_pause = "waiting", False
        self._release(entry)
        self._notify()

    def _evict(self, entry: Entry) -> None:
        entry.state = "closed"
        self._release(entry)
        self._entries.discard(entry)

    def _release(self, entry: Entry) -> None:
        if entry.instance is not None:
            self._closing.append(entry.instance.close())
            self.releases += 1
            self._forget_closed()
        entry.instance, entry.ids, entry.forked, entry.has_branched = None, _NO_TOKENS, 0, False

    def _forget_closed(self) -> None:
        self._closing = [fence for fence in self._closing if not fence.reached]

    def _notify(self) -> None:
        self._changes += 1
        self._changed.signal(self._changes)


_schedulers = weakref.WeakKeyDictionary[Device, Scheduler]()


def scheduler_of(device: Device) -> Scheduler:
    return _schedulers.get(device) or _schedulers.setdefault(device, Scheduler(device))


async def evicting(device: Device, call: Callable[[], Awaitable[T]]) -> T:
    """Make a call, for which the device's prefix cache gives way."""
    scheduler = scheduler_of(device)
    while True:
        releases = scheduler.releases
        try:
            return await call()
        except OutOfMemory:
            if not await scheduler.make_room(None, releases):
                raise
