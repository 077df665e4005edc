"""The worker processes of one stage.

loky starts them: as fresh interpreters, which is safe beside threads, and without running the main
script again. Its pool is not used, because there one worker's death fails every item in flight.
"""

from __future__ import annotations

import contextlib
import io
import multiprocessing.connection
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.shared_memory import SharedMemory
from typing import Any, TypeVar

import cloudpickle
from loky.backend import get_context

from ..errors import Cancelled, ExecutionError, InputError
from ..queues.timeline.critical_section import after_unlock, run_locked
from ..support.platform import usable_cpus
from ..support.platform.processes import hold_at_fork, kill_with_descendants
from . import worker
from .options import Kind, Stage
from .run import BrokenStage, Run
from .work import clean_up, too_slow
from .worker import Channel, Parcel

T = TypeVar("T")

EXIT_SECONDS = 0.5
"""How long an idle worker gets to end by itself, and so to run its exit handlers."""
THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")

cloudpickle.register_pickle_by_value(worker)
_starting = threading.Lock()
"""Starting a process collects those that have ended, so it must not race a `join`."""
hold_at_fork(_starting)


class RemoteTraceback(Exception):
    """The cause of an error that arose in a worker process, which says where."""


class Workers:
    """Starts workers as they are needed, and stops them with the run.

    `call` and `expand` block, so they are for lanes, whose number bounds that of the workers.
    """

    def __init__(self, run: Run, stage: Stage) -> None:
        self._run, self._stage = run, stage
        function = stage.target
        try:
            self._function = Parcel(
                (lambda *each: bool(function(*each))) if stage.kind is Kind.FILTER else function,
                set(),
            )
        except Exception as error:
            raise InputError(
                f"{stage.name} cannot be sent to a worker process ({error}); "
                "make what cannot be pickled inside the function"
            ) from error
        # Before the run has threads, one of which may hold such a number for a moment.
        worker.fill_standard_descriptors()
        self._idle: list[_Worker] = []
        self._busy: set[_Worker] = set()
        self._lanes = run.lanes(1, "workers")
        run_locked(run.work.__setitem__, self, None)

    def call(self, arguments: tuple[Any, ...]) -> Any:
        chosen = self._take()
        try:
            chosen.send(arguments)
            return chosen.receive()[1]
        finally:
            self._give_back(chosen)

    def expand(self, *arguments: Any) -> Iterator[Any]:
        """The worker runs ahead by as much as the pipe holds."""
        chosen = self._take()
        try:
            chosen.send(arguments)
            while (reply := chosen.receive())[0] != worker.END:
                yield reply[1]
        finally:
            self._give_back(chosen)

    def _take(self) -> _Worker:
        while (chosen := run_locked(self._take_idle)) is not None:
            if chosen.is_alive():
                return chosen
            self._dismiss(chosen)
        chosen = _Worker(self._stage)
        try:
            run_locked(self._add, chosen)
            chosen.set_up(self._function)
        except BaseException:
            self._dismiss(chosen)
            raise
        return chosen

    def _take_idle(self) -> _Worker | None:
        if not self._idle:
            return None
        self._busy.add(chosen := self._idle.pop())
        return chosen

    def _add(self, new: _Worker) -> None:
        if self._run.stopped:
            raise Cancelled("the pipeline has ended")
        self._busy.add(new)

    def _give_back(self, chosen: _Worker) -> None:
        if chosen.is_midway or not run_locked(self._keep, chosen):
            self._dismiss(chosen)

    def _keep(self, chosen: _Worker) -> bool:
        if not self._run.stopped:
            self._busy.remove(chosen)
            self._idle.append(chosen)
        return not self._run.stopped

    def _dismiss(self, chosen: _Worker) -> None:
        run_locked(self._busy.discard, chosen)
        chosen.close()

    def stop(self) -> None:
        """A busy worker is killed, which wakes its lane to dismiss it."""
        for each in self._busy:
            after_unlock(each.kill)
        idle, self._idle = self._idle, []
        if idle:
            clean_up(self._run, self._lanes, partial(_let_go, idle))
        self._run.retire(self)


def _let_go(workers: list[_Worker]) -> None:
    for each in workers:
        each.hang_up()
    deadline = time.monotonic() + EXIT_SECONDS
    for each in workers:
        each.close(patience=deadline - time.monotonic())


