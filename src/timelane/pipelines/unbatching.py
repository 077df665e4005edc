"""The stage of `unbatch`: it takes the batches of one window, and feeds the next their members."""

from __future__ import annotations

from collections import deque
from time import perf_counter_ns
from typing import Any

from .fields import split
from .items import Item
from .options import Unbatch
from .run import Run
from .runners import Runner
from .windows import Window
from .work import Crew


class Unbatcher(Runner):
    """Each member goes on as a new item, and is done when that is. The batch is never finished."""

    def __init__(self, run: Run, window: Window, home: Window, output: Window) -> None:
        """`home` is the window that the members were gathered from."""
        super().__init__(run, window, run.meters.add(Unbatch.name, 1), run.ordered)
        self._home, self._output = home, output
        self._crew = Crew(run, run.lanes(1, "stage"), "call unbatch", _split, self._has_split)
        self._batch: Item | None = None
        """The one in hand. It keeps its place in the window until its members have all gone on."""
        self._waiting: deque[Item] = deque()
        self._is_splitting = False
        self._start = 0

    def pump(self) -> None:
        ready, window, output = self._line.ready, self._window, self._output
        while not (self._run.stopped or self._is_splitting):
            if self._waiting:
                if not output.has_room():
                    break
                output.admit(self._waiting.popleft())
            elif self._batch is not None:
                batch, self._batch = self._batch, None
                window.release(batch)
            elif ready:
                self._take(ready.popleft())
            else:
                if window.has_ended and self._has_seen_all():
                    output.end(window.error)
                break
        self.update_meter()

    def update_meter(self) -> None:
        is_blocked = bool(self._waiting) or (self._window.is_held_up and self._has_seen_all())
        self._meter.note(self._is_splitting, is_blocked and not self._is_splitting)
        self._output.note_feeder(bool(self._waiting) or self._output.has_ended)

    def _take(self, batch: Item) -> None:
        self._batch, self._start = batch, perf_counter_ns()
        if batch.skips:
            self._hand_out(batch, [])
        else:
            self._is_splitting = True
            self._crew.start(batch)

    def _has_split(self, batch: Item, values: Any, error: BaseException | None) -> None:
        if self._run.stopped:
            return
        self._is_splitting = False
        if error is None:
            failures = sum(isinstance(each, Exception) for each in values)
            self._meter.count(self._start, len(values) - failures, None)
            self._meter.errors += failures
        else:
            self._meter.count(self._start, 0, error)
            batch.fail(error, self._meter.name)
        self._hand_out(batch, values or [])
        self.pump()

    def _hand_out(self, batch: Item, values: list[Any]) -> None:
        """Give each member its own earlier error, or else its share of what became of the batch."""
        shares, batch.value = iter(values), None
        for member in batch.members:
            item = Item(member.source, None, (member,), member.members)
            if member.error is not None:
                item.fail_like(member)
            elif batch.error is not None:
                item.fail_like(batch)
            elif batch.skips:
                self._home.finish(member)
                continue
            elif isinstance(value := next(shares), Exception):
                item.fail(value, self._meter.name)
            else:
                item.value = value
            self._waiting.append(item)

    def released(self, item: Item) -> None:
        pass

    def done(self, item: Item) -> None:
        self._home.finish(item.origins[0], item.has_failed)

    def clear(self) -> None:
        super().clear()
        self._waiting.clear()
        self._batch = None


def _split(batch: Item) -> list[Any]:
    """On a lane, as the value may be any iterable."""
    return split(batch.value, sum(member.error is None for member in batch.members))
