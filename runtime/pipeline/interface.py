"""`pipeline` and `stage`, and the blocks that run them."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator, Sized
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn

from ...checks import check_priority, check_timeout, whole_number
from ...errors import InputError
from ...queues.loops.current import no_loop, running_waker
from ...queues.loops.wakers import Waker
from ...queues.timeline.sites import Site, caller_site
from ..module import Module
from .run import END, NOT_YET, Receiver, Run
from .sources import start_reading
from .stages import FunctionRunner, ModuleRunner, Runner, Stage
from .waiting import SpareLoop

DEFAULT_WINDOW = 32
GRACE_SECONDS = 1.0
"""How long leaving a block waits for user code that is still running. That cannot be stopped, and
it may be waiting for something that happens only after the block."""


def stage(
    target: Callable[..., Any],
    workers: int | None = None,
    *,
    function: str | None = None,
    priority: int = 0,
    timeout: float | None = None,
) -> Stage:
    """A pipeline stage with options.

    `workers` is how many items it has at once: by default one for a function, and the whole window
    for a module. The other options are those of `Module.invoke`, and only for a module.
    """
    if not callable(target):
        raise InputError(f"a stage is a module or a function, but got {type(target).__name__}")
    if isinstance(target, Module):
        target.loaded.entry(function)
    elif (function, priority, timeout) != (None, 0, None):
        raise InputError("function=, priority= and timeout= are only for a stage that is a module")
    return Stage(
        target,
        None if workers is None else whole_number("workers", workers, 1),
        function,
        check_priority(priority),
        check_timeout(timeout),
    )


def pipeline(
    source: Iterable[Any] | AsyncIterable[Any],
    *stages: Stage | Callable[..., Any],
    window: int | None = None,
    ordered: bool = True,
    on_error: Literal["raise", "return"] = "raise",
    with_source: bool = False,
    progress: bool | str = False,
) -> Pipeline:
    """Send each item of `source` through `stages`, which overlap. Use it in `async with` or `with`.

    A stage is a module, a plain function (run on a thread) or an async function. At most `window`
    items are between the source and the consumer. Results come in the source's order, or if not
    `ordered`, as they finish. With `on_error="return"`, an error takes the place of its item's
    result. `with_source` gives (source item, result). `progress` shows a bar, and may be its label.

    Leaving the block cancels whatever is in flight.
    """
    if not isinstance(source, Iterable | AsyncIterable) and not hasattr(source, "__getitem__"):
        hint = "; call it to get one" if callable(source) else ""
        raise InputError(f"the source must be an iterable, but got {type(source).__name__}{hint}")
    if on_error not in ("raise", "return"):
        raise InputError(f"on_error= is 'raise' or 'return', but got {on_error!r}")
    steps = [each if isinstance(each, Stage) else stage(each) for each in stages]
    if window is None:
        window = max(DEFAULT_WINDOW, 2 * sum(step.workers or 1 for step in steps))
    window = whole_number("window", window, 1)
    raises = on_error == "raise"
    return Pipeline(source, steps, window, ordered, raises, with_source, progress, caller_site())


@dataclass(repr=False, eq=False)
class Pipeline:
    """What `pipeline` returns. Nothing runs until its block is entered."""

    _source: Any
    _stages: list[Stage]
    _window: int
    _ordered: bool
    _raises: bool
    _with_source: bool
    _progress: bool | str
    _site: Site
    _run: Run | None = None
    _cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    async def __aenter__(self) -> AsyncIterator[Any]:
        waker = running_waker() or no_loop()
        return _AsyncResults(self._start(lambda: waker), waker)

    async def __aexit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        import anyio

        with self._leaving(kind) as run, anyio.CancelScope(shield=True):
            if run is not None:
                await run.idle.wait(run.is_idle, GRACE_SECONDS)

    def __enter__(self) -> Iterator[Any]:
        loop = SpareLoop()
        return _BlockingResults(self._start(loop.waker, loop.close))

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        with self._leaving(kind) as run:
            if run is not None:
                run.idle.block(run.is_idle, GRACE_SECONDS)

    def __iter__(self) -> NoReturn:
        raise InputError("a pipeline runs in a block: `with tl.pipeline(...) as results:`")

    def __aiter__(self) -> NoReturn:
        raise InputError("a pipeline runs in a block: `async with tl.pipeline(...) as results:`")

    def _start(self, waker: Callable[[], Waker], close: Callable[[], None] = lambda: None) -> Run:
        if self._run is not None:
            raise InputError("this pipeline is running already")
        modules = [step.target for step in self._stages if isinstance(step.target, Module)]
        budgets = (module.loaded.device.ledger.budget for module in modules)
        budget = min(budgets, key=lambda each: each.limit, default=None)
        run = Run(waker, self._window, budget, self._ordered, self._raises, self._with_source)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(close)
            following: Receiver = run
            for step in reversed(self._stages):
                following = runner = self._runner(run, step, following)
                cleanup.callback(runner.close)
            run.first = following
            if self._progress:
                from .progress import Bar

                label = self._progress if isinstance(self._progress, str) else ""
                total = len(self._source) if isinstance(self._source, Sized) else None
                cleanup.enter_context(Bar(label, total, lambda: run.delivered))
            cleanup.callback(run.stop)
            start_reading(run, self._source)
            self._run, self._cleanup = run, cleanup.pop_all()
        return run

    def _runner(self, run: Run, step: Stage, following: Receiver) -> Runner:
        if isinstance(step.target, Module):
            return ModuleRunner(run, step, following, self._site)
        return FunctionRunner(run, step, following)

    @contextlib.contextmanager
    def _leaving(self, kind: type[BaseException] | None) -> Iterator[Run | None]:
        """Stops the run, and gives it if it is to be waited for."""
        run, self._run = self._run, None
        assert run is not None
        with self._cleanup:
            run.stop()
            yield None if kind in (KeyboardInterrupt, GeneratorExit) else run


class _AsyncResults:
    def __init__(self, run: Run, waker: Waker) -> None:
        self._run, self._waker = run, waker

    def __aiter__(self) -> _AsyncResults:
        return self

    async def __anext__(self) -> Any:
        # Before the result is taken, so that a cancellation cannot lose it.
        run = self._run
        if run.has_news():
            await self._waker.checkpoint()
        while (result := run.take()) is NOT_YET:
            await run.results.wait(run.has_news)
        if result is END:
            raise StopAsyncIteration
        return result


class _BlockingResults:
    def __init__(self, run: Run) -> None:
        self._run = run

    def __iter__(self) -> _BlockingResults:
        return self

    def __next__(self) -> Any:
        run = self._run
        while (result := run.take()) is NOT_YET:
            run.results.block(run.has_news)
        if result is END:
            raise StopIteration
        return result
