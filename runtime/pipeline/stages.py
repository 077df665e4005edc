"""The stages of a running pipeline. Whichever thread finishes an item moves it on."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from types import CoroutineType
from typing import Any

from ...errors import Cancelled, Overloaded
from ...queues.fence import REACHED, Watch
from ...queues.loops.deadlines import Deadline
from ...queues.loops.lanes import ThreadLanes
from ...queues.observers import AUDIENCE
from ...queues.operation import Site
from ...queues.ops.host_call import is_async
from ...queues.pending import Pending
from ...queues.timeline.callbacks import LOCK
from ..calls.call import Call
from ..calls.compiled import Entry
from ..calls.inline import run_inline
from ..calls.signature import Outputs
from ..module import Module, run_observed
from .items import Item, Line, snapshot
from .run import Receiver, Run

RETRY_SECONDS = 0.005
"""How long a module stage waits before it submits again to a device that was full."""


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
                except Overloaded:
                    self._postpone(item)
                    return
                except BaseException as error:
                    self._finish(item, None, error)

    def _start(self, item: Item) -> None:
        raise NotImplementedError

    def _postpone(self, item: Item) -> None:
        """The device is full. `_pumping` stays set meanwhile, so that no item overtakes."""

        def resume() -> None:
            with LOCK:
                # All at once, or another thread could start the item while it holds a place.
                self._vacate(item)
                self._line.put_back(item)
                self._pumping = False
            self._pump()

        Deadline(RETRY_SECONDS, resume)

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
        self._lanes = ThreadLanes(width, "timelane-stage")

    def _start(self, item: Item) -> None:
        if self._is_async:
            self._spawn(item, functools.partial(self._function, item.value))
        else:
            self._lanes.put(functools.partial(self._call, item))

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
        return result if result is item.value else snapshot(result)[0]

    def close(self) -> None:
        super().close()
        self._lanes.close()


class ModuleRunner(Runner):
    """Calls a module. If another follows, that gets the call before it has finished."""

    def __init__(self, run: Run, stage: Stage, following: Receiver, site: Site) -> None:
        assert isinstance(stage.target, Module)
        self._module, self._stage, self._site = stage.target, stage, site
        has_state = bool(self._module._entry(stage.function).variables)
        ordered = run.ordered and (has_state or stage.workers == 1)
        super().__init__(run, stage.workers or run.window, ordered, following)
        self._chains = isinstance(following, ModuleRunner)

    def _start(self, item: Item) -> None:
        module, stage, run = self._module, self._stage, self._run
        entry = module._entry(stage.function)
        inputs = _arguments(item.value, entry)
        if entry.may_inline and not stage.priority and stage.timeout is None:
            run_now = run_observed if AUDIENCE.observers else run_inline
            result = run_now(entry, module._instance.device, inputs)
            if result is not None:
                self._finish(item, result, None)
                return
        waker = run.waker() if entry.has_host_calls else None
        call = run.context.copy().run(module._call, entry, self._site, waker, False, stage.priority)
        # The arrays are the pipeline's own, so the call borrows them, and waits for its memory.
        call.begin(inputs, False, REACHED, None, stage.timeout)
        chained = self._chains and not call.settled
        if chained:
            item.value = _promised(call, entry)
        settled = functools.partial(self._settled, item, call, chained)
        cancel = functools.partial(_cancel, call)
        with LOCK:
            run.work[self, item] = cancel
            over = call.settled
            if not over:
                Watch(call.fence, settled)
        if chained:
            self._following.offer(item)
        if over:
            settled(None)
        elif run.stopped:
            cancel()

    def _settled(self, item: Item, call: Call, chained: bool, _: object) -> None:
        if chained:
            self._release(item)
        else:
            # The root error, even if it arose in an earlier module: it is this item's own.
            self._finish(item, call.result, call._error)


def _cancel(call: Call) -> None:
    call.cancel(Cancelled(f"the pipeline of the {call.label()} was left"))


def _promised(call: Call, entry: Entry) -> Any:
    """What `call` will give, with a `Pending` in the place of each array."""
    pending, names = Pending(call), entry.signature.output_names
    return Outputs([pending[name] for name in names], names) if len(names) > 1 else pending


def _arguments(value: Any, entry: Entry) -> tuple[Any, ...]:
    names = entry.signature.input_names
    if isinstance(value, Outputs) and set(value._fields) == set(names):
        return tuple(value[name] for name in names)
    return value if isinstance(value, tuple) else (value,)
