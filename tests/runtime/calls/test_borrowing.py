"""Whose memory an input or a result is, and for how long."""

import gc
import threading

import anyio
import numpy as np
import pytest

import timelane as tl
from helpers.accounts import bookkeeping_module
from helpers.systems import FREE_THREADED
from helpers.waiting import at_rest, closed_fence, outcome, run_script, turns
from timelane.kernels import evaluator

pytestmark = pytest.mark.anyio

VECTOR = tl.Spec(("n",), "float32")
ONES = np.ones(4, np.float32)


@pytest.mark.parametrize("how", ["timeout", "cancel", "blocking"])
async def test_a_caller_is_released_only_when_no_kernel_reads_its_input(
    make_device, gate, monkeypatch, how
):
    evaluate, done, released = evaluator._evaluate, closed_fence(), closed_fence()
    monkeypatch.setattr(evaluator, "_evaluate", lambda *args: (gate(), evaluate(*args))[1])
    module = tl.compile(np.tanh, VECTOR, device=make_device("reference"))
    scope = anyio.CancelScope()

    async def call():
        with scope:
            if how == "blocking":
                await outcome(
                    anyio.to_thread.run_sync(lambda: module(ONES, signal=done, timeout=0.2))
                )
            else:
                await outcome(
                    module.invoke(ONES, signal=done, timeout=0.2 if how == "timeout" else None)
                )
        released.signal()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(call)
        await gate.entered()
        if how == "cancel":
            scope.cancel()
        assert isinstance(await outcome(done), tl.ExecutionError), "the signal fails at once"
        await turns(50)
        assert not released.reached
        gate.open()
        await released


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
def test_an_input_may_be_unmapped_as_soon_as_its_call_has_failed(anyio_backend):
    source = """
        import asyncio, mmap, numpy as np, timelane as tl
        weight = np.eye(256, dtype="f4")
        module = tl.compile(lambda x: np.tanh(x @ weight).sum(), tl.Spec(("n", 256)))

        async def call(number):
            with mmap.mmap(-1, 1024 * 3000) as memory:
                rows = np.ndarray((3000, 256), "f4", memory)
                try:
                    if number % 2:
                        await module.invoke(rows, timeout=number % 7 / 1000)
                    else:
                        await asyncio.wait_for(module.invoke(rows), number % 9 / 1000)
                except TimeoutError:
                    return 1
                finally:
                    del rows
            return 0

        async def main():
            module(weight)
            rounds = [await asyncio.gather(*map(call, range(n, n + 6))) for n in range(60)]
            print(sum(map(sum, rounds)) > 0)

        asyncio.run(main())
    """
    assert run_script(source) == "True"


def double(x):
    return x * 2


@pytest.mark.parametrize("chained_first", [True, False])
@pytest.mark.parametrize("producer", ["module", "host call"])
async def test_a_chained_call_sees_its_input_as_it_was_produced(
    any_device, producer, chained_first
):
    start, total = closed_fence(), tl.compile(np.sum, VECTOR, device=any_device)
    if producer == "module":
        first = tl.compile(double, VECTOR, device=any_device).submit(ONES)
    else:
        first = any_device.queue().call(double, ONES)
    second = total.submit(first, wait=start) if chained_first else None
    mine = await first
    second = second or total.submit(first, wait=start)
    mine *= 100
    start.signal()
    assert await second == 8
    assert await first is mine


async def test_a_result_can_be_chained_after_the_caller_has_changed_its_copy(any_device):
    first = tl.compile(double, VECTOR, device=any_device).submit(ONES)
    (await first)[:] = 0
    assert await any_device.queue().call(lambda x: x.__imul__(3).sum(), first) == 24
    assert await tl.compile(np.sum, VECTOR, device=any_device).invoke(first) == 8


async def test_a_chained_call_makes_no_host_copy(make_device):
    device, x = make_device("opaque"), np.ones(1000, np.float32)
    module, moved = tl.compile(double, VECTOR, device=device), device.backend.allocator.moved
    last = module.submit(x)
    for _ in range(9):
        last = module.submit(last)
    assert (await module.invoke(last) == 2**11).all()
    assert moved == {"to device": x.nbytes, "to host": x.nbytes}


async def test_on_the_cpu_a_chained_input_is_not_copied_at_all(make_device):
    device, x = make_device(), np.ones(1 << 18, np.float32)
    first = tl.compile(double, VECTOR, device=make_device()).submit(x)
    assert await tl.compile(np.max, VECTOR, device=device).invoke(first) == 2
    assert device.stats().peak_bytes < x.nbytes / 100


async def test_state_is_rolled_back_without_leaving_the_device(make_device):
    device, table = make_device("opaque"), tl.State(np.zeros((1000, 8), np.int64))

    def write(row, check):
        rows = table.get()
        rows[row] += 1
        table.set(rows)
        return tl.asarray(np.arange(2))[table.get()[row, 0] * 0 + check]

    number = tl.Spec((), "int64")
    functions = {"main": (write, [number, number]), "sum": (lambda: table.get().sum(), [])}
    module = tl.compile(functions, device=device)
    await module.invoke(5, 0)
    device.backend.allocator.moved.clear()
    assert isinstance(await outcome(module.invoke(5, 7)), tl.InputError)
    assert await module.invoke(function="sum") == 8
    assert device.backend.allocator.moved == {"to device": 16, "to host": 8}


async def test_results_cross_between_devices_of_different_backends(make_device):
    last = ONES
    for kind in ("cpu", "opaque", "opaque", "reference"):
        last = tl.compile(double, VECTOR, device=(device := make_device(kind))).submit(last)
    assert (await last).tolist() == [16] * 4
    await at_rest(device)


@pytest.mark.skipif(FREE_THREADED, reason="there it also gets what another thread has dropped")
@pytest.mark.parametrize("function", ["one", "heavy", "loop", "hosted"])
async def test_a_finished_call_leaves_nothing_for_the_collector(cpu, function):
    """Or else results and weights would stay in memory long after their last use."""
    module = bookkeeping_module(cpu)
    args = (0, 20, np.ones(70_000)) if function == "heavy" else (0, 20)
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        module(*args, function=function, timeout=60)
        module.submit(*args, function=function).result()
        await module.invoke(*args, function=function, timeout=60)
        await at_rest(cpu)
        gc.collect()
        kinds = {type(each) for each in gc.garbage}
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    layers = "timelane.queues", "timelane.runtime"
    assert not [kind for kind in kinds if kind.__module__.startswith(layers)]


def test_threads_do_not_share_the_scratch_memory_of_small_calls(cpu):
    def normalise(x):
        e = np.exp(x - x.max(1, keepdims=True))
        e = e / e.sum(0)
        return e / e.sum(1, keepdims=True) - e.mean()

    module, wrong = tl.compile(normalise, tl.Spec(("n", 64)), device=cpu), []

    def work(seed):
        x = np.random.default_rng(seed).standard_normal((8 + seed % 2, 64), np.float32)
        expected = module(x)
        wrong.extend(seed for _ in range(2000) if not np.array_equal(module(x), expected))

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong
