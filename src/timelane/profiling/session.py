"""Opening and closing a trace."""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import Self

from ..errors import InputError
from ..queues.registry import observe_all, stop_observing_all
from ..queues.timeline.counter import signal_observers
from ..queues.timeline.critical_section import run_locked
from ..runtime.devices import backends
from ..support.progress import PipelineStats, pipeline_observers
from .page import write_page
from .perfetto import write_perfetto
from .recorder import Recorder
from .report import DispatchTime, Report


class Trace:
    """What `trace` gives. After its block, `dispatches` lists them, the slowest first, and
    `pipelines` has the stats of each pipeline that ran.
    """

    def __init__(self, path: Path | None) -> None:
        self.dispatches: list[DispatchTime] = []
        self.pipelines: list[PipelineStats] = []
        self._path = path

    def __enter__(self) -> Self:
        self._recorder, self._process = Recorder(), os.getpid()
        try:
            if self._path is not None:
                self._path.open("a").close()  # A bad path should not cost a whole run.
        except BaseException:
            self._recorder.close_logs()
            raise
        run_locked(_attach, self._recorder)
        return self

    def __exit__(self, *exception: object) -> None:
        recorder = self._recorder
        del self._recorder
        run_locked(_detach, recorder)
        end = time.perf_counter_ns()
        report = Report(recorder, recorder.close_logs(), end)
        self.dispatches, self.pipelines = report.dispatches, report.pipelines
        if self._path is not None and self._process == os.getpid():
            write = write_page if self._path.suffix.lower() == ".html" else write_perfetto
            with self._path.open("w", encoding="utf-8") as file:
                write(report, file)


def _attach(recorder: Recorder) -> None:
    observe_all(recorder)
    signal_observers[recorder.signalled] = pipeline_observers[recorder] = None
    for backend in backends:
        recorder.compiled(backend.dispatch_names())


def _detach(recorder: Recorder) -> None:
    stop_observing_all(recorder)
    signal_observers.pop(recorder.signalled, None)
    pipeline_observers.pop(recorder, None)


def trace(path: str | os.PathLike[str] | None) -> Trace:
    """Record what every device does during a `with` block, and write that to `path` at its end.

    A path that ends in ".html" gets a page of its own; any other, JSON for Perfetto. None writes
    nothing. One trace can be open at a time.
    """
    if path is not None and not isinstance(path, str | os.PathLike):
        raise InputError(f"trace takes a path or None, but got {type(path).__name__}")
    return Trace(None if path is None else Path(path).absolute())
