"""Modules for tests of batching and scheduling, and a way to see which kernels ran."""

import contextlib

import anyio
import numpy as np

import timelane as tl
from timelane.kernels.cpu.executor.spans import SpanLog

VOCABULARY, WIDTH = 50, 96
IDS = tl.Spec(("length",), "int64")
SCALES = tl.Spec(("length",), "float32")
_random = np.random.default_rng(0)
_TABLE = _random.standard_normal((VOCABULARY, WIDTH), "float32")
_QUERY, _UP = (_random.standard_normal((WIDTH, n), "float32") / 10 for n in (WIDTH, 4096))
_DOWN = _random.standard_normal((4096, WIDTH), "float32") / 64
_SQUARE = _random.standard_normal((512, 512), "float32") / 16


def encoder(ids, scales):
    """A gather, attention, matmuls and reductions, with weights too large to run inline."""
    x = tl.asarray(_TABLE)[ids] * scales[:, None]
    powers = np.exp(np.tanh((x @ _QUERY) @ x.T))
    x = x + powers / powers.sum(-1, keepdims=True) @ x
    x = np.tanh(x @ _UP) @ _DOWN
    return x - x.mean(-1, keepdims=True)


def request(length, seed=0):
    random = np.random.default_rng([length, seed])
    return random.integers(0, VOCABULARY, length), random.uniform(0.5, 1, length).astype("float32")


def recurrent(x, steps):
    def step(carry):
        return carry[0] + 1, np.tanh(carry[1] @ _UP) @ _DOWN

    return tl.while_loop(lambda carry: carry[0] < steps, step, (np.int64(0), x))[1]


def heavy(rows):
    """One command buffer that takes some 0.2 ms for each element of `rows`."""
    x = rows[:, None] * _SQUARE[0]
    for _ in range(32):
        x = np.tanh(x @ _SQUARE)
    return x.sum(-1)


@contextlib.contextmanager
def workgroups():
    """A list that holds, after the block, the native workgroups that ran during it."""
    ran, log = [], SpanLog()
    try:
        yield ran
    finally:
        ran += log.close()


async def together(*starts):
    """Await each of `starts`, all resumed by one wake-up. Gives their results or errors."""
    gate, outcomes = tl.Semaphore(), [None] * len(starts)

    async def run(index):
        await gate.wait(1)
        try:
            outcomes[index] = await starts[index]()
        except Exception as error:
            outcomes[index] = error

    async with anyio.create_task_group() as tasks:
        for index in range(len(starts)):
            tasks.start_soon(run, index)
        await anyio.wait_all_tasks_blocked()
        gate.signal(1)
    return outcomes
