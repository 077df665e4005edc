"""The stage of `flat_map`: it takes the items of one window, and feeds the next."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from functools import partial
from time import perf_counter_ns
from typing import Any

from ...nests import snapshot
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
                self._expansions.append(expansion := _Expansion(self, item))
                expansion.add(None).fail(item.error)
            elif item.skips:
                self._window.discard(item)
            elif item.index < self._window.cutoff:
                self._expansions.append(expansion := _Expansion(self, item))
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
        make: Callable[[], Any] = partial(self._function, expansion.item.value)
        expansion.seat, expansion.position = seat, 0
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
            if may_retry(self._stage, expansion.failures, error):
                meter.retries += 1
                retry(self._run, expansion.failures, partial(self._read_again, expansion, seat))
                return
            expansion.add(None).fail(error)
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
        self._window.finish(item.origins[0])

    def clear(self) -> None:
        super().clear()
        self._expansions.clear()


class _Expansion:
    """One item that is being cut up, with its values that have yet to go on."""

    def __init__(self, expander: Expander, item: Item) -> None:
        self.item = item
        self.values: deque[Item] = deque()
        self.start = perf_counter_ns()
        self.seat: Seat | None = None
        """Its worker's, until its last value has been read."""
        self.reader: Reader | None = None
        self.failures = 0
        self.position = 0
        """How many values this try has given."""
        self._expander, self._count = expander, 0

    def add(self, value: Any) -> Item:
        item = self.item
        item.unreleased += 1
        item.undone += 1
        self.values.append(cut := Item(item.source, value, (item,)))
        return cut

    def prepare(self, value: Any) -> Any:
        return snapshot(value)

    def receive(self, prepared: Any) -> None:
        self.position += 1
        if is_new := self.position > self._count:
            self._count += 1
            self.add(prepared)
        self._expander.has_yielded(is_new)

    def end(self, error: BaseException | None) -> None:
        self._expander.has_ended(self, error)
