"""Reads the source of a pipeline, as fast as its window allows."""

from collections.abc import AsyncIterable, AsyncIterator, Iterator
from types import AsyncGeneratorType, GeneratorType
from typing import Any

from ...platform import start_thread
from .run import END, RETRY_SECONDS, Run
from .waiting import LOCK


def start_reading(run: Run, source: Any) -> None:
    """An async source is read by a task, and a plain one by a thread, as it may block."""
    key = object()

    def done(_: object, error: BaseException | None) -> None:
        run.end_source(error)
        run.retire(key)

    def read_on_thread() -> None:
        try:
            run.context.copy().run(_read, run, iter(source))
        except BaseException as error:
            done(None, error)
        else:
            done(None, None)

    with LOCK:
        run.work[key] = None
    if isinstance(source, AsyncIterable):
        run.spawn(key, lambda: _read_async(run, aiter(source)), done)
    else:
        start_thread("source", read_on_thread)


def _read(run: Run, iterator: Iterator[Any]) -> None:
    try:
        while not run.stopped:
            if not run.may_read():
                run.room.block(run.may_read)
            elif run.stopped or (value := next(iterator, END)) is END:
                return
            else:
                while not run.admit(value):
                    run.room.block(lambda: run.stopped, RETRY_SECONDS)
    finally:
        if isinstance(iterator, GeneratorType):
            iterator.close()


async def _read_async(run: Run, iterator: AsyncIterator[Any]) -> None:
    try:
        while not run.stopped:
            if not run.may_read():
                await run.room.wait(run.may_read)
            elif run.stopped or (value := await anext(iterator, END)) is END:
                return
            else:
                while not run.admit(value):
                    await run.room.wait(lambda: run.stopped, RETRY_SECONDS)
    finally:
        if isinstance(iterator, AsyncGeneratorType):
            import anyio

            with anyio.CancelScope(shield=True):
                await iterator.aclose()
