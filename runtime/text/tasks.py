"""Runs the parts of one job at the same time."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import anyio

T = TypeVar("T")
R = TypeVar("R")


async def concurrently(
    work: Callable[[T], Awaitable[R]], items: Sequence[T], limit: int
) -> list[R]:
    """The results in order, from `limit` tasks. The first error stops the rest, and is raised."""
    if len(items) == 1:
        return [await work(items[0])]
    results: dict[int, R] = {}
    waiting = enumerate(items)

    async def worker() -> None:
        for index, item in waiting:
            results[index] = await work(item)

    try:
        async with anyio.create_task_group() as tasks:
            for _ in range(min(limit, len(items))):
                tasks.start_soon(worker)
    except ExceptionGroup as group:
        raise group.exceptions[0] from group.exceptions[0].__cause__
    return [results[index] for index in range(len(items))]
