"""Stages and filters that are functions: plain ones on lanes or in processes, and async ones."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from types import CoroutineType
from typing import Any

from ..queues.timeline.critical_section import Action
from ..support.nests import snapshot
from .items import DROPPED, Item
from .options import Kind, Stage
from .run import Run
from .runners import MapRunner, worker_processes
from .windows import Window
from .work import Crew, LoopTask


class FunctionRunner(MapRunner):
    def __init__(self, run: Run, window: Window, stage: Stage) -> None:
        width = min(stage.workers or 1, window.size)
        super().__init__(run, window, stage, width, run.ordered and width == 1)
        self._is_async, self._filters = stage.is_async, stage.kind is Kind.FILTER
        lanes = run.lanes(width, "stage")
        self._crew = Crew(run, lanes, f"call {stage.name}", self._call, self._called)
        self._workers = worker_processes(run, stage) if stage.processes else None

    def _start(self, item: Item) -> None:
        if self._is_async:
            self._spawn(item, lambda: self._stage.target(*self.fields.arguments(item.value)))
        else:
            self._crew.start(item)

    def _call(self, item: Item) -> Any:
        """On a lane."""
        value = item.value
        arguments = self.fields.arguments(value)
        if self._workers is not None:
            return self._kept(value, self._workers.call(arguments), is_own=True)
        result = self._run.context.copy().run(self._stage.target, *arguments)
        if type(result) is CoroutineType:  # Such as from `lambda url: fetch(url)`.
            self._run.waker()
            return result
        return self._kept(value, result)

    def _called(self, item: Item, result: Any, error: BaseException | None) -> None:
        if type(result) is CoroutineType:
            self._spawn(item, lambda: result, result.close)
        else:
            self._tried(item, result, error)

    def _spawn(
        self, item: Item, start: Callable[[], Awaitable[Any]], discard: Action = lambda: None
    ) -> None:
        async def call() -> Any:
            return self._kept(item.value, await start())

        def done(result: Any, error: BaseException | None) -> None:
            discard()
            self._tried(item, result, error)

        task = LoopTask(self._run, call, done)
        if self._stage.timeout is not None:
            task.limit(self._meter.name, self._stage.timeout)

    def _kept(self, value: Any, result: Any, is_own: bool = False) -> Any:
        if self._filters:
            return value if result else DROPPED
        # A function may fill the same array again for its next item.
        return self.fields.merged(value, result if is_own or result is value else snapshot(result))
