"""What `explore` needs to know of asyncio's tasks and executors."""

import asyncio
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

from .patching import replace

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


async def holds() -> bool:
    loop, findings = asyncio.get_running_loop(), []
    call_soon, resumed = loop.call_soon, []

    def spy(callback: Any, *args: Any, context: Any = None) -> asyncio.Handle:
        resumed.append(task_resumed_by(callback))
        return call_soon(callback, *args, context=context)

    async def fail() -> None:
        findings.append(main is not None and is_gathering(awaited_by(main)))
        raise ValueError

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
    run_handle(UnlistedTimer(0, findings.append, [True], loop))
    return findings == [True] * 7
