"""python -m benchmarks.servers.overload [--minutes N] [--factor F] [--chat FOLDER]

Measures the capacity of `timelane serve`, and then sends several times that in an open loop, with
disconnects and bad requests. It fails on a 500, a request with no answer, growing memory, or work
that is left at the end.
"""

import argparse
import asyncio
import random
import signal
import statistics
import sys
import time
from collections import Counter

import uvloop
from prometheus_client.parser import text_string_to_metric_families

from ..speed.contest import closed_loop, p99
from .client import TIMELANE, Server, embedding_request, post, queries

TICK = 0.005
"""Seconds between bursts of the requests that have fallen due."""
SAMPLES = 20
MAX_GROWTH = 1.05
"""Of resident memory, from the second quarter of the run to the last."""
IDLE = ("pending", "memory_live_bytes", "requests_in_flight", "streams")

INFER = "/v2/models/minilm/infer"
BAD = [
    post("/v1/embeddings", b'{"input": ['),
    post("/v1/embeddings", {"input": [[10**9]]}),
    post("/v1/embeddings", {"input": "word " * 1000, "truncate": False}),
    post("/v1/embeddings", {"input": "a", "model": "other"}),
    post("/v1/chat/completions", {"messages": [], "tools": [{}]}),
    post(INFER, {"inputs": [{"name": "x", "datatype": "INT64", "shape": [10**12], "data": []}]}),
    post(INFER, {"inputs": [{"name": "x", "datatype": "INT64", "shape": [1], "data": [1]}]}),
]
CHAT = {"messages": [{"role": "user", "content": "Tell me a story."}], "stream": True}


class Load:
    def __init__(self, server, has_chat):
        self.server, self.random = server, random.Random(0)
        self.good = [embedding_request(text) for text in queries(2000)]
        self.has_chat, self.outcomes, self.waits = has_chat, Counter(), []

    async def one_request(self):
        try:
            await self._one_request()
        except (OSError, EOFError):
            self.outcomes["unanswered"] += 1

    async def _one_request(self):
        draw, request = self.random.random(), self.random.choice(self.good)
        if draw < 0.05:
            self.outcomes["bad", (await self.server.send(self.random.choice(BAD)))[0]] += 1
        elif draw < 0.10:
            await self.leave(request, 0.5)
        elif draw < 0.11:
            await self.leave(request[:-20], 0.5)
        elif draw < 0.1105 and self.has_chat:
            await self.leave(post("/v1/chat/completions", CHAT), 5)
        else:
            sent, (status, _) = time.perf_counter(), await self.server.send(request)
            self.outcomes["good", status] += 1
            if status == 200:
                self.waits.append(time.perf_counter() - sent)

    async def leave(self, data, within):
        _, writer = await self.server.connect()
        writer.write(data)
        await asyncio.sleep(within * self.random.random())
        writer.transport.abort()
        self.outcomes["left"] += 1

    async def run(self, rate, seconds):
        """Time that the whole client was held up for is not made up."""
        async with asyncio.TaskGroup() as tasks:
            due = elapsed = 0
            while elapsed < seconds:
                before = time.perf_counter()
                await asyncio.sleep(TICK)
                step = min(time.perf_counter() - before, 0.5)
                elapsed += step
                while due < elapsed:
                    due += self.random.expovariate(rate)
                    tasks.create_task(self.one_request())


async def read_metrics(server):
    request = b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n"
    while (answer := await server.send(request))[0] == 503:
        await asyncio.sleep(TICK)
    totals = Counter()
    for family in text_string_to_metric_families(answer[1].decode()):
        for sample in family.samples:
            if not sample.name.endswith("_created"):
                totals[sample.labels.get("status", sample.name)] += sample.value
    return totals


async def soak(options):
    with Server([*TIMELANE, *([f"chat={options.chat}"] if options.chat else [])]) as server:
        await server.ready()
        load, resident = Load(server, options.chat is not None), []
        turns = [await closed_loop(server.send, load.good, 64)() for _ in range(3)]
        capacity = len(load.good) / min(turn.seconds for turn in turns)
        print(f"The capacity is {capacity:.0f} requests a second", flush=True)

        seconds = 60 * options.minutes
        running = asyncio.ensure_future(load.run(options.factor * capacity, seconds))
        while not (await asyncio.wait([running], timeout=seconds / SAMPLES))[0]:
            metrics = await read_metrics(server)
            resident.append(metrics["process_resident_memory_bytes"] / 2**20)
            print(
                f"{load.outcomes.total()} sent: {resident[-1]:.0f} MiB resident, the device's peak "
                f"{metrics['timelane_memory_peak_bytes'] / 2**20:.0f} MiB, "
                f"{metrics['process_open_fds']:.0f} open files",
                flush=True,
            )
        running.result()
        await asyncio.sleep(2)
        metrics = await read_metrics(server)
        server.send_signal(signal.SIGTERM)
        await asyncio.sleep(1)
        log = server.log()

    quarter = len(resident) // 4
    growth = statistics.mean(resident[-quarter:]) / statistics.mean(resident[quarter : 2 * quarter])
    left = {name: metrics[f"timelane_{name}"] for name in IDLE}
    print(f"Sent {load.outcomes.total() / seconds:.0f} a second: {dict(load.outcomes)}")
    print(f"Answered {len(load.waits) / seconds:.0f} a second, with p99 {p99(load.waits):.2f} s")
    print(
        f"{metrics['499']:.0f} were dropped as their clients left, and {metrics['500']} got a 500"
    )
    print(f"Memory grew by {growth - 1:.1%}. At the end: {left}")
    has_failures = metrics["500"] > 0 or load.outcomes["unanswered"] > 0 or "Traceback" in log
    if options.chat:  # The prefix cache stays, and may have half of the limit.
        has_failures |= 2 * left.pop("memory_live_bytes") > metrics["timelane_memory_limit_bytes"]
    if has_failures or growth > MAX_GROWTH or any(left.values()):
        sys.exit(f"Failed. The server's log:\n{log}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[2])
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--factor", type=float, default=3, help="the load, over the capacity")
    parser.add_argument("--chat", metavar="FOLDER", help="a generator, for chats that are left")
    uvloop.run(soak(parser.parse_args()))


if __name__ == "__main__":
    main()
