"""python -m benchmarks.servers.watched_server FILE serve ...

The `timelane` command, with a task that keeps two doubles in FILE: the longest turn of the loop,
and the most CPU time that the loop took for one turn, which other programs hardly disturb.
"""

import asyncio
import sys
import time

import numpy as np
import uvicorn

from timelane.cli.main import main

BEAT = 0.002


async def watch(longest):
    while True:
        started, used = time.perf_counter(), time.thread_time()
        await asyncio.sleep(BEAT)
        longest[0] = max(longest[0], time.perf_counter() - started - BEAT)
        longest[1] = max(longest[1], time.thread_time() - used)


def watch_every_server(path):
    main_loop = uvicorn.Server.main_loop

    async def watched_main_loop(server):
        watching = asyncio.create_task(watch(np.memmap(path, float, "r+")))
        await main_loop(server)
        watching.cancel()

    uvicorn.Server.main_loop = watched_main_loop


if __name__ == "__main__":
    watch_every_server(sys.argv[1])
    sys.exit(main(sys.argv[2:]))
