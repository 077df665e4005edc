"""Shared by the tests of `explore`."""

import pytest

from timelane.testing import explore

ON_ASYNCIO = pytest.mark.parametrize(
    "anyio_backend", ["asyncio", ("asyncio", {"use_uvloop": True})], ids=["asyncio", "uvloop"]
)
ON_TRIO = pytest.mark.parametrize("anyio_backend", ["trio"])


async def outcomes(test, seeds=30, **options):
    """What `test()` returns under each seed."""
    returned = []

    async def note(device):
        returned.append(await test())

    await explore(note, seeds, **options)
    return returned


async def report_of(test, seeds=30, **options):
    with pytest.raises(AssertionError, match="failed with seed") as raised:
        await explore(lambda device: test(), seeds, **options)
    return str(raised.value)
