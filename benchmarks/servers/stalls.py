"""python -m benchmarks.servers.stalls [--tries N] [CASES]

Sends `timelane serve` the worst requests within its limits. For each case it gives the longest
stall of the event loop, and the longest that another process waited for /health, which also counts
the requests that were ahead of it. Then it leaves responses unread, and waits for the memory to go
back. It fails on a stall of 100 ms, on a 500, or if memory stays.
"""

import argparse
import asyncio
import contextlib
import multiprocessing
import re
import socket
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import uvloop

from .client import TIMELANE, Server
from .worst_requests import CASES, HEALTH, floats, write_models

MAX_STALL = 0.1
MAX_KEPT_MIB = 100
TIMEOUT = 60
SETTLING_SECONDS = 8


class Outcome(NamedTuple):
    stall: float
    cpu: float
    health: float
    seconds: float
    statuses: Counter


def time_health(port, worst):
    with socket.create_connection(("127.0.0.1", port)) as connection:
        while True:
            started = time.perf_counter()
            connection.sendall(HEALTH)
            while not (answer := connection.recv(4096)).endswith(b"}"):
                assert answer, "the server closed the connection"
            with worst.get_lock():
                worst.value = max(worst.value, time.perf_counter() - started)
            time.sleep(0.005)


@contextlib.contextmanager
def timing_health(port):
    context = multiprocessing.get_context("spawn")
    worst = context.Value("d", 0)
    (process := context.Process(target=time_health, args=(port, worst))).start()
    try:
        while not worst.value:
            time.sleep(0.05)
        yield worst
        assert process.is_alive()
    finally:
        process.kill()


async def status_of(connection, data):
    """That of the first response, once the last has been read."""
    reader, writer = connection
    last = b"GET /v2/health/live HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n"
    with contextlib.closing(writer):
        writer.writelines([data, last])
        status = (await reader.readexactly(12))[9:].decode()
        with contextlib.suppress(ConnectionError):
            while await reader.read(1 << 20):
                pass
    return status


async def attempt(server, stall, health, requests):
    connections = [await server.connect() for _ in requests]
    stall[:], health.value, started = 0, 0, time.perf_counter()
    statuses = await asyncio.gather(*map(status_of, connections, requests))
    seconds = time.perf_counter() - started
    await asyncio.sleep(0.3)  # What is freed afterwards counts too.
    return Outcome(*stall, health.value, seconds, Counter(statuses))


async def leave_unread(server):
    connections = [await server.connect() for _ in range(32)]
    for _, writer in connections:
        writer.write(floats("outer", 4000))
    await asyncio.sleep(5)
    print(f"With 32 responses of 61 MiB unread: {server.resident_mib():.0f} MiB", flush=True)
    await asyncio.sleep(TIMEOUT)
    return connections


async def measure(folder, options):
    failures, models = [], write_models(folder)
    stall = np.memmap(folder / "stall", float, "w+", shape=2)
    command = [sys.executable, "-m", "benchmarks.servers.watched_server", folder / "stall"]
    command += [*TIMELANE[1:], *models, "--token-ids", "--access-log", "--timeout", TIMEOUT]
    with Server(command) as server:
        await server.ready()
        with timing_health(server.port) as health:
            at_start = server.resident_mib()
            print(f"{'':28}   stall     CPU  /health    time  resident  statuses")
            for name in (name for name in CASES if re.search(options.cases, name)):
                for _ in range(options.tries):  # Other programs can hold any one try up.
                    outcome = await attempt(server, stall, health, CASES[name]())
                    if outcome.stall < MAX_STALL:
                        break
                if outcome.stall >= MAX_STALL or "500" in outcome.statuses:
                    failures.append(name)
                print(
                    f"{name:28} {1000 * outcome.stall:4.0f} ms {1000 * outcome.cpu:4.0f} ms "
                    f"{1000 * outcome.health:5.0f} ms {outcome.seconds:5.1f} s "
                    f"{server.resident_mib():5.0f} MiB  {dict(outcome.statuses)}",
                    flush=True,
                )
            stall[0] = 0
            unread = [] if options.cases else await leave_unread(server)
            await asyncio.sleep(SETTLING_SECONDS)
            kept = server.resident_mib() - at_start
            print(f"At rest it keeps {kept:.0f} MiB more than the {at_start:.0f} it began with.")
            print(f"The longest stall on the way there was {1000 * stall[0]:.0f} ms.")
        for _, writer in unread:
            writer.close()
        failures += ["memory"] if kept > MAX_KEPT_MIB else []
        if "Traceback" in (log := server.log()):
            failures.append(log[log.index("Traceback") :][:4000])
    if failures:
        sys.exit(f"Failed: {', '.join(failures)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[2])
    parser.add_argument("cases", nargs="?", default="", help="a regular expression for their names")
    parser.add_argument("--tries", type=int, default=3, help="for a case that is over the limit")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        uvloop.run(measure(Path(folder), options))


if __name__ == "__main__":
    main()
