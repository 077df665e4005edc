"""Runs a pipeline to its end, in either kind of block."""

import pytest

import timelane as tl


async def collect_async(*args, **options):
    async with tl.pipeline(*args, **options) as results:
        return [item async for item in results]


async def collect_blocking(*args, **options):
    return run_blocking(*args, **options)


def run_blocking(*args, **options):
    with tl.pipeline(*args, **options) as results:
        return list(results)


@pytest.fixture(params=[collect_async, collect_blocking], ids=["async", "blocking"])
def collect(request):
    return request.param
