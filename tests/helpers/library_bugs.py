"""Two bugs that released libraries had. Install an old release, and name this file to pytest.

pytest tests/helpers/library_bugs.py    # with aiorwlock 1.5.0 and anyio 4.9.0, both fail
"""

import asyncio

import aiorwlock
import anyio
import pytest

pytestmark = pytest.mark.explore(cancel_rate=0.2)


async def test_a_writer_holds_an_rwlock_alone():
    """Before aiorwlock 1.5.1, a waiter that was cancelled gave back a hold that it never had."""
    lock, writers = aiorwlock.RWLock(), set()

    async def write(name):
        async with lock.writer_lock:
            assert not writers
            writers.add(name)
            try:
                await asyncio.sleep(1)
            finally:
                writers.remove(name)

    ends = await asyncio.gather(*map(write, "abc"), return_exceptions=True)
    assert not [end for end in ends if isinstance(end, Exception)]


async def test_every_borrower_gets_a_limiters_token():
    """Before anyio 4.10, a waiter that was cancelled as its token came did not pass that on."""
    limiter = anyio.CapacityLimiter(1)

    async def borrow():
        async with limiter:
            await asyncio.sleep(1)

    await asyncio.gather(borrow(), borrow(), borrow(), return_exceptions=True)
