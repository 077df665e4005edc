"""Small async programs, each with a known kind of bug, which `mended=True` takes out.

`io()` stands for a trip to a database or a server. Those that use only anyio run on trio too.
"""

import asyncio
import contextlib
import functools
import threading
import time
from typing import NamedTuple

import anyio
import numpy as np

import timelane as tl


class Bug(NamedTuple):
    program: object
    report: str
    """A pattern that the report must match."""
    options: dict
    is_portable: bool


BUGS = {}


def bug(report="AssertionError", portable=False, **options):
    def register(program):
        BUGS[program.__name__] = Bug(program, report, options, portable)
        return program

    return register


async def io(trips=1):
    for _ in range(trips):
        await anyio.lowlevel.checkpoint()


async def together(*functions):
    async with anyio.create_task_group() as tasks:
        for function in functions:
            tasks.start_soon(function)


def after(trips, function, *args):
    """A client that has other things to do first."""

    async def client():
        await io(trips)
        await function(*args)

    return client


def guard(lock, mended):
    return lock if mended else contextlib.nullcontext()


@bug(portable=True)
async def lost_update(mended):
    account, lock = {"balance": 0}, anyio.Lock()

    async def deposit():
        async with guard(lock, mended):
            balance = account["balance"]
            await io()
            account["balance"] = balance + 10

    await together(deposit, after(3, deposit))
    assert account["balance"] == 20


@bug(portable=True)
async def check_then_act(mended):
    seats, sold = {"7A"}, []

    async def book(name):
        if "7A" in seats:
            if mended:
                seats.discard("7A")
            await io()
            seats.discard("7A")
            sold.append(name)

    await together(after(0, book, "first"), after(3, book, "second"))
    assert len(sold) == 1


@bug("Deadlock", portable=True)
async def lock_order(mended):
    locks = {"a": anyio.Lock(), "b": anyio.Lock()}

    async def transfer(*accounts):
        first, second = sorted(accounts) if mended else accounts
        async with locks[first], locks[second]:
            await io()

    await together(after(0, transfer, "a", "b"), after(4, transfer, "b", "a"))


@bug("Deadlock")
async def lost_wake_up(mended):
    items, wake = [], asyncio.Event()

    async def consume():
        while not items:
            if mended:
                wake.clear()
            await io()
            if not mended:
                wake.clear()
            await wake.wait()

    async def produce():
        items.append("item")
        wake.set()

    await together(consume, after(3, produce))


@bug("IndexError", portable=True)
async def wait_without_a_loop(mended):
    items, changed = [], anyio.Condition()

    async def take():
        async with changed:
            while not items:
                await changed.wait()
                if not mended:
                    break
            items.pop()

    async def put():
        async with changed:
            items.append("item")
            changed.notify()

    await together(take, after(2, put), after(12, take), after(20, put))


@bug(portable=True)
async def cache_stampede(mended):
    cache, loads, lock = {}, [], anyio.Lock()

    async def get():
        async with guard(lock, mended):
            if "key" not in cache:
                loads.append("key")
                await io()
                cache["key"] = "value"

    await together(get, after(3, get), after(4, get))
    assert len(loads) == 1


@bug(portable=True)
async def stale_cache_fill(mended):
    database, cache = {"key": 1}, {}

    async def read():
        value = database["key"]
        await io()
        if not mended or value == database["key"]:
            cache["key"] = value

    async def write():
        database["key"] = 2
        await io(3)
        cache.pop("key", None)

    await together(read, after(3, write))
    assert cache.get("key", 2) == 2


@bug(portable=True)
async def published_too_early(mended):
    shared = {}

    async def connect():
        connection = {"is_open": False}
        if not mended:
            shared["connection"] = connection
        await io()
        connection["is_open"] = True
        shared["connection"] = connection

    async def use():
        assert shared.get("connection", {"is_open": True})["is_open"]

    await together(connect, after(12, use))


@bug("changed size", portable=True)
async def changed_while_iterating(mended):
    subscribers = {"a": [], "b": []}

    async def broadcast():
        for inbox in list(subscribers.values()) if mended else subscribers.values():
            await io()
            inbox.append("news")

    async def subscribe():
        subscribers["c"] = []

    await together(broadcast, after(5, subscribe))


@bug(portable=True)
async def torn_read(mended):
    accounts, lock = {"a": 100, "b": 0}, anyio.Lock()

    async def transfer():
        async with guard(lock, mended):
            accounts["a"] -= 10
            await io()
            accounts["b"] += 10

    async def audit():
        async with guard(lock, mended):
            assert sum(accounts.values()) == 100

    await together(after(6, transfer), after(2, audit))


@bug(portable=True)
async def replies_out_of_order(mended):
    shown = {"query": 0}

    async def search(query):
        await io(2)
        if not mended or query > shown["query"]:
            shown["query"] = query

    await together(after(0, search, 1), after(8, search, 2))
    assert shown["query"] == 2


@bug(portable=True)
async def use_after_close(mended):
    pool = {"users": 0, "is_open": True}

    async def query():
        if pool["is_open"]:
            pool["users"] += mended
            await io()
            pool["users"] += not mended
            await io()
            assert pool["is_open"]
            pool["users"] -= 1

    async def close():
        while pool["users"]:
            await io()
        pool["is_open"] = False

    await together(query, after(5, close))


@bug(portable=True)
async def expiry_races_renewal(mended):
    lease = {"holder": "a", "version": 0}

    async def expire():
        version = lease["version"]
        await io()
        await anyio.sleep(0.002)
        if not mended or lease["version"] == version:
            lease["holder"] = None

    async def renew():
        await io()
        await anyio.sleep(0.002)
        if lease["holder"] == "a":
            lease["version"] += 1
            await io()
            assert lease["holder"] == "a"

    await together(expire, renew)


