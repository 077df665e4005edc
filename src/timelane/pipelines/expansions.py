"""The stage of `flat_map`: it takes the items of one window, and feeds the next."""

from __future__ import annotations

import math
from collections import deque
from functools import partial
from time import perf_counter_ns
from typing import Any, NamedTuple

from ..errors import ExecutionError
from ..support.nests import snapshot
from .digests import Incomparable, digest
from .items import Item
from .options import Stage
from .readers import Reader, Seat
from .run import Run
from .runners import Runner, may_retry, worker_processes
from .windows import Window
from .work import retry


class Expander(Runner):
    """An item keeps its place in its window until all that were cut from it have left theirs.

    In order, only the oldest item's values go on. Other workers read ahead, by a window in all.
    """

    def __init__(self, run: Run, window: Window, stage: Stage, output: Window) -> None:
        width = min(stage.workers or 1, window.size)
        super().__init__(run, window, run.meters.add(stage.name, width), run.ordered)
        self._stage, self._output, self._is_async = stage, output, stage.is_async
        self.fields = stage.fields
        self._function = worker_processes(run, stage).expand if stage.processes else stage.target
        name = self._meter.name
        names = [name] if width == 1 else [f"{name}, worker {n}" for n in range(width, 0, -1)]
        self._free_seats = [Seat(run.lanes(1, "stage"), each) for each in names]
        self._expansions: list[_Expansion] = []

    def pump(self) -> None:
        if self._run.stopped:
            return
        self._take_items()
        self._pass_values()
        self._pull_values()
        if self._window.has_ended and not self._expansions and self._has_seen_all():
            self._output.end(self._window.error)
        self.update_meter()

    def update_meter(self) -> None:
        workers = self._meter.workers
        paused = sum(not each.reader.is_pulling for each in self._expansions if each.reader)
        busy = workers - len(self._free_seats) - paused
        is_blocked = paused > 0 or (self._window.is_held_up and self._has_seen_all())
        self._meter.note(busy / workers, is_blocked and busy < workers)
        self._output.note_feeder(is_blocked and not busy)

    def _take_items(self) -> None:
        ready = self._line.ready
        while ready and self._free_seats:
            item = ready.popleft()
            if item.error is not None:
                self._expansions.append(expansion := _Expansion(self, item, False))
                expansion.add(None).fail_like(item)
            elif item.skips:
                self._window.discard(item)
            elif item.index < self._window.cutoff:
                expansion = _Expansion(self, item, self._stage.retries > 0)
                self._expansions.append(expansion)
                self._read(expansion, self._free_seats.pop())

    def _pass_values(self) -> None:
        output = self._output
        for expansion in tuple(self._expansions):
            while expansion.values and output.has_room():
                output.admit(expansion.values.popleft())
            if expansion.seat is None and not expansion.values:
                self._expansions.remove(expansion)
                expansion.item.value = None
                self._window.discard(expansion.item)
            elif self._run.ordered:
                return

    def _pull_values(self) -> None:
        output = self._output
        for place, expansion in enumerate(self._expansions):
            if (reader := expansion.reader) is not None and not reader.is_pulling:
                is_ahead = place > 0 and self._run.ordered
                if self._may_read_ahead() if is_ahead else output.has_room():
                    reader.pull()

    def _may_read_ahead(self) -> bool:
        waiting = sum(len(each.values) for each in self._expansions)
        return waiting < self._output.size and self._output.cutoff is math.inf

    def _read(self, expansion: _Expansion, seat: Seat) -> None:
        def make() -> Any:
            return self._function(*self.fields.arguments(expansion.item.value))

        expansion.begin_try(seat)
        expansion.reader = Reader(
            self._run, seat, expansion, make, self._is_async, self._stage.timeout
        )

    def has_yielded(self, is_new: bool) -> None:
        self._meter.outputs += is_new
        self.pump()

    def has_ended(self, expansion: _Expansion, error: BaseException | None) -> None:
        seat, meter = expansion.seat, self._meter
        assert seat is not None
        expansion.reader = None
        if error is not None:
            expansion.failures += 1
            if expansion.can_restart and may_retry(self._stage, expansion.failures, error):
                meter.retries += 1
                retry(self._run, expansion.failures, partial(self._read_again, expansion, seat))
                return
            expansion.add(None).fail(error, meter.name)
            self._window.note_error(expansion.item, error)
        meter.count(expansion.start, 0, error)
        self._free_seats.append(seat)
        expansion.seat = None
        self.pump()

    def _read_again(self, expansion: _Expansion, seat: Seat) -> None:
        self._read(expansion, seat)
        self.pump()

    def released(self, item: Item) -> None:
        self._window.release(item.origins[0])

    def done(self, item: Item) -> None:
        self._window.finish(item.origins[0], item.has_failed)

    def clear(self) -> None:
        super().clear()
        self._expansions.clear()


class _Expansion:
    """One item that is being cut up, with its values that have yet to go on.

    A retry skips the values that were passed on already, so it must begin with those same values.
    """

    def __init__(self, expander: Expander, item: Item, can_restart: bool) -> None:
        self.item = item
        self.values: deque[Item] = deque()
        self.start = perf_counter_ns()
        self.seat: Seat | None = None
        """Its worker's, until its last value has been read."""
        self.reader: Reader | None = None
        self.failures = 0
        self.can_restart = can_restart
        self._expander = expander
        self._passed = self._given = _Prefix(0, b"")
        """The values that were passed on, and those that this try has given."""
        self._last_error: BaseException | None = None

    def begin_try(self, seat: Seat) -> None:
        self.seat, self._given = seat, _Prefix(0, b"")

    def add(self, value: Any) -> Item:
        item = self.item
        item.unreleased += 1
        item.undone += 1
        self.values.append(cut := Item(item.source, value, (item,)))
        return cut

    def prepare(self, value: Any) -> tuple[Any, _Prefix]:
        length, chain = self._given
        if self.can_restart:
            try:
                chain = digest((chain, value))
            except Incomparable:
                self.can_restart = False
        given = _Prefix(length + 1, chain)
        if given.length == self._passed.length and given != self._passed:
            raise self._diverged()
        return self._expander.fields.added(self.item.value, snapshot(value)), given

    def receive(self, prepared: tuple[Any, _Prefix]) -> None:
        value, self._given = prepared
        if is_new := self._given.length > self._passed.length:
            self._passed = self._given
            self.add(value)
        self._expander.has_yielded(is_new)

    def end(self, error: BaseException | None) -> None:
        if error is None and self._given.length < self._passed.length:
            error = self._diverged()
        self._last_error = error
        self._expander.has_ended(self, error)

    def _diverged(self) -> ExecutionError:
        self.can_restart = False
        error = ExecutionError(
            f"a retry of a flat_map did not begin with the {self._passed.length} values that had "
            "been passed on; return a list, so that none goes on before all are there"
        )
        error.__cause__ = self._last_error
        return error


class _Prefix(NamedTuple):
    """The first values of an item."""

    length: int
    digest: bytes
