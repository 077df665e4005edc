"""`pipeline`, and the blocks that run one."""

from __future__ import annotations

import contextlib
import enum
import os
import time
from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Sized
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from ..errors import InputError
from ..queues.loops.current import no_loop, running_waker
from ..queues.loops.lanes import Lanes, ThreadLanes
from ..queues.loops.wakers import Waker
from ..queues.timeline.critical_section import run_locked
from ..queues.timeline.sites import Site, caller_site
from ..runtime.devices import Device, substitute_default
from ..support.checks import whole_number
from .batches import Batcher
from .delivery import AsyncResults, Delivery, Results
from .expansions import Expander
from .functions import FunctionRunner
from .layout import default_window, pair_batches, window_sizes
from .meters import Meters
from .modules import ModuleRunner
from .options import AnyStage, Batch, Kind, Stage, Unbatch, stage
from .reuse import is_stored
from .run import Run
from .runners import MapRunner
from .sources import Source
from .unbatching import Unbatcher
from .waiting import SpareLoop, join_idle
from .windows import Window

if TYPE_CHECKING:
    from .commits import Commit, Committer

GRACE_SECONDS = 1.0
"""How long leaving a block waits for user code that is still running. That cannot be stopped, and
it may be waiting for something that happens only after the block."""


class _Default(enum.Enum):
    NOT_GIVEN = enum.auto()


def pipeline(
    source: Iterable[Any] | AsyncIterable[Any],
    *stages: AnyStage | Callable[..., Any],
    window: int | None = None,
    ordered: bool = True,
    on_error: Literal["raise", "return"] = "raise",
    with_source: bool = False,
    progress: bool | str = False,
    checkpoint: str | os.PathLike[str] | None = None,
    commit: Commit | _Default | None = _Default.NOT_GIVEN,
    key: Callable[[Any], object] | None = None,
) -> Pipeline:
    """Send each item of `source` through `stages`, which overlap. Use it in `async with` or `with`.

    A stage is a module, a plain function (run on a thread), an async function, or what `stage`,
    `flat_map`, `filter`, `batch` or `unbatch` gives. At most `window` items are between the source
    and the consumer, besides those in batches. Results come in the source's order, or if not
    `ordered`, as they finish. With `on_error="return"`, an error takes the place of its item's
    result. `with_source` gives (source item, result). `progress` shows a bar, and may be its label.

    The file `checkpoint` records which source items are done, and a later run skips those. It needs
    `commit`: a plain or async function that makes what the consumer has stored durable, or None if
    each result is durable before the next is asked for. It is called about once a second and at the
    end, and items are recorded only once it has returned. Items are known by their positions, or
    by what `key(item)` gives. With `key`, the source may change, and failed items are tried again.

    Leaving the block cancels whatever is in flight.
    """
    if not isinstance(source, Iterable | AsyncIterable) and not hasattr(source, "__getitem__"):
        hint = "; call it to get one" if callable(source) else ""
        raise InputError(f"the source must be an iterable, but got {type(source).__name__}{hint}")
    if on_error not in ("raise", "return"):
        raise InputError(f"on_error= is 'raise' or 'return', but got {on_error!r}")
    _check_checkpoint(checkpoint, commit, key)
    steps = [each if isinstance(each, AnyStage) else stage(each) for each in stages]
    if window is None:
        window = default_window(steps)
    return Pipeline(
        source,
        steps,
        pair_batches(steps),
        whole_number("window", window, 1),
        ordered,
        on_error == "raise",
        with_source,
        progress,
        None if checkpoint is None else Path(checkpoint).absolute(),
        None if isinstance(commit, _Default) else commit,
        key,
        caller_site(),
    )


def _check_checkpoint(checkpoint: object, commit: object, key: object) -> None:
    if key is not None and not callable(key):
        raise InputError(f"key= takes a function, as in key=lambda row: row['id'], but got {key!r}")
    if commit not in (None, _Default.NOT_GIVEN) and not callable(commit):
        raise InputError(f"commit= takes a function or None, but got {type(commit).__name__}")
    if checkpoint is None:
        if callable(commit) or key is not None:
            option = "commit" if key is None else "key"
            raise InputError(f"{option}= is for a checkpoint, so it needs checkpoint= too")
    elif not isinstance(checkpoint, str | os.PathLike):
        raise InputError(f"checkpoint= takes a path, but got {type(checkpoint).__name__}")
    elif commit is _Default.NOT_GIVEN:
        raise InputError(
            "checkpoint= needs commit=, or a kill would lose results that are recorded as done but "
            "still in a buffer. Give a function that makes what you have stored durable, such as "
            "commit=file.flush or commit=db.commit, or commit=None if each result is durable "
            "before you ask for the next"
        )


