"""Reads the source of a pipeline, as fast as its window allows."""

from __future__ import annotations

from collections.abc import AsyncIterable, Iterator
from functools import partial
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any

from ..errors import InputError
from ..queues.memory.budget import Budget
from ..queues.timeline.critical_section import after_unlock, run_locked
from ..support.nests import array_bytes, snapshot
from .blame import Label, abridged, add_note, raisable
from .items import Item
from .read_ahead import ReadAhead
from .readers import Reader, Seat
from .run import RETRY_SECONDS, Run
from .windows import Window
from .work import Delay

if TYPE_CHECKING:
    from .checkpoint import Entry
    from .commits import Committer

LEAST_CHARGED = 4096
"""A smaller copy costs less to make than to count among a device's memory."""


class _SourceItem(Item):
    __slots__ = ("label", "entry", "nbytes", "is_copied")

    label: Label
    entry: Entry | None
    nbytes: int
    """What its copy is charged as."""
    is_copied: bool

    def labels(self) -> Iterator[Label]:
        yield self.label


class Source:
    """Feeds the first window, and notes which of the source's items are done."""

    def __init__(
        self,
        run: Run,
        window: Window,
        source: Any,
        with_source: bool,
        copies: bool,
        budget: Budget | None,
        committer: Committer | None,
    ) -> None:
        self._run, self._window, self._meter = run, window, run.meters.source
        self._source, self._with_source, self._committer = source, with_source, committer
        self._copies = copies
        self._read_ahead = ReadAhead(budget)
        self._position = self._pulled_at = 0
        self._is_waiting_for_memory = False

    def start(self) -> None:
        run, source = self._run, self._source
        seat, is_async = Seat(run.lanes(1, "source"), "source"), isinstance(source, AsyncIterable)
        self._reader = Reader(run, seat, self, lambda: source, is_async)
        self._meter.note(1, False)
        if self._committer is not None:
            self._committer.start_timer()
        self.pump()

    def close(self) -> None:
        self._read_ahead.close()

    def pump(self) -> None:
        window, reader = self._window, self._reader
        if self._run.stopped:
            return
        is_idle = not (reader.is_pulling or window.has_ended or self._is_waiting_for_memory)
        if is_idle and window.has_room() and not (self._read_ahead.is_full and window.held):
            self._pulled_at = perf_counter_ns()
            reader.pull()
        if window.is_held_up is reader.is_pulling:  # It has just paused, or resumed.
            self._meter.note(reader.is_pulling, not reader.is_pulling)
            window.note_feeder(not reader.is_pulling)

    def prepare(self, value: Any) -> _SourceItem | None:
        entry = None
        if (committer := self._committer) is not None:
            if (entry := committer.checkpoint.check(self._position, value)) is None:
                self._position += 1
                self._run.meters.skipped += 1  # Only the reader writes this, so it needs no lock.
                return None
            committer.limit_repeats(self._window.size - self._window.held)
        item = _SourceItem(None, value)
        item.entry = entry
        item.nbytes = array_bytes(value) if self._copies else 0
        item.is_copied = not item.nbytes or self._copy(item)
        item.label = Label(self._position, entry and entry.name, item.value)
        self._position += 1
        return item

    def _copy(self, item: _SourceItem) -> bool:
        """Without the lock: copy the item's arrays, if the device has room for them."""
        if item.nbytes < LEAST_CHARGED:
            item.nbytes = 0
        elif not run_locked(self._read_ahead.add, item.nbytes, not self._window.held):
            return False
        item.value = snapshot(item.value)
        return True

    def receive(self, item: _SourceItem) -> None:
        if self._run.stopped:
            return
        self._is_waiting_for_memory = False
        if item.is_copied:
            if self._with_source:
                item.source = item.value
            self._meter.count(self._pulled_at, 1, None)
            self._window.admit(item)
        else:
            self._is_waiting_for_memory = True
            Delay(self._run, RETRY_SECONDS, partial(after_unlock, partial(self._ask_again, item)))
        self.pump()

    def _ask_again(self, item: _SourceItem) -> None:
        try:
            item.is_copied = self._copy(item)
            item.label = item.label._replace(value=item.value)
            run_locked(self.receive, item)
        except MemoryError as error:
            run_locked(self.end, error)

    def end(self, error: BaseException | None) -> None:
        if error is not None and not isinstance(error, InputError):
            error = raisable(error, "the source or key=")
            add_note(error, f"In the pipeline's source, at item {self._position}")
        if error is None and self._committer is not None:
            try:
                self._committer.checkpoint.check_length(self._position)
            except InputError as refusal:
                error = refusal
        self._meter.errors += error is not None
        self._window.end(error)
        self.pump()

    def released(self, item: Item) -> None:
        assert isinstance(item, _SourceItem)
        if item.undone:  # It is in a batch, where the window no longer bounds it.
            position, key, value = item.label
            item.label = Label(position, key, abridged(value))
        if item.nbytes:
            self._read_ahead.remove(item.nbytes)

    def done(self, item: Item) -> None:
        assert isinstance(item, _SourceItem)
        self._run.meters.done += 1
        if self._committer is not None and item.entry is not None:
            self._committer.add(item.entry, item.has_failed)
