"""The stages of a running pipeline. Whichever thread finishes an item moves it on."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from types import CoroutineType
from typing import Any

from ...errors import Cancelled, Overloaded
from ...nests import snapshot
from ...queues.loops.lanes import ThreadLanes
from ...queues.loops.timers import Timer
from ...queues.ops.host_call import is_async
from ...queues.pending import Pending
from ...queues.timeline.sites import Site
from ...queues.timeline.steps import Action, after_step, step
from ..calls.beginning import begin
from ..calls.call import Call
from ..calls.entry import Entry
from ..calls.signature import Outputs
from ..module import Module
from .items import Item, Line
from .run import RETRY_SECONDS, Receiver, Run
from .waiting import LOCK


@dataclass(frozen=True)
class Stage:
    """A step of a pipeline with its options, from `stage`."""

    target: Callable[..., Any]
    workers: int | None = None
    function: str | None = None
    priority: int = 0
    timeout: float | None = None


class Runner:
    """Starts up to `width` items at a time. Those that have failed only pass through."""

    def __init__(self, run: Run, width: int, ordered: bool, following: Receiver) -> None:
        self._run = run
        self._free = width
        self._line = Line(ordered)
        self._following = following
        self._pumping = False

    def offer(self, item: Item) -> None:
        with LOCK:
            if self._run.stopped:
                return
            self._line.add(item)
        self._pump()

    def _pump(self) -> None:
        """One thread at a time starts items, which keeps them in order and the stack shallow."""
        run, line, mine = self._run, self._line, False
        while True:
            with LOCK:
                if self._pumping and not mine:
                    return
                mine = self._pumping = bool(self._free and line.is_ready() and not run.stopped)
                if not mine:
                    return
                item = line.take()
                starts = item.error is None and item.index < run.cutoff
                if starts:
                    self._free -= 1
                    run.work[self, item] = None
            if item.error is not None:
                self._following.offer(item)
            elif starts:
                try:
                    self._start(item)
                except BaseException as error:
                    if isinstance(error, Overloaded) and self._postpone(item):
                        return
                    self._finish(item, None, error)

    def _start(self, item: Item) -> None:
        raise NotImplementedError

    def _postpone(self, item: Item) -> bool:
        """The device is full. `_pumping` stays set meanwhile, so that no item overtakes."""

        def resume() -> None:
            with LOCK:
                # All at once, or another thread could start the item while it holds a place.
                self._vacate(item)
                self._line.put_back(item)
                self._pumping = False
            self._pump()

        try:
            step(Timer, RETRY_SECONDS, _Afterwards(resume))
        except Overloaded:
            return False
        return True

    def _finish(self, item: Item, result: Any, error: BaseException | None) -> None:
        if error is None:
            item.value = result
        else:
            self._run.fail(item, error)
        self._following.offer(item)
        self._release(item)

    def _release(self, item: Item) -> None:
        self._vacate(item)
        self._pump()

    def _vacate(self, item: Item) -> None:
        with LOCK:
            self._free += 1
            self._run.retire((self, item))

    def close(self) -> None:
        with LOCK:
            self._line.clear()


class FunctionRunner(Runner):
    """Runs a plain function on threads of its own, or an async one as tasks."""

    def __init__(self, run: Run, stage: Stage, following: Receiver) -> None:
        width = min(stage.workers or 1, run.window)
        super().__init__(run, width, run.ordered and width == 1, following)
        self._function = stage.target
        self._is_async = is_async(stage.target)
        self._lanes = ThreadLanes(width, "stage")

    def _start(self, item: Item) -> None:
        if self._is_async:
            self._spawn(item, functools.partial(self._function, item.value))
        else:
            finish = functools.partial(self._finish, item, None)
            step(self._lanes.put, _Job(functools.partial(self._call, item), finish))

    def _call(self, item: Item) -> None:
        if self._run.stopped:
            self._release(item)
            return
        try:
            result = self._run.context.copy().run(self._function, item.value)
            if type(result) is CoroutineType:  # Such as from `lambda url: fetch(url)`.
                self._spawn(item, lambda: result, result.close)
                return
            kept = self._keep(item, result)
        except BaseException as error:
            self._finish(item, None, error)
        else:
            self._finish(item, kept, None)

    def _spawn(
        self, item: Item, start: Callable[[], Any], discard: Callable[[], None] = lambda: None
    ) -> None:
        async def call() -> Any:
            return self._keep(item, await start())

        def done(result: Any, error: BaseException | None) -> None:
            discard()
            self._finish(item, result, error)

        self._run.spawn((self, item), call, done)

    def _keep(self, item: Item, result: Any) -> Any:
        """A function may fill the same array again for its next item."""
        return result if result is item.value else snapshot(result)

    def close(self) -> None:
        super().close()
        step(self._lanes.close)


class ModuleRunner(Runner):
    """Calls a module. If another follows, that gets the call before it has finished."""

    def __init__(self, run: Run, stage: Stage, following: Receiver, site: Site) -> None:
        assert isinstance(stage.target, Module)
        self._module, self._stage, self._site = stage.target, stage, site
        has_state = bool(self._module.loaded.entry(stage.function).variables)
        ordered = run.ordered and (has_state or stage.workers == 1)
        super().__init__(run, stage.workers or run.window, ordered, following)
        self._chains = isinstance(following, ModuleRunner)

    def _start(self, item: Item) -> None:
        loaded, stage, run = self._module.loaded, self._stage, self._run
        entry = loaded.entry(stage.function)
        waker = run.waker() if entry.has_host_calls else None
        # The arrays are the pipeline's own, so the call borrows them, and waits for its memory.
        inputs = _arguments(item.value, entry)
        options = None, None, stage.priority, stage.timeout
        call = run.context.copy().run(begin, loaded.instance, entry, inputs, waker, *options)
        if not isinstance(call, Call):
            self._finish(item, entry.signature.pack(call[0]), None)
            return
        call.site = self._site
        step(call.submit)
        if call.is_settled:
            self._settled(item, call, chained=False)
            return
        cancel = functools.partial(_cancel, call)
        with LOCK:
            run.work[self, item], run.calls[call] = cancel, None
        if self._chains:
            item.value = _promised(call, entry)
            self._following.offer(item)
        settled = functools.partial(self._settled, item, call, self._chains)
        step(_when_settled, call, _Afterwards(settled))
        if run.stopped:
            cancel()

    def _settled(self, item: Item, call: Call, chained: bool) -> None:
        self._run.calls.pop(call, None)
        if chained:
            self._release(item)
        elif call.error is None:
            self._finish(item, call.signature.pack(call.hand_over()), None)
        else:  # The root error, even if it arose in an earlier module: it is this item's own.
            self._finish(item, None, call.error)


class _Afterwards:
    """Is called in a step, and then runs `action` once, outside it."""

    def __init__(self, action: Action) -> None:
        self._actions = [action]

    def __call__(self, error: BaseException | None = None) -> None:
        after_step(self._run)

    def _run(self) -> None:
        if self._actions:
            self._actions.pop()()


class _Job:
    """A plain function's work on one item, as a task for a lane."""

    def __init__(self, run: Action, fail: Callable[[BaseException], object]) -> None:
        self._run, self._fail = run, fail

    def claim(self) -> bool:
        return True

    def run(self) -> None:
        self._run()

    def abandon(self, error: BaseException) -> None:
        _Afterwards(functools.partial(self._fail, error))()


def _when_settled(call: Call, watcher: _Afterwards) -> None:
    if call.is_settled:
        watcher()
    else:
        call.watch(1, watcher)


def _cancel(call: Call) -> None:
    step(call.fail, Cancelled(f"the pipeline of the {call.label()} was left"))


def _promised(call: Call, entry: Entry) -> Any:
    """What `call` will give, with a `Pending` in the place of each array."""
    pending, names = Pending(call), entry.signature.output_names
    return Outputs([pending[name] for name in names], names) if len(names) > 1 else pending


def _arguments(value: Any, entry: Entry) -> tuple[Any, ...]:
    names = entry.signature.input_names
    if isinstance(value, Outputs) and set(value.keys()) == set(names):
        return tuple(value[name] for name in names)
    return value if isinstance(value, tuple) else (value,)
