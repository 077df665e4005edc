"""The stage of `batch`: it takes the items of one window, and feeds the next."""

from __future__ import annotations

from time import perf_counter_ns

from .items import Item
from .options import Batch
from .run import Run
from .runners import Runner
from .windows import Window
from .work import Delay


class Batcher(Runner):
    """An item leaves its window as it joins the batch, so a batch may be larger than the window.

    An error that is returned goes on alone, ahead of the batch that is filling. One that is raised
    follows that batch, so that nothing which came before it is lost. If an `unbatch` is to come,
    a returned error travels unseen with the batch instead, and so gets its place back.
    """

    def __init__(
        self,
        run: Run,
        window: Window,
        batch: Batch,
        output: Window,
        with_source: bool,
        is_undone: bool,
    ) -> None:
        super().__init__(run, window, run.meters.add(batch.name, 1), run.ordered)
        self._batch, self._output, self._with_source = batch, output, with_source
        self._members: list[Item] = []
        self._errors = 0
        """How many of the members have failed."""
        self._is_undone = is_undone
        self._start = 0
        self._deadline: Delay | None = None
        self._is_due = False

    def pump(self) -> None:
        ready, window, output = self._line.ready, self._window, self._output
        while not self._run.stopped:
            error = ready[0].error if ready else None
            is_full = self._is_full()
            is_over = window.has_ended and self._has_seen_all()
            is_last = error is not None and self._run.is_fatal(error)
            joins = error is None or (self._is_undone and self._members and not is_last)
            if ready and joins and not is_full:
                self._gather(ready.popleft())
            elif self._members and (is_full or is_over or self._is_due or is_last):
                if not output.has_room():
                    break
                self._send_batch()
            elif error is not None and output.has_room():
                self._send_error(ready.popleft())
            else:
                if is_over:
                    output.end(window.error)
                break
        self.update_meter()

    def _is_full(self) -> bool:
        size, errors = self._batch.size, self._errors
        return len(self._members) - errors == size or errors == max(size, self._window.size)

    def update_meter(self) -> None:
        is_blocked = bool(self._line.ready) or (self._window.is_held_up and self._has_seen_all())
        self._meter.note(0, is_blocked or self._is_full())
        self._output.note_feeder(self._output.has_ended)

    def _gather(self, item: Item) -> None:
        if item.skips and item.error is None:
            self._window.discard(item)
            return
        if not self._members:
            self._start = perf_counter_ns()
            if self._batch.timeout is not None:
                self._deadline = Delay(self._run, self._batch.timeout, self._expire)
        self._members.append(item)
        self._errors += item.error is not None
        self._window.release(item)

    def _expire(self) -> None:
        self._is_due = True
        self.pump()

    def _send_batch(self) -> None:
        members, self._members, self._errors, self._is_due = self._members, [], 0, False
        if self._deadline is not None:
            self._deadline.stop()
        sound = [member for member in members if member.error is None]
        values = [member.value for member in sound]
        sources = [member.source for member in sound] if self._with_source else None
        for member in sound:
            member.value = None
        self._meter.count(self._start, 1, None, items=len(sound))
        self._output.admit(Item(sources, values, members, members))

    def _send_error(self, item: Item) -> None:
        alone = Item(item.source, None, (item,), (item,))
        alone.fail_like(item)
        self._window.release(item)
        self._output.admit(alone)

    def released(self, item: Item) -> None:
        pass

    def done(self, item: Item) -> None:
        for member in item.origins:
            self._window.finish(member, item.has_failed)

    def clear(self) -> None:
        super().clear()
        self._members.clear()