@dataclass(repr=False, eq=False)
class Pipeline:
    """What `pipeline` returns. Nothing runs until its block is entered."""

    _source: Any
    _stages: list[AnyStage]
    _unbatches: dict[int, int]
    _window: int
    _ordered: bool
    _raises: bool
    _with_source: bool
    _progress: bool | str
    _checkpoint: Path | None
    _commit: Commit | None
    _key: Callable[[Any], object] | None
    _site: Site
    _run: Run | None = None
    _committer: Committer | None = None
    _cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    async def __aenter__(self) -> AsyncResults:
        waker = running_waker() or no_loop()
        return AsyncResults(*self._start(lambda: waker), waker)

    async def __aexit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        import anyio

        with self._leaving(kind) as run:
            if run is not None:
                with anyio.CancelScope(shield=True):
                    await run.idle.wait(run.is_idle, GRACE_SECONDS)
                for is_over in self._last_commit():
                    await run.results.wait(is_over)

    def __enter__(self) -> Results:
        loop = SpareLoop()
        return Results(*self._start(loop.waker, loop.close))

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        with self._leaving(kind) as run:
            if run is not None:
                run.idle.block(run.is_idle, GRACE_SECONDS)
                for is_over in self._last_commit():
                    run.results.block(is_over)

    def __iter__(self) -> NoReturn:
        raise InputError("a pipeline runs in a block: `with tl.pipeline(...) as results:`")

    def __aiter__(self) -> NoReturn:
        raise InputError("a pipeline runs in a block: `async with tl.pipeline(...) as results:`")

    def _start(
        self, waker: Callable[[], Waker], close_loop: Callable[[], None] = lambda: None
    ) -> tuple[Run, Delivery]:
        if self._run is not None:
            raise InputError("this pipeline is running already")
        functions = [each for each in self._stages if isinstance(each, Stage)]
        devices = [each.module.loaded.device for each in functions if each.module is not None]
        budgets = (device.device_state.budget for device in devices)
        budget = min(budgets, key=lambda each: each.limit, default=None)
        run = Run(waker, _simulated(devices), self._ordered, self._raises, Meters(time.monotonic))
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(close_loop)
            self._committer = committer = self._open_checkpoint(run, cleanup)
            windows: list[Window] = []
            cleanup.callback(run_locked, _clear, run, windows)
            delivery = self._connect(run, windows)
            # A function may write to the user's arrays. A module needs ones that do not change.
            starts_with_module = isinstance(windows[0].receivers[0], ModuleRunner)
            copies = starts_with_module or not is_stored(self._source)
            source = Source(
                run, windows[0], self._source, self._with_source, copies, budget, committer
            )
            windows[0].feeder = source
            cleanup.callback(run_locked, source.close)
            if self._progress:
                from .display import Display

                label = self._progress if isinstance(self._progress, str) else ""
                total = len(self._source) if isinstance(self._source, Sized) else None
                cleanup.enter_context(Display(label, total, run.meters))
            if isinstance(self._source, AsyncIterable) or any(each.is_async for each in functions):
                waker()
            run_locked(source.start)
            self._run, self._cleanup = run, cleanup.pop_all()
        return run, delivery

    def _open_checkpoint(self, run: Run, cleanup: contextlib.ExitStack) -> Committer | None:
        if self._checkpoint is None:
            return None
        from .checkpoint import Checkpoint  # Only now: Python may have been built without SQLite.
        from .commits import Committer

        checkpoint = Checkpoint(self._checkpoint, [each.name for each in self._stages], self._key)
        cleanup.callback(checkpoint.close)
        committer = Committer(run, checkpoint, self._commit)
        cleanup.callback(run_locked, committer.give_up)
        return committer

    def _last_commit(self) -> Iterator[Callable[[], bool]]:
        """Commit what a `break` has left. Gives each condition that must be waited for."""
        while self._committer is not None and not run_locked(self._committer.is_settled):
            self._committer.attend()
            yield self._committer.is_free

    def _connect(self, run: Run, windows: list[Window]) -> Delivery:
        """Make the windows, each with the stages that its items go through."""
        for size in window_sizes(self._stages, self._window):
            windows.append(Window(run, size, windows[-1] if windows else None))
        window, *later = windows
        inputs: list[Window] = []
        for place, each in enumerate(self._stages):
            inputs.append(window)
            if isinstance(each, Stage) and each.kind is not Kind.FLAT_MAP:
                window.receivers.append(
                    FunctionRunner(run, window, each)
                    if each.module is None
                    else ModuleRunner(run, window, each, each.module, self._site)
                )
                continue
            output = later.pop(0)
            feeder: Batcher | Unbatcher | Expander
            if isinstance(each, Batch):
                is_undone = place in self._unbatches.values()
                feeder = Batcher(run, window, each, output, self._with_source, is_undone)
            elif isinstance(each, Unbatch):
                feeder = Unbatcher(run, window, inputs[self._unbatches[place]], output)
            else:
                feeder = Expander(run, window, each, output)
            output.feeder = feeder
            window.receivers.append(feeder)
            window = output
        delivery = Delivery(run, window, self._with_source, self._committer)
        window.receivers.append(delivery)
        for window in windows:
            for runner, following in pairwise(window.receivers):
                assert isinstance(runner, MapRunner)
                runner.following = following
        return delivery

    @contextlib.contextmanager
    def _leaving(self, kind: type[BaseException] | None) -> Iterator[Run | None]:
        """Stops the run, and gives it if it is to be waited for."""
        run, self._run = self._run, None
        assert run is not None
        with self._cleanup:
            run_locked(run.stop)
            # The exception may be that of a failed write, or have rolled a transaction back.
            if kind is not None and self._committer is not None:
                run_locked(self._committer.give_up)
            waits = kind not in (KeyboardInterrupt, GeneratorExit)
            yield run if waits else None
            if waits and run.is_idle():
                join_idle(run_locked(run.close_lanes), GRACE_SECONDS)


def _simulated(devices: list[Device]) -> Lanes | None:
    """The lanes of the simulator that the pipeline runs under, if there is one."""
    hosts = (each.device_state.lanes.host for each in (substitute_default.get(), *devices) if each)
    return next((lanes for lanes in hosts if not isinstance(lanes, ThreadLanes)), None)


def _clear(run: Run, windows: list[Window]) -> None:
    """Let go of the items and the threads."""
    run.stop()
    run.close_lanes()
    for window in windows:
        for receiver in window.receivers:
            receiver.clear()
