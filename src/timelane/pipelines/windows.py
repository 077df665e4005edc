"""The bounds on a pipeline's items.

`flat_map`, `batch` and `unbatch` cut a pipeline into stretches, in each of which one item in gives
one item out. Each stretch has a window, which numbers its items and bounds how many there are. An
item needs nothing from earlier stretches to get to the end of its own, so no mix can deadlock.
"""

from __future__ import annotations

import math
from typing import Protocol

from ..queues.timeline.critical_section import requires_lock, schedule
from .items import Item
from .run import Run


class Feeder(Protocol):
    """What puts items in a window: the source, a `flat_map`, a `batch` or an `unbatch`."""

    def pump(self) -> None:
        """Do whatever can be done now."""

    def released(self, item: Item) -> None:
        """An item has given up its place in the window."""

    def done(self, item: Item) -> None:
        """The consumer is through with all that came of an item."""


class Receiver(Protocol):
    """A stage or the consumer, which takes the items of a window."""

    def offer(self, item: Item) -> None: ...

    def pump(self) -> None: ...

    def update_meter(self) -> None: ...

    def clear(self) -> None:
        """The run is over: let go of all items."""


@requires_lock
class Window:
    feeder: Feeder

    def __init__(self, run: Run, size: int, earlier: Window | None) -> None:
        self.size = size
        self.receivers: list[Receiver] = []
        """In the order in which an item comes to them."""
        self.admitted = self.held = 0
        self.cutoff = math.inf
        """The first item whose error will be raised. No work starts on those after it."""
        self.has_ended = False
        self.error: BaseException | None = None
        """That of the source, to be raised after the last item."""
        self.is_held_up = False
        """Whether no item will come in until later stages have got further."""
        self._run, self._earlier = run, earlier

    def has_room(self) -> bool:
        return self.held < self.size and self.cutoff is math.inf

    def admit(self, item: Item) -> None:
        item.index = self.admitted
        self.admitted += 1
        self.held += 1
        if item.error is not None:
            self.note_error(item, item.error)
        self.receivers[0].offer(item)

    def note_feeder(self, is_blocked: bool) -> None:
        """The feeder says, each time that it has done what it can, whether it is blocked."""
        is_held_up = is_blocked or self.held >= self.size
        if is_held_up != self.is_held_up:
            self.is_held_up = is_held_up
            for receiver in self.receivers:
                receiver.update_meter()

    def release(self, item: Item) -> None:
        """An item, or one that was cut from it, has been delivered, dropped or put in a batch."""
        item.unreleased -= 1
        if not item.unreleased:
            if self.is_held_up:
                schedule(self.feeder.pump)
            self.held -= 1
            self.feeder.released(item)

    def finish(self, item: Item, has_failed: bool = False) -> None:
        """An item, or one that came of it, is done."""
        item.has_failed |= has_failed
        item.undone -= 1
        if not item.undone:
            self.feeder.done(item)

    def discard(self, item: Item) -> None:
        """Nothing more will come of an item."""
        self.finish(item)
        self.release(item)

    def note_error(self, item: Item, error: BaseException) -> None:
        if self._run.is_fatal(error):
            self.cut_off(item.index)

    def cut_off(self, index: int) -> None:
        self.cutoff = min(self.cutoff, index)
        if self._earlier is not None:  # Whatever is still there would come after this item.
            self._earlier.cut_off(-1)

    def end(self, error: BaseException | None) -> None:
        """No more items will come."""
        if not self.has_ended:
            self.has_ended, self.error = True, error
            schedule(self.receivers[-1].pump)
