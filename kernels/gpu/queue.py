"""A device's queue of commands for the GPU.

Commands take effect in the order in which they were put, as far as they touch the same memory. One
thread gathers those that can run into a batch and submits it. Another sleeps until the GPU has
finished that. Nothing else calls the driver on a call's behalf, and neither does so under the lock.
"""

from __future__ import annotations

import enum
import heapq
import itertools
import threading
from collections.abc import Sequence
from time import perf_counter_ns

from ...errors import DeviceClosed
from ...queues.loops.lanes import ThreadLanes, rank_of
from ...queues.loops.wakers import Waker, this_thread
from ...queues.timeline.critical_section import any_thread, before_unlock, requires_lock, run_locked
from ...scheduler.ir.program import Array
from .adapters import FORKED, Gpu
from .batch import Batch, Buffers
from .heap import GpuMemory

MAX_IN_FLIGHT = 2
"""Batches: one runs while the next waits on the GPU's queue, and later calls gather behind them."""


class Encoded(enum.Enum):
    """How much of a command a batch has."""

    ALL = enum.auto()
    PART = "more may follow in the next round"
    READ = "it waits for what it reads, and ends with that"
    QUESTION = "it waits for what it reads, and then goes on"


class Command:
    priority = 0
    only_reads = False

    def __init__(self, reads: Sequence[GpuMemory], writes: Sequence[GpuMemory]) -> None:
        self.reads, self.writes = reads, writes
        self.error: BaseException | None = None
        self.received: list[Array] = []
        self.is_cancelled = self.is_in_flight = False
        self.encoded = Encoded.PART
        self.rank = 0, 0
        self.waits_for = 0
        self.followers: list[Command] = []

    def encode(self, batch: Batch) -> Encoded:
        """Add its next piece. This runs without the lock."""
        raise NotImplementedError

    def note_fault(self, check: int, index: int, size: int) -> None:
        raise NotImplementedError

    def submitted(self) -> None:
        """The GPU has what was encoded."""

    def finish(self, flight: Flight | None) -> None:
        """Under the lock, once it has ended or failed. `flight` is the last that had part of it."""
        for memory in self.writes if self.error is not None else ():
            memory.error = self.error


@requires_lock
class GpuQueue:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self.buffers = gpu, Buffers(gpu)
        self.submitting, self.retiring = ThreadLanes(1, "gpu-submit"), ThreadLanes(1, "gpu-retire")
        self._order = itertools.count()
        self._forget_all()

    @any_thread
    def _forget_all(self) -> None:
        self._staged: list[Command] = []
        """Those that the submitting thread has not seen."""
        self._unfinished: dict[Command, None] = {}
        self._ready: list[tuple[tuple[int, int], Command]] = []
        self._writers: dict[GpuMemory, Command] = {}
        self._readers: dict[GpuMemory, dict[Command, None]] = {}
        self._gathering: set[Waker] = set()
        self._flights = 0

    def put(self, command: Command, loop: Waker | None = None) -> None:
        """If a task on `loop` awaits it, it waits for what that loop's other tasks are about to
        submit.
        """
        self.gpu.check()
        if loop is None or loop is not this_thread.waker:
            before_unlock(self.wake)
        elif loop not in self._gathering:
            loop.add_dependent(self)
            loop.post(lambda: run_locked(self.check_loop, loop))
            self._gathering.add(loop)
        self._staged.append(command)

    def follow(self, command: Command) -> None:
        """`put`, for one that only matters to later commands, or that belongs to the last one."""
        self.gpu.check()
        before_unlock(self._wake_unless_gathering)
        self._staged.append(command)

    def _wake_unless_gathering(self) -> None:
        if this_thread.waker not in self._gathering:
            self.wake()

    def check_loop(self, waker: Waker) -> None:
        """The loop's tasks have had their turn, or the loop is not coming."""
        before_unlock(self.wake)
        self._gathering.discard(waker)
        waker.remove_dependent(self)

    def wake(self) -> None:
        """Safe to repeat."""
        if (self._staged or self._ready) and self._flights < MAX_IN_FLIGHT:
            self.submitting.put(Flight(self))

    def begin_flight(self) -> bool:
        if self._flights >= MAX_IN_FLIGHT:
            return False
        staged, self._staged = self._staged, []
        for command in staged:
            self._line_up(command)
        self._flights += bool(self._ready)
        return bool(self._ready)

    def _line_up(self, command: Command) -> None:
        order = next(self._order)
        command.rank, self._unfinished[command] = (rank_of(order, command.priority), order), None
        earlier = {self._writers.get(memory) for memory in (*command.reads, *command.writes)}
        for memory in command.reads:
            self._readers.setdefault(memory, {})[command] = None
        for memory in command.writes:
            earlier.update(self._readers.pop(memory, ()))
            self._writers[memory] = command
        for leader in earlier:
            if leader is not None and leader is not command:
                leader.followers.append(command)
                command.waits_for += 1
        if not command.waits_for:
            self.requeue(command)

    def requeue(self, command: Command) -> None:
        heapq.heappush(self._ready, (command.rank, command))

    def take(self, batch: Batch) -> Command | None:
        """The most urgent of those that can run, if there is room for it."""
        while self._ready and _fits(command := self._ready[0][1], batch):
            heapq.heappop(self._ready)
            if self.admit(command):
                return command
        return None

    def admit(self, command: Command) -> bool:
        """Whether it is still to run, in which case it can no longer be taken back."""
        if command.is_cancelled and not command.is_in_flight:
            self.end(command, None)
        else:
            command.is_in_flight = True
        return command.is_in_flight

    def release(self, command: Command) -> list[Command]:
        """Nothing more of it is to come. Gives the commands that waited for it alone."""
        for memory in command.writes:
            if self._writers.get(memory) is command:
                del self._writers[memory]
        for memory in command.reads:
            if (readers := self._readers.get(memory)) is not None:
                readers.pop(command, None)
                if not readers:
                    del self._readers[memory]
        followers, command.followers = command.followers, []
        for follower in followers:
            follower.waits_for -= 1
        return [follower for follower in followers if not follower.waits_for]

    def end(self, command: Command, flight: Flight | None) -> None:
        for follower in self.release(command):
            self.requeue(follower)
        del self._unfinished[command]
        command.is_in_flight = False
        command.finish(flight)
        command.reads = command.writes = ()

    def land(self, flight: Flight, error: BaseException | None) -> None:
        for command in flight.commands:
            command.error = error or command.error
            goes_on = command.encoded in (Encoded.PART, Encoded.QUESTION)
            if goes_on and command.error is None and not command.is_cancelled:
                command.is_in_flight = False
                self.requeue(command)
            else:
                self.end(command, flight)
        self._flights -= 1
        before_unlock(self.wake)

    def fail_waiting(self, error: BaseException) -> None:
        """There is no thread for them."""
        if self.begin_flight():
            self._flights -= 1
        while self._ready:
            command = heapq.heappop(self._ready)[1]
            command.error = error
            self.end(command, None)

    def close(self) -> list[threading.Thread]:
        """Results can still be read afterwards, by threads that end when they are idle."""
        self.wake()
        return [*self.submitting.close(), *self.retiring.close()]

    def restart_after_fork(self) -> None:
        for command in (*self._unfinished, *self._staged):
            command.error, command.is_in_flight = DeviceClosed(FORKED), False
            command.finish(None)
        self._forget_all()
        self.submitting.restart_after_fork()
        self.retiring.restart_after_fork()


