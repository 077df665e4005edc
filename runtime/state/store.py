"""The committed state of one instance."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from ...kernels.backend import Backend
from ...queues.memory.allocator import Memory
from ...queues.memory.budget import Budget
from ...queues.timeline.critical_section import after_unlock, from_finalizer, requires_lock
from .caches import Cache
from .shares import Holdings, Share

MAX_STEADY = 32


class Layout(NamedTuple):
    """All about a store but its variables' memories. Most calls leave it as it is."""

    shares: tuple[Share | None, ...]
    """For each variable that is no cache. None means its first value, which is never written."""
    caches: tuple[Cache, ...] = ()

    def holdings(self) -> dict[Share, int]:
        held = {share: 0 for share in self.shares if share is not None}
        held.update(piece for cache in self.caches for piece in cache.pieces)
        return held


@requires_lock
class Store:
    """Only transactions and forks change it."""

    __slots__ = (
        *("backend", "memories", "layout", "holdings", "version", "steady"),
        *("_has_finalizer", "__weakref__"),
    )

    def __init__(self, backend: Backend, budget: Budget, first: Sequence[Memory]) -> None:
        self.backend = backend
        self.memories = first
        self.layout = Layout((None,) * len(first))
        self.holdings = Holdings(budget)
        self.version = 0
        """Rises whenever something reads the state or changes it."""
        self.steady: dict[object, Any] = {}
        """The plans of calls that need no copy and leave the layout as it is, by their inputs."""
        self._has_finalizer = False

    def set_layout(self, layout: Layout) -> None:
        """Safe to repeat."""
        held = layout.holdings()
        if held and not self._has_finalizer:
            release = partial(self.holdings.become, {})
            weakref.finalize(self, from_finalizer, release).atexit = False
            self._has_finalizer = True
        self.steady.clear()
        self.layout = layout
        self.holdings.become(held)

    def is_forked(self, variable: int) -> bool:
        """Whether this store is a fork, or shares the variable with one."""
        share = self.layout.shares[variable]
        return any(each.is_fork for each in (self.holdings, *(share.holders if share else ())))

    def remember(self, inputs: object, plan: object) -> None:
        if len(self.steady) >= MAX_STEADY:
            self.steady.clear()
        self.steady[inputs] = plan

    def fork_into(self, branch: Store, length: int | None) -> None:
        """Let `branch` share all of the state, with caches cut to `length`. Safe to repeat."""
        self.version += 1
        self.steady.clear()
        shares, caches = self.layout
        if length is not None:
            caches = tuple(cache.cut(length) for cache in caches)
        branch.memories = self.memories
        branch.set_layout(Layout(shares, caches))

    def free(self) -> None:
        """Safe to repeat."""
        self.version += 1
        after_unlock(partial(id, (self.memories, self.layout)))  # Unmapping them may take long.
        self.memories = ()
        self.set_layout(Layout(()))
