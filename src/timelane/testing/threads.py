"""Plain functions on real threads, which run one at a time, when the schedule says so."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Callable
from queue import Empty, SimpleQueue
from time import process_time

from ..queues.timeline.critical_section import Action
from ..support.platform.threads import is_asleep, start_thread
from .events import WORK, Event
from .schedule import Schedule

POLL_SECONDS = 0.0005
WATCH_SECONDS = 0.01
SIGHTINGS = 3
"""A thread is blocked if it is asleep so many times in a row. Once may be a wait for the GIL."""
BLIND_SIGHTINGS = 100
"""Where the system does not say which threads are asleep, one is given this many polls."""
LONGEST_TURN = 1.0
"""Seconds of computing, after which the schedule goes on beside a thread."""


class SharedThreadPool:
    """Threads that the seeds of one test share. A function gets its last thread again if that is
    free, as a generator or a connection may be tied to it.
    """

    def __init__(self) -> None:
        self._idle: dict[str, list[SimpleQueue[ThreadJob | None]]] = defaultdict(list)
        self._inboxes: list[SimpleQueue[ThreadJob | None]] = []
        self._watch: Callable[[float], object] | None = None
        self._watcher: threading.Thread | None = None
        self._closed = threading.Event()

    def run(self, job: "ThreadJob") -> None:
        if idle := self._idle[job.label]:
            inbox = idle.pop()
        else:
            self._inboxes.append(inbox := SimpleQueue())
            start_thread("explore", lambda: _serve(inbox))
        job.when_over = lambda: idle.append(inbox)
        inbox.put(job)

    def keep_calling(self, watch: Callable[[float], object] | None) -> None:
        """Have a thread call `watch`, with the seconds since it last did, until this is None."""
        self._watch = watch
        if watch is not None and self._watcher is None:
            self._watcher = start_thread("deputy", self._keep_watch)

    def _keep_watch(self) -> None:
        while not self._closed.wait(WATCH_SECONDS):
            (self._watch or bool)(WATCH_SECONDS)

    def close(self) -> None:
        self._closed.set()
        for inbox in self._inboxes:
            inbox.put(None)


def _serve(inbox: "SimpleQueue[ThreadJob | None]") -> None:
    while (job := inbox.get()) is not None:
        job.main()
        del job


class Abandoned(BaseException):
    """Ends a thread or a task that is still waiting when its seed is over."""


class ThreadJob:
    """One call on a thread. It runs only in its turns, unless it blocks on something real."""

    def __init__(self, threads: "SimThreads", label: str, body: Action = int) -> None:
        self.label = label
        self.thread: threading.Thread | None = None
        self.is_running = self.is_over = False
        self.has_returned = False
        """Set on a library's worker thread, whose turn lasts until it has told the loop."""
        self.when_over: Action = int
        self._threads, self._body = threads, body
        self._turns: SimpleQueue[Event | None] = SimpleQueue()
        self._pauses: SimpleQueue[None] = SimpleQueue()

    # On its thread.

    def main(self) -> None:
        try:
            self.begin()
            self._body()
        except Abandoned:
            pass
        finally:
            self.end()

    def begin(self) -> None:
        self.thread, self._threads.here.job = threading.current_thread(), self
        self._await_turn()

    def end(self) -> None:
        self._threads.here.job = self._threads.schedule.here.event = None
        self._body = int
        self.when_over()
        self.is_over = True
        self._end_turn()

    def wait(self, is_over: Callable[[], bool]) -> None:
        """Give up the turn, and get the next once `is_over`."""
        turn = self._threads.schedule.make(WORK, self.take_turn, f"{self.label} goes on")
        self._threads.waiting[self] = is_over, turn
        self._end_turn()
        self._await_turn()

    def _end_turn(self) -> None:
        self.is_running = False
        self._pauses.put(None)
        self._threads.schedule.ring()

    def _await_turn(self) -> None:
        if (turn := self._turns.get()) is None:
            self.abandon()
            raise Abandoned
        self._threads.schedule.here.event = turn

    # For the driver.

    def take_turn(self) -> None:
        """Call it in an event."""
        self.is_running = True
        self._threads.running[self] = True
        self._turns.put(self._threads.schedule.here.event)
        self.settle()

    def settle(self) -> None:
        """Wait until it has ended its turn, or is blocked, or has computed for too long."""
        sightings, start = 0.0, process_time()
        while self.is_running and sightings < 1:
            try:
                self._pauses.get(timeout=POLL_SECONDS)
            except Empty:
                asleep = is_asleep(self.thread)
                weight = 1 / (BLIND_SIGHTINGS if asleep is None else SIGHTINGS)
                sightings = 0 if asleep is False else sightings + weight
                if process_time() - start > LONGEST_TURN:
                    self._threads.running[self] = False
                    return

    def abandon(self) -> None:
        self._turns.put(None)


