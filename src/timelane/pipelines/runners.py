"""What the stages of a running pipeline have in common. Whichever thread finishes an item moves it
on, under the lock.
"""

from __future__ import annotations

from functools import partial
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any

from .items import DROPPED, Item, Line
from .meters import Meter
from .options import Stage
from .run import BrokenStage, Run
from .windows import Receiver, Window
from .work import retry

if TYPE_CHECKING:
    from .processes import Workers


class Runner:
    """Takes the items of `window` as they come, or in their order."""

    def __init__(self, run: Run, window: Window, meter: Meter, ordered: bool) -> None:
        self._run, self._window, self._meter = run, window, meter
        self._line = Line(ordered)

    def offer(self, item: Item) -> None:
        self._line.add(item)
        self.pump()

    def pump(self) -> None:
        """Do whatever can be done now."""
        raise NotImplementedError

    def clear(self) -> None:
        self._line.clear()

    def _has_seen_all(self) -> bool:
        """Whether it has taken every item that there is so far."""
        return self._line.arrivals == self._window.admitted and not self._line.ready


def worker_processes(run: Run, stage: Stage) -> Workers:
    from .processes import Workers  # Only now: importing loky changes `multiprocessing`.

    return Workers(run, stage)


def may_retry(stage: Stage, failures: int, error: BaseException) -> bool:
    is_passing = isinstance(error, Exception) and not isinstance(error, BrokenStage)
    return is_passing and failures <= stage.retries


class MapRunner(Runner):
    """A stage that gives one item for each, and works on up to `width` at a time."""

    following: Receiver

    def __init__(self, run: Run, window: Window, stage: Stage, width: int, ordered: bool) -> None:
        super().__init__(run, window, run.meters.add(stage.name, width), ordered)
        self._stage, self._width, self.fields = stage, width, stage.fields
        self._active: dict[Item, int] = {}
        """The items in hand, each with the moment when it was taken up."""
        self._failures: dict[Item, int] = {}

    def offer(self, item: Item) -> None:
        self._line.add(item)
        if len(self._active) < self._width:
            self.pump()

    def pump(self) -> None:
        ready, active = self._line.ready, self._active
        while ready and len(active) < self._width:
            item = ready.popleft()
            if item.skips:
                self.following.offer(item)
            elif item.index < self._window.cutoff:
                active[item] = perf_counter_ns()
                self._start(item)
        self.update_meter()

    def update_meter(self) -> None:
        load = len(self._active) / self._width
        self._meter.note(load, load < 1 and self._window.is_held_up and self._has_seen_all())

    def _start(self, item: Item) -> None:
        """Begin one try, which is to end in `_tried`, though not before this has returned."""
        raise NotImplementedError

    def _tried(self, item: Item, result: Any, error: BaseException | None) -> None:
        if self._run.stopped:
            return
        if error is not None:
            failures = self._failures[item] = self._failures.get(item, 0) + 1
            if may_retry(self._stage, failures, error) and item.index < self._window.cutoff:
                self._meter.retries += 1
                retry(self._run, failures, partial(self._start, item))
                return
            self._fail(item, error, self._meter.name)
        elif result is DROPPED:
            item.value, item.skips = None, True
        else:
            item.value, item.promises = result, ()
        if self._failures:
            self._failures.pop(item, None)
        self._meter.count(self._active.pop(item), not item.skips, error)
        self.following.offer(item)
        self.pump()

    def _fail(self, item: Item, error: BaseException, stage: str) -> None:
        item.fail(error, stage)
        self._window.note_error(item, error)

    def clear(self) -> None:
        super().clear()
        self._active.clear()
        self._failures.clear()
