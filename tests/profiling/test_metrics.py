import gc

import anyio
import numpy as np
import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

import timelane as tl
from helpers.waiting import closed_fence, outcome, until, watchers
from timelane.metrics import Collector

NAME = 'odd "name"\n{x}'
WEIGHT = np.eye(512, 8192, dtype=np.float32)
ROWS = tl.Spec(("n", 512), "float32")
X = np.ones((2, 512), np.float32)


def scrape(registry):
    families = text_string_to_metric_families(generate_latest(registry).decode())
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


@pytest.mark.anyio
async def test_metrics_count_what_their_own_device_did(make_device):
    device, other = make_device(lanes=1, memory_limit=10**7), make_device()
    registry, start = CollectorRegistry(), closed_fence()
    registry.register(Collector(device))
    registry.register(Collector(other, namespace="other"))
    functions = {NAME: (lambda x: x @ WEIGHT, [ROWS]), "main": (lambda x: x + 1, [ROWS])}
    module = tl.compile(functions, device=device)

    async def call():
        await start
        await module.invoke(X, function=NAME)

    async with anyio.create_task_group() as tasks:
        for _ in range(4):
            tasks.start_soon(call)
        await until(lambda: watchers(start) == 4)
        start.signal()
    await module.invoke(X)
    await outcome(device.queue().call(int, "x"))
    await outcome(module.invoke(X, timeout=0))
    module.submit(X, wait=closed_fence()).cancel()
    module.submit(X, wait=closed_fence())

    figures = scrape(registry)
    expected = {
        ("timelane_pending",): 1,
        ("timelane_submissions_total",): 9,
        ("timelane_failures_total",): 2,
        ("timelane_cancellations_total",): 1,
        ("timelane_memory_live_bytes",): X.nbytes,
        ("timelane_memory_limit_bytes",): 10**7,
        ("timelane_call_seconds_count", NAME): 4,
        ("timelane_call_seconds_count", "main"): 1,
        ("timelane_batch_size_bucket", "2.0"): 1,
        ("timelane_batch_size_bucket", "4.0"): 5,
        ("timelane_batch_size_sum",): 17,
        ("other_submissions_total",): 0,
        ("other_batch_size_count",): 0,
    }
    assert {key: figures[key] for key in expected} == expected
    assert figures["timelane_call_seconds_sum", NAME] > 0


def test_a_collector_that_is_dropped_stops_listening(cpu):
    collector = Collector(cpu)
    assert cpu.device_state.tallies
    del collector
    gc.collect()
    assert not cpu.device_state.tallies