class _CurrentJob(threading.local):
    job: ThreadJob | None = None


class SimThreads:
    """The jobs of one run."""

    def __init__(self, schedule: Schedule, workers: SharedThreadPool, started: Action) -> None:
        """`started` is called for each new job."""
        self.schedule, self.here = schedule, _CurrentJob()
        self.jobs: dict[ThreadJob, None] = {}
        self.running: dict[ThreadJob, bool] = {}
        """Those that are in a turn, and whether each is worth waiting for."""
        self.waiting: dict[ThreadJob, tuple[Callable[[], bool], Event]] = {}
        self._workers, self._started = workers, started
        self._lines: dict[object, tuple[int, dict[ThreadJob, Event | None]]] = {}

    def _add(self, job: ThreadJob) -> ThreadJob:
        self._started()
        self.jobs[job] = None
        return job

    def _first_turn(self, label: str, action: Action) -> Event:
        event = self.schedule.make(WORK, action, label)
        event.may_be_late = True
        return event

    def run(self, label: str, body: Action) -> None:
        """In an event: give `body` a thread and its first turn."""
        self._workers.run(job := self._add(ThreadJob(self, label, body)))
        job.take_turn()

    def start(self, label: str, body: Action) -> None:
        """Have `body` run when the schedule gets to it."""
        self.schedule.post(self._first_turn(label, lambda: self.run(label, body)))

    def line_up(self, pool: object, width: int, label: str, body: Action) -> ThreadJob:
        """For a thread of `pool` to call `main` of. The first `width` in line may have turns."""
        job = self._add(ThreadJob(self, label, body))
        self._lines.setdefault(pool, (width, {}))[1][job] = self._first_turn(label, job.take_turn)
        return job

    def adopt(self, job: ThreadJob) -> None:
        """Give turns to a job that a library's own thread has begun."""
        self.schedule.post(self._first_turn(job.label, self._add(job).take_turn))

    def withdraw(self, job: ThreadJob) -> None:
        """Drop `job`, unless it is at the front of its line, and so as good as begun."""
        if any(line.get(job) is not None for _, line in self._lines.values()):
            self.drop(job)

    def drop(self, job: ThreadJob) -> None:
        self.jobs.pop(job, None)
        for _, line in self._lines.values():
            line.pop(job, None)
        job.abandon()

    def _move_lines(self) -> None:
        for width, line in self._lines.values():
            for job in list(itertools.islice(line, width)):
                if (event := line[job]) is not None:
                    line[job] = None
                    self.schedule.post(event)

    def review(self) -> None:
        """Let the jobs that the last event has unblocked get as far as they can."""
        for job, is_worth_it in list(self.running.items()):
            if job.is_running and is_worth_it and is_asleep(job.thread) is False:
                job.settle()
            if not job.is_running:
                del self.running[job]
            if job.is_over:
                self.drop(job)
        self._move_lines()
        for job, (is_over, turn) in list(self.waiting.items()):
            if not job.is_running and is_over():
                del self.waiting[job]
                self.schedule.post(turn)

    @property
    def has_news(self) -> bool:
        has_paused = any(not job.is_running for job in self.running)
        return has_paused or any(is_over() for is_over, _ in list(self.waiting.values()))

    def close(self) -> None:
        self._started = int  # A thread that is slow to finish must not keep the whole run alive.
        for job in self.jobs:
            job.abandon()
