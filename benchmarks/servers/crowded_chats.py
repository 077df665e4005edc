"""python -m benchmarks.servers.crowded_chats [--minutes N] [--factor F] [--memory-mib M]

Holds chats with `timelane serve` whose keys and values take several times its memory limit, while
other clients leave in the middle. It fails on a request that is not answered in full, on memory
over the limit, or on a sampled answer that differs once the server is idle and has it in no cache.
"""

import argparse
import asyncio
import contextlib
import random
import sys
import time

from .conversations import SENTENCES, ask, our_server
from .overload import IDLE, read_metrics

MODEL, TOKEN_BYTES = "HuggingFaceTB/SmolLM2-135M-Instruct", 23_040
USUAL_TOKENS = 450
"""In a chat, on average over its turns."""
TURNS, ASKED_AGAIN = 4, 12


async def client(server, draw, deadline, leaves, answered):
    while time.monotonic() < deadline:
        manual = random.Random(draw.randrange(12)).choices(SENTENCES, k=12)
        messages = [{"role": "system", "content": ". ".join(manual)}]
        for _ in range(TURNS):
            messages = [*messages, {"role": "user", "content": draw.choice(SENTENCES)}]
            settings = {"temperature": 0.8, "seed": draw.randrange(1000), "max_tokens": 64}
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(draw.uniform(0, 10) if leaves else None):
                    answer = await ask(server, messages, settings)
                answered.append((messages, settings, answer))
                messages = [*messages, {"role": "assistant", "content": answer.text}]
            if time.monotonic() > deadline:
                break


async def soak(options):
    count = round(options.factor * options.memory_mib * 2**20 / (USUAL_TOKENS * TOKEN_BYTES))
    with our_server(MODEL, "--memory-mib", options.memory_mib) as server:
        await server.ready()
        deadline, answered = time.monotonic() + 60 * options.minutes, []
        clients = (
            client(server, random.Random(number), deadline, number >= count, answered)
            for number in range(count + count // 4)
        )
        await asyncio.gather(*clients)
        differing = 0
        for number, (messages, settings, answer) in enumerate(answered[-ASKED_AGAIN:]):
            alone = await ask(server, messages, settings | {"cache_salt": str(number)})
            differing += alone.text != answer.text
        metrics, log = await read_metrics(server), server.log()

    peak, limit = (metrics[f"timelane_memory_{name}_bytes"] for name in ("peak", "limit"))
    left = {name: metrics[f"timelane_{name}"] for name in IDLE if name != "memory_live_bytes"}
    tokens = sum(answer.usage["total_tokens"] for *_, answer in answered) / len(answered)
    print(f"{count} chats of {tokens:.0f} tokens want {count * tokens * TOKEN_BYTES / limit:.1f}x")
    print(f"{len(answered)} answers. Of {ASKED_AGAIN} that were asked again, {differing} differ")
    print(f"The device's peak was {peak / limit:.1%} of its limit. At the end: {left}")
    if differing or peak > limit or any(left.values()) or "Traceback" in log:
        sys.exit(f"Failed. The server's log:\n{log}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--factor", type=float, default=3, help="what chats want, over the limit")
    parser.add_argument("--memory-mib", type=int, default=50)
    asyncio.run(soak(parser.parse_args()))


if __name__ == "__main__":
    main()