@bug(portable=True, cancel_rate=0.2)
async def permit_leaks_on_cancellation(mended):
    permits = anyio.Semaphore(2)

    async def handle():
        await permits.acquire()
        try:
            await io(2)
        except anyio.get_cancelled_exc_class():
            if mended:
                permits.release()
            raise
        permits.release()

    await together(handle, handle, handle)
    assert permits.value == 2


class Batcher:
    def __init__(self, mended):
        self.mended, self.requests = mended, asyncio.Queue()
        self.worker = asyncio.create_task(self.work())

    async def work(self):
        while True:
            batch = [await self.requests.get()]
            await asyncio.sleep(0.001)
            while not self.requests.empty():
                batch.append(self.requests.get_nowait())
            for value, reply in batch:
                if not (self.mended and reply.cancelled()):
                    reply.set_result(2 * value)

    async def double(self, value):
        self.requests.put_nowait((value, reply := asyncio.get_running_loop().create_future()))
        return await reply


@bug("(?s)Deadlock.*InvalidStateError", cancel_rate=0.1)
async def cancelled_caller_wedges_batcher(mended):
    batcher = Batcher(mended)
    await asyncio.gather(*map(batcher.double, range(3)), return_exceptions=True)
    assert await batcher.double(4) == 8
    batcher.worker.cancel()


@bug(cancel_rate=0.1)
async def one_caller_cancels_all(mended):
    flight = []

    async def get():
        if not flight:
            flight.append(asyncio.create_task(asyncio.sleep(0.001, "value")))
        return await (asyncio.shield(flight[0]) if mended else flight[0])

    callers = [asyncio.create_task(get()) for _ in range(3)]
    await asyncio.wait(callers)
    assert all(each.cancelling() or not each.cancelled() for each in callers)


@bug("Deadlock", cancel_rate=0.2)
async def turn_lost_to_cancellation(mended):
    line = []

    def pass_on():
        line.pop(0)
        while line and line[0].cancelled():
            line.pop(0)
        if line:
            line[0].set_result(None)

    async def client():
        line.append(turn := asyncio.get_running_loop().create_future())
        try:
            if len(line) > 1:
                await turn
        except asyncio.CancelledError:
            if mended and not turn.cancelled():  # The turn came just before the cancellation.
                pass_on()
            raise
        try:
            await asyncio.sleep(0.001)
        finally:
            pass_on()

    await asyncio.gather(client(), client(), client(), return_exceptions=True)


@bug(delay_rate=0.2)
async def retry_runs_twice(mended):
    charges = {}

    async def pay():
        for attempt in range(3):
            key = "order" if mended else attempt
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(1):
                    return await asyncio.to_thread(charges.__setitem__, key, 10)

    await pay()
    await asyncio.sleep(0.001)
    assert sum(charges.values()) <= 10


@bug()
async def lost_update_between_threads(mended):
    counter, lock = {"hits": 0}, threading.Lock()

    def count():
        with guard(lock, mended):
            hits = counter["hits"]
            time.sleep(0)
            counter["hits"] = hits + 1

    await together(*[functools.partial(asyncio.to_thread, count)] * 2)
    assert counter["hits"] == 2


@bug("Unretrieved.*KeyError")
async def background_task_fails_unseen(mended):
    sessions = {"user": 0}

    async def touch():
        await io()
        if not mended or "user" in sessions:
            sessions["user"] += 1

    async def log_in():
        touches.append(asyncio.create_task(touch()))

    async def log_out():
        del sessions["user"]

    touches = []
    await together(log_in, after(5, log_out))


@bug("Livelock", portable=True, max_steps=2000)
async def retry_with_a_stale_version(mended):
    row = {"version": 0}

    async def update():
        version = row["version"]
        await io()
        while row["version"] != version:
            version = row["version"] if mended else version
            await io()
        row["version"] += 1

    await together(update, after(3, update))


@bug("(?s)Livelock.*Queue.join", max_steps=2000)
async def deadlock_beside_a_heartbeat(mended):
    jobs, done = asyncio.Queue(), set()

    async def beat():
        while True:
            await asyncio.sleep(0.01)

    async def work():
        while True:
            if (job := await jobs.get()) in done:
                if mended:
                    jobs.task_done()
                continue
            await io()
            done.add(job)
            jobs.task_done()

    async def submit():
        if "job" not in done:
            jobs.put_nowait("job")

    helpers = [asyncio.create_task(beat()), asyncio.create_task(work())]
    await together(submit, after(6, submit))
    await jobs.join()
    for each in helpers:
        each.cancel()


@functools.cache
def doubler():
    return tl.compile(lambda x: 2 * x, tl.Spec(("n",)))


@bug(portable=True)
async def results_paired_by_arrival(mended):
    results = {}

    async def embed(number):
        doubled = await doubler().invoke(np.full(2, number, "float32"))
        results[number if mended else len(results)] = doubled[0]

    await together(*(after(3 * number, embed, number) for number in range(3)))
    assert results == {0: 0, 1: 2, 2: 4}


@bug(portable=True, delay_rate=0.2)
async def permit_leaks_on_timeout(mended):
    permits = anyio.Semaphore(1)
    await permits.acquire()
    try:
        await doubler().invoke(np.ones(2, "float32"), timeout=5)
        permits.release()
    except TimeoutError:
        if mended:
            permits.release()
    assert permits.value == 1
