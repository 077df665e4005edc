"""Calls on a device whose memory is not the host's, and whose queue runs by itself."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ...queues.lifecycle import WAITING
from ...queues.memory.allocator import DeviceTensor, ReadBack
from ...queues.operation import Keys, Wanted
from ...queues.timeline.base import Points, Timeline, first_failure
from ...queues.timeline.critical_section import any_thread, run_locked
from ...scheduler.ir.program import Array
from .call import Call


class RemoteCall(Call):
    """Two things set it apart.

    It *runs ahead*: it starts as soon as the calls that it waits for are on the device's queue. It
    still ends only after them, and fails if they do.

    Its outputs stay on the device unless the host asks for them. Those that are asked for in time
    are read back in the same submission, before the call ends.
    """

    _is_ahead = _has_run = _is_queued = False
    _reads_all = True

    def __init__(self, *arguments: Any) -> None:
        self._reads: dict[int, ReadBack] = {}
        self._followers: dict[RemoteCall, None] = {}
        super().__init__(*arguments)

    def runs_ahead_of(self, timeline: Timeline, value: int) -> bool:
        leaders = timeline.signallers(value)
        if not leaders or self.state is not WAITING or self._entry.has_host_calls:
            return False
        for leader in (each for each in leaders if not each.value):
            if not isinstance(leader, RemoteCall) or leader.device_state is not self.device_state:
                return False
            if not leader.lets_pass(self):
                return False
        self._is_ahead = True
        return True

    def lets_pass(self, follower: RemoteCall) -> bool:
        """If it is not on the queue yet, it wakes `follower` when it is."""
        if not self._is_queued:
            self._followers[follower] = None
        return self._is_queued and self.error is None

    def note_queued(self) -> None:
        for follower in self._followers:
            follower.wake()
        self._is_queued, self._followers = True, {}

    def proceed(self) -> bool:
        if self._is_ahead and self._has_caught_up() and self.error is None:
            self._is_ahead = False
        if self.error is not None:
            return False
        self._has_run = self._has_run or super().proceed()
        if self._has_run or self._is_queued:
            self._start_reads(range(len(self.signature.output_names)) if self._reads_all else ())
        if not self._has_run or self._is_ahead:
            return False
        for read in self._reads.values():
            if not read.is_settled:
                read.watch(1, self.wake)
                return False
            read.result()
        return True

    def _has_caught_up(self) -> bool:
        """With its waits. It fails as soon as one of them does."""
        if (error := first_failure(self.wait)) is not None:
            self.fail(error, is_inherited=True)
        unmet = [point for point in self.wait if point[0].value < point[1]]
        for timeline, value in unmet if error is None else ():
            timeline.watch(value, self.wake)
        return not unmet

    def clean_up(self) -> bool:
        if self.error is not None:
            for timeline, value in self.wait:
                timeline.unwatch(value, self.wake)
            for read in self._reads.values():
                read.fail(self.error)
        self._followers = {}
        return super().clean_up()

    def is_active(self) -> bool:
        return (self._has_run and not self.is_settled) or super().is_active()

    @any_thread
    def keep_on_device(self) -> None:
        self._reads_all = False

    def _start_reads(self, indices: Iterable[int]) -> None:
        """Ask for these outputs too, and read back all that are asked for, if they are coming."""
        for index in indices:
            if index not in self._reads:
                self._reads[index] = ReadBack(self)
        for index, read in self._reads.items() if self._has_run or self._is_queued else ():
            read.start(self._tensor(index))

    @any_thread
    def readable(self, keys: Keys, wanted: Wanted | None = None) -> Points:
        try:
            count = len(self.signature.output_names)
            indices = [self._index_of(keys[0])] if keys else range(count)
        except (LookupError, TypeError):  # Whoever takes the result is told.
            return ((self, 1),)
        allocator, dtypes = self.device_state.budget.allocator, self.signature.output_dtypes
        if self._is_whole(keys) and all((allocator, dtypes[n]) == wanted for n in indices):
            return ((self, 1),)
        return ((self, 1), *((read, 1) for read in run_locked(self._ask_for, indices)))

    def _ask_for(self, indices: Iterable[int]) -> list[ReadBack]:
        if self.error is not None:
            return []
        self._start_reads(indices)
        return [self._reads[index] for index in indices]

    @any_thread
    def hand_over(self) -> list[Array]:
        self.check()
        self.transaction = None
        return [self._view(index) for index in range(len(self.signature.output_names))]

    @any_thread
    def _tensor(self, index: int) -> DeviceTensor:
        read = self._reads.get(index)
        return super()._tensor(index)._replace(copy=None if read is None else read.array)

    @any_thread
    def _view(self, index: int) -> Array:
        return self._reads[index].result()


CALL_TYPES: tuple[type[Call], ...] = (Call, RemoteCall)
"""By `Entry.is_remote`."""