def _fits(command: Command, batch: Batch) -> bool:
    return batch.can_read_more if command.only_reads else batch.has_room_for(command)


class Flight:
    """The life of a batch, as a task first of the submitting lane and then of the retiring one."""

    def __init__(self, queue: GpuQueue) -> None:
        self._queue = queue
        self.commands: dict[Command, None] = {}
        self.started = self.ended = 0
        self._is_submitted = False

    def claim(self) -> bool:
        return self._is_submitted or self._queue.begin_flight()

    def run(self) -> None:
        queue, error = self._queue, None
        try:
            if self._is_submitted:
                with queue.gpu.working():
                    self.batch.collect()
            elif self._submit():
                return
        except BaseException as raised:
            error = raised
        self.ended = perf_counter_ns()
        run_locked(self._land, error)
        if queue.gpu.lost is None:
            queue.gpu.heap.trim(keeps_spares=True)

    def _land(self, error: BaseException | None) -> None:
        self._queue.land(self, error)
        self.commands = {}
        del self.batch

    def abandon(self, error: BaseException) -> None:
        if self._is_submitted:  # The GPU keeps later work behind this, so its memory is safe.
            self._land(error)
        else:
            self._queue.fail_waiting(error)

    def _submit(self) -> bool:
        """Says whether there was anything to submit."""
        queue = self._queue
        self.batch = batch = Batch(queue.buffers)
        following: list[Command] = []
        while (command := run_locked(queue.take, batch)) is not None:
            following += self._encode(command)
        while following:
            batch.end_round()
            current, following = following, []
            for command in current:
                if run_locked(self._goes_on, command):
                    following += self._encode(command)
        if not self.commands:
            return False
        batch.end_round()
        self.started = perf_counter_ns()
        with queue.gpu.working():
            batch.submit()
        for command in self.commands:
            command.submitted()
        self._is_submitted = True
        run_locked(self._hand_on)
        return True

    def _hand_on(self) -> None:
        self._queue.retiring.put(self)
        self._queue.wake()

    def _goes_on(self, command: Command) -> bool:
        if command.is_in_flight:
            return command.error is None and _fits(command, self.batch)
        if not _fits(command, self.batch):
            self._queue.requeue(command)
            return False
        return self._queue.admit(command)

    def _encode(self, command: Command) -> list[Command]:
        """Gives the commands that this lets into the next round."""
        self.commands[command] = None
        try:
            with self._queue.gpu.working():
                command.encoded = command.encode(self.batch)
        except Exception as error:
            command.error = error
            return []
        if command.encoded is Encoded.ALL:
            return run_locked(self._queue.release, command)
        return [command] if command.encoded is Encoded.PART else []
