"""What `explore` needs to know of asyncio's tasks and executors, and of anyio's on top of them."""

import asyncio
import sys
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

from .patching import replace

ANYIO = "anyio._backends._asyncio"
_RESUMERS = {"TaskStepMethWrapper", "task_wakeup", "__step", "__wakeup"}


def task_resumed_by(callback: object) -> "asyncio.Task[Any] | None":
    """The task that a callback of the loop runs, if it is a task's own."""
    task = getattr(callback, "__self__", None)
    is_resumer = getattr(callback, "__name__", type(callback).__name__) in _RESUMERS
    return task if is_resumer and hasattr(task, "get_coro") else None


def awaited_by(task: "asyncio.Task[Any]") -> object:
    return task._fut_waiter  # type: ignore[attr-defined]


def is_gathering(future: object) -> bool:
    return type(future).__name__ == "_GatheringFuture"


def has_unretrieved_error(task: "asyncio.Task[Any]") -> bool:
    return task._log_traceback


def run_handle(handle: asyncio.Handle) -> None:
    """Run it in its context. What it raises goes to the loop's `call_exception_handler`."""
    handle._run()


class UnlistedTimer(asyncio.TimerHandle):
    """A timer that is not among its loop's own, so the loop is not told when it is cancelled."""

    __slots__ = ()
    cancel = asyncio.Handle.cancel


def width_of(executor: ThreadPoolExecutor) -> int:
    return executor._max_workers


def chosen_default_executor(loop: object) -> Executor | None:
    """What `set_default_executor` was given. uvloop does not show it."""
    executor = getattr(loop, "_default_executor", None)
    return None if getattr(executor, "_thread_name_prefix", None) == "asyncio" else executor


def is_shielded_by_anyio(task: "asyncio.Task[Any]") -> bool:
    state = sys.modules[ANYIO]._task_states.get(task) if ANYIO in sys.modules else None
    scope = state and state.cancel_scope
    while scope is not None and not scope.shield:
        scope = scope._parent_scope
    return scope is not None


def cancel_alone(task: "asyncio.Task[Any]") -> None:
    """Cancel `task`. In one of anyio's groups, a plain `cancel` would take the others along."""
    frame = getattr(task.get_coro(), "cr_frame", None)
    is_anyios = frame is not None and frame.f_code.co_qualname == "TaskHandle._run_coro"
    (frame.f_locals["self"] if frame and is_anyios else task).cancel()


def route_anyio_threads(
    undo: ExitStack, start: Callable[[Callable[..., object], Callable[[], object]], bool]
) -> None:
    """Offer each call of `anyio.to_thread` to `start(function, body)`, which says if it took it."""
    import anyio._backends._asyncio

    backend: Any = anyio._backends._asyncio
    real = backend.WorkerThread

    class OneCall(real):  # type: ignore[misc, valid-type]
        def start(self) -> None:
            self.queue, self.stopping = SimpleNamespace(put_nowait=self._take), True

        def _take(self, call: Any) -> None:
            self.queue = SimpleNamespace(get=[None, call].pop, task_done=int, put_nowait=bool)
            self.root_task.remove_done_callback(self.stop)
            self.workers.discard(self)
            if not start(call[1], self.run):
                real.start(self)

    for worker in list(backend._threadpool_idle_workers.get(())):
        worker.stop()
    replace(undo, backend, "WorkerThread", OneCall)


async def holds() -> bool:
    import anyio

    loop, findings = asyncio.get_running_loop(), []
    call_soon, resumed = loop.call_soon, []

    def spy(callback: Any, *args: Any, context: Any = None) -> asyncio.Handle:
        resumed.append(task_resumed_by(callback))
        return call_soon(callback, *args, context=context)

    def run_here(function: object, body: Callable[[], object]) -> bool:
        findings.append(function is int)
        return bool(executor.submit(body))

    async def fail() -> None:
        findings.append(main is not None and is_gathering(awaited_by(main)))
        raise ValueError

    async def shielded() -> None:
        task = asyncio.current_task()
        assert task is not None
        with anyio.CancelScope(shield=True):
            findings.append(is_shielded_by_anyio(task))
        findings.append(not is_shielded_by_anyio(task))
        cancel_alone(task)
        await anyio.sleep_forever()

    main = asyncio.current_task()
    with ExitStack() as undo, ThreadPoolExecutor(3) as executor:
        replace(undo, loop, "call_soon", spy)
        task = loop.create_task(fail())
        task.add_done_callback(lambda _: findings.append(has_unretrieved_error(task)))
        await asyncio.gather(task, return_exceptions=True)
        first, *callbacks, last = resumed  # How many callbacks `gather` has varies by release.
        findings.append((first, set(callbacks), last) == (task, {None}, main))
        findings.append(not has_unretrieved_error(task))
        loop.set_default_executor(executor)
        findings += [chosen_default_executor(loop) is executor, width_of(executor) == 3]
        route_anyio_threads(undo, run_here)
        findings.append(await anyio.to_thread.run_sync(int, "7") == 7)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(shielded)
    run_handle(UnlistedTimer(0, findings.append, [True], loop))
    return findings == [True] * 11
