"""What is inside a module: code that it shares, and its own state and unfinished calls."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from ...errors import DeviceClosed, InputError
from ...queues.loops.waiting import block_until_settled
from ...queues.timeline.base import Milestone, Timeline
from ...queues.timeline.critical_section import requires_lock, run_locked, schedule
from ...scheduler.ir.program import Array
from ..state.store import Store
from .compiled import Compiled
from .entry import Entry
from .ordering import Lines

redirects: list[Callable[[Instance], Instance]] = []
"""While `explore` runs, what gives the instance that takes a module's calls."""


class Instance:
    def __init__(self, compiled: Compiled, state: Mapping[str, Array] | None = None) -> None:
        """`state` takes the place of the initial values."""
        self.device = device = compiled.device
        self.device_state = device.device_state
        self.redirect: Callable[[Instance], Instance] | None = device.redirect
        self.saved = {**compiled.initial, **state} if state else compiled.initial
        """What it started with, by name."""
        first = compiled.upload(state) if state else compiled.first_memories
        self.store = Store(device.backend, device.device_state.budget, first)
        self.lines = Lines()
        self.calls: dict[Timeline, None] = {}
        """Those that have not retired, and the forks that wait for their turn."""
        self.fork_error: InputError | None = None
        """Set if it is a fork that could not be made."""
        self.drained: Milestone | None = None
        """Set once it is closed."""
        self._compiled: Compiled | None = compiled
        self.entries = compiled.entries_by_option

    @property
    def is_closed(self) -> bool:
        return self._compiled is None

    @property
    def compiled(self) -> Compiled:
        compiled = self._compiled
        if compiled is None:
            raise DeviceClosed("the module is closed")
        return compiled

    def entry(self, function: str | None) -> Entry:
        try:
            return self.entries[function]
        except (KeyError, TypeError):
            names = list(self.compiled.entries)
            raise InputError(f"function= must be one of {names}, but got {function!r}") from None

    def fork(self, length: int | None = None, is_charged: bool = True) -> Instance:
        """A branch with the state that the calls so far will leave, its caches cut to `length`."""
        compiled = self.compiled
        if length is not None:
            _check_can_cut(compiled)
        branch = Instance(compiled)
        branch.store.holdings.is_fork = is_charged
        run_locked(self._line_up_fork, branch, length)
        if branch.fork_error is not None:
            raise branch.fork_error
        return branch

    @requires_lock
    def _line_up_fork(self, branch: Instance, length: int | None) -> None:
        compiled = self.compiled
        place = self.lines.next_place(compiled.groups, None)

        def line_up() -> None:
            self.calls[place] = branch.calls[place] = None
            branch.lines.last.update(dict.fromkeys(compiled.groups, place))
            place.run_in_turn(share)

        def share() -> None:
            branch.fork_error, branch.saved = self.fork_error, self.saved
            try:
                if length is not None and compiled.carrier is not None:
                    branch.saved = compiled.carrier.cut_saved(self.store, self.saved, length)
                self.store.fork_into(branch.store, length)
            except InputError as error:
                branch.fork_error = error
            self.forget(place)
            branch.forget(place)

        schedule(line_up)

    def read_state(self) -> dict[str, Array]:
        """What the calls so far leave. Blocks until they are over, but holds up no later call."""
        compiled = self.compiled
        if not compiled.groups:
            return {}
        branch = self.fork(is_charged=False)
        try:
            points = tuple((place, 1) for place in run_locked(list, branch.calls))
            block_until_settled(points, None, "await asyncio.to_thread(...)")
            if branch.fork_error is not None:
                raise branch.fork_error
            store, values = branch.store, dict(branch.saved)
            download = store.backend.allocator.download
            for number, (name, like) in enumerate(compiled.state.items()):
                if store.layout.shares[number] is not None:
                    values[name] = np.array(
                        download(store.memories[number], like.shape, like.dtype)
                    )
            return values | ({} if compiled.carrier is None else compiled.carrier.read(store))
        finally:
            branch.close()

    def close(self) -> Milestone:
        self._compiled, self.entries = None, {}
        return run_locked(self._drain)

    @requires_lock
    def _drain(self) -> Milestone:
        schedule(self._free_if_idle)
        if self.drained is None:
            self.drained = Milestone("the end of a closed module's calls", self.calls)
        return self.drained

    @requires_lock
    def forget(self, call: Timeline) -> None:
        self.calls.pop(call, None)
        if self.drained is not None:
            schedule(self._free_if_idle)

    @requires_lock
    def _free_if_idle(self) -> None:
        if self.drained is not None and not self.calls:
            self.store.free()
            self.saved = {}
            self.drained.rise(1)


def _check_can_cut(compiled: Compiled) -> None:
    if any(entry.stored for entry in compiled.entries.values()):
        raise InputError("length= cannot cut back a `tl.State` that calls change")
    if compiled.carrier is None:
        raise InputError("length= cuts back a cache that grows, and this module carries none")
    compiled.carrier.check_can_cut()
