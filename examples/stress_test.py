"""Finds a missing fence in a small pipeline, replays the failure, and passes once it is added.

python examples/stress_test.py
"""

import re
from functools import partial

import anyio

import timelane as tl
from timelane.testing import explore

FRAMES = 3


async def sum_frames(device: tl.Device, fenced: bool) -> None:
    """Decode frames into one staging buffer, and add up each of them."""
    queue = device.queue()
    staging, free = queue.alloca(16)
    totals = []
    for frame in range(FRAMES):
        decode = tl.CommandBuffer()
        decode.fill(staging, frame)
        decoded = queue.execute(decode.end(), wait=free)
        total = queue.call(lambda: int(staging.readonly().numpy().sum()), wait=decoded)
        totals.append(total)
        # The next frame may overwrite the buffer only after this one has been read.
        free = total.fence if fenced else decoded
    await queue.dealloca(staging, wait=totals)
    assert [await total for total in totals] == [16 * frame for frame in range(FRAMES)]


async def failure(seeds: int | list[int], fenced: bool) -> str | None:
    try:
        await explore(partial(sum_frames, fenced=fenced), seeds=seeds)
    except AssertionError as error:
        return str(error)
    return None


async def main() -> None:
    found = await failure(100, fenced=False)
    print(f"Without the fence: {found}\n")

    seed = int(re.findall(r"seed (\d+)", found or "")[0])
    replayed = await failure([seed], fenced=False)
    print(f"Replaying seed {seed} gives {'the same' if replayed == found else 'another'} report.\n")

    print(f"With the fence: {await failure(100, fenced=True) or 'all 100 seeds pass.'}")


if __name__ == "__main__":
    anyio.run(main)