@contextlib.contextmanager
def _open_streams() -> Iterator[None]:
    """loky flushes both standard streams, which a service or a windowed program may not have."""
    with contextlib.ExitStack() as stack:
        if sys.stdout is None or getattr(sys.stdout, "closed", False):
            stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        if sys.stderr is None or getattr(sys.stderr, "closed", False):
            stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        yield


def _thread_limits(workers: int) -> dict[str, str]:
    """Numerical libraries would each start a thread for every CPU, in every worker."""
    if workers == 1 or any(name in os.environ for name in THREAD_VARIABLES):
        return {}
    return dict.fromkeys(THREAD_VARIABLES, str(max(usable_cpus() // workers, 1)))


class _Worker:
    def __init__(self, stage: Stage) -> None:
        self.is_midway = True
        """Whether it is in the middle of an exchange, and so of no use for another."""
        self._name, self._timeout = stage.name, stage.timeout
        self._expands = stage.kind is Kind.FLAT_MAP
        self._block: SharedMemory | None = None
        worker.fill_standard_descriptors()  # One may have been closed since the run began.
        self._connection, theirs = multiprocessing.Pipe()
        their_lifeline, self._lifeline = multiprocessing.Pipe(duplex=False)
        self._process = get_context("loky").Process(
            target=worker.serve,
            args=(theirs, their_lifeline, self._expands),
            name=f"timelane-{stage.name}",
            daemon=True,
            env=_thread_limits(stage.workers or 1),
        )
        with theirs, their_lifeline, _starting, _open_streams():
            self._process.start()

    def set_up(self, function: Parcel) -> None:
        connection = self._connection
        self._talk(connection.recv_bytes)
        # Its name goes as soon as the worker has it, so that no kill can leave it behind.
        self._block = block = SharedMemory(create=True, size=worker.BLOCK_BYTES)
        try:
            self._talk(connection.send_bytes, block.name.encode())
            self._talk(connection.recv_bytes)
        finally:
            block.unlink()
        self._channel = Channel(connection, block)
        self._talk(self._channel.send, function)
        self._talk(connection.poll, None)  # Its imports do not count against the timeout.
        try:
            self.receive()
        except Exception as error:
            raise BrokenStage(f"a worker process cannot load {self._name}: {error}") from error

    def send(self, arguments: tuple[Any, ...]) -> None:
        parcel = Parcel(arguments, self._channel.shared)
        self.is_midway = True
        self._talk(self._channel.send, parcel)

    def receive(self) -> tuple[int, Any]:
        """The kind and the value of the next reply. An error is raised."""
        if self._timeout is not None and not self._connection.poll(self._timeout):
            raise too_slow(self._name, self._timeout)
        (kind, value), _ = self._talk(self._channel.receive)()
        if kind != worker.ERROR:
            self.is_midway = kind == worker.VALUE and self._expands
            return kind, value
        unpickle = self._talk(self._channel.receive)
        self.is_midway = False
        self._channel.shared.clear()  # It may have failed before it had the classes.
        error = None
        with contextlib.suppress(Exception):
            error, _ = unpickle()
        if not isinstance(error, BaseException):
            error = ExecutionError(f"{self._name} raised {value.splitlines()[-1]}")
        raise error from RemoteTraceback(f"in the worker process:\n{value}")

    def _talk(self, action: Callable[..., T], *args: object) -> T:
        """Use the pipe, which breaks if the worker has died."""
        try:
            return action(*args)
        except (EOFError, OSError):
            code = self._wait(EXIT_SECONDS)
            how = f"exited with code {code}"
            if code < 0:
                how = f"was killed by signal {-code} ({signal.strsignal(-code)})"
            raise ExecutionError(f"the worker process of {self._name} {how}") from None

    def is_alive(self) -> bool:
        return self._process.exitcode is None

    def kill(self) -> None:
        """With all that it has started. Safe from any thread."""
        if self.is_alive():  # Else its number may be another process's by now.
            kill_with_descendants(self._process.pid)

    def _wait(self, patience: float) -> int:
        """Let it end, or else kill it, and give its exit code."""
        multiprocessing.connection.wait([self._process.sentinel], max(patience, 0))
        self.kill()
        with _starting:
            self._process.join()
        return int(self._process.exitcode or 0)

    def hang_up(self) -> None:
        self._connection.close()

    def close(self, patience: float = 0) -> None:
        self._wait(patience)
        self._connection.close()
        self._lifeline.close()
        if self._block is not None:
            self._block.close()
