"""Living in a process: several loops, threads, signals, exit and fork."""

import asyncio
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest
import trio

import timelane as tl
from helpers.systems import NEW_LOOPS, RUNS
from helpers.waiting import closed_fence, run_script, script, turns

VECTOR = tl.Spec(("n",), "float32")
LARGE = np.ones(1 << 18, np.float32)
OTHER_RUN = RUNS.get("uvloop", asyncio.run)
RUNNERS = [lambda main: asyncio.run(main()), lambda main: OTHER_RUN(main()), trio.run]


def counter(device):
    total = tl.State(np.zeros((), np.float32))

    def add(x):
        total.set(total.get() + tl.cond(x.sum() > 0, np.max, np.min, x))
        return total.get()

    return tl.compile(add, VECTOR, device=device)


def test_one_module_serves_successive_loops_and_loops_in_several_threads(any_device):
    module = counter(any_device)

    async def main():
        return [float(await module.invoke(LARGE)) for _ in range(5)]

    assert [run(main)[-1] for run in RUNNERS * 2] == [5, 10, 15, 20, 25, 30]
    with ThreadPoolExecutor(6) as threads:
        totals = [
            total for part in threads.map(lambda run: run(main), RUNNERS * 2) for total in part
        ]
    assert sorted(totals) == list(range(31, 61))


@pytest.mark.parametrize("new_loop", NEW_LOOPS.values(), ids=NEW_LOOPS)
@pytest.mark.parametrize("ending", ["close", "stop"])
def test_a_loop_that_ends_mid_call_harms_no_other(any_device, new_loop, ending):
    module, start, loop = counter(any_device), closed_fence(), new_loop()
    abandoned = loop.create_task(module.invoke(LARGE, wait=start))
    abandoned._log_destroy_pending = False
    loop.run_until_complete(turns())
    if ending == "close":
        loop.close()
    start.signal()
    assert trio.run(module.invoke, LARGE) == 2
    loop.close()


@pytest.mark.parametrize("new_loop", NEW_LOOPS.values(), ids=NEW_LOOPS)
@pytest.mark.parametrize("steps", range(1, 6))
def test_a_loop_may_close_at_any_point_of_a_call(cpu, new_loop, steps):
    module, loop = counter(cpu), new_loop()
    abandoned = loop.create_task(module.invoke(LARGE))
    abandoned._log_destroy_pending = False
    loop.call_soon(loop.stop)
    loop.run_forever()
    for _ in range(steps - 1):
        loop.call_soon(loop.stop)
        loop.run_forever()
    threading.Event().wait(0.002 * steps)  # Any moment must do; this only varies it.
    loop.close()
    assert module(LARGE) == 2


def test_trio_as_the_guest_of_asyncio(cpu):
    async def guest():
        return await cpu.queue().call(int, "1")

    async def host():
        loop, done = asyncio.get_running_loop(), asyncio.Future()
        await cpu.queue().call(int)
        trio.lowlevel.start_guest_run(
            guest, run_sync_soon_threadsafe=loop.call_soon_threadsafe, done_callback=done.set_result
        )
        return await cpu.queue().call(int, "2"), (await done).unwrap()

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(asyncio.run, host()).result() == (2, 1)


FULL_QUEUE = """
    import anyio, numpy as np, timelane as tl
    weight, x = np.eye(1024, dtype="f4"), np.ones((256, 1024), "f4")
    device = tl.Device()
    module = tl.compile(lambda x: tl.while_loop(lambda x: x[0, 0] > 0, lambda x: x @ weight, x),
                        x, device=device)

    async def main():
        async with device, anyio.create_task_group() as tasks:
            for _ in range(100):
                tasks.start_soon(module.invoke, x)
            await anyio.lowlevel.checkpoint()
            print("full", flush=True)

    if "{loop}" == "blocking":
        with device:
            calls = [module.submit(x) for _ in range(100)]
            print("full", flush=True)
            calls[-1].result()
    elif "{loop}" == "uvloop":
        anyio.run(main, backend_options={{"use_uvloop": True}})
    else:
        anyio.run(main, backend="{loop}")
"""


@pytest.mark.parametrize("loop", ["asyncio", "uvloop", "trio", "blocking"])
@pytest.mark.posix
def test_one_interrupt_ends_a_process_with_endless_work(loop):
    def restore_default():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    command = script(FULL_QUEUE.format(loop=loop))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, preexec_fn=restore_default, **pipes) as process:
        try:
            assert process.stdout.readline() == "full\n", process.stderr.read()
            process.send_signal(signal.SIGINT)
            errors = process.communicate(timeout=30)[1]
        finally:
            process.kill()
    assert "KeyboardInterrupt" in errors and process.returncode in (1, -signal.SIGINT)


def test_a_device_that_was_never_closed_does_not_hold_up_exit():
    source = """
        import threading, numpy as np, timelane as tl
        weight, queue = np.eye(512, dtype="f4"), tl.Device().queue()
        module = tl.compile(lambda x: tl.while_loop(lambda x: x[0, 0] > 0, lambda x: x @ weight, x),
                            weight)
        module.submit(weight, timeout=1000)
        queue.call(threading.Event().wait)
        queue.call(print, wait=tl.Semaphore().at(1))
        print("bye")
    """
    assert run_script(source) == "bye"


def test_exit_does_not_wait_for_a_lock_that_a_stopped_thread_holds():
    source = """
        import _thread, asyncio, atexit

        # Python 3.12 starts no thread once it is exiting.
        exiting = _thread.allocate_lock()
        exiting.acquire()
        _thread.start_new_thread(lambda: exiting.acquire() and LOCK.acquire(), ())

        def stop_with_the_lock():
            exiting.release()
            while LOCK.acquire(blocking=False):
                LOCK.release()

        atexit.register(stop_with_the_lock)
        import timelane as tl
        from timelane.queues.timeline.critical_section import _lock as LOCK
        from timelane.testing import SimDevice

        async def abandoned(wait):
            async with tl.Device() as device:
                with device.queue().call(int, wait=tl.Semaphore().at(1)) as pending:
                    await wait(pending)

        loop, simulator = asyncio.new_event_loop(), SimDevice()
        loop.set_exception_handler(lambda *_: None)
        buffer, _ = simulator.queue().alloca(8)
        waits = (lambda pending: pending, lambda _: tl.Semaphore().at(1))
        tasks = [loop.create_task(abandoned(wait)) for wait in waits]
        loop.run_until_complete(asyncio.sleep(0))
        print("bye")
    """
    assert run_script(source) == "bye"


@pytest.mark.posix
def test_a_module_works_after_fork_and_what_was_pending_fails_there():
    source = """
        import asyncio, os, signal, warnings, numpy as np, timelane as tl
        warnings.simplefilter("ignore", DeprecationWarning)
        total, weight = tl.State(np.zeros((), "f4")), np.eye(256, dtype="f4")

        def add(x):
            total.set(total.get() + (x @ weight).max())
            return total.get()

        device, start = tl.Device(), tl.Semaphore()
        module, queue = tl.compile(add, weight, device=device), device.queue()
        asyncio.run(module.invoke(weight))
        queue.call(int).result()
        waiting = module.submit(weight * 10, wait=start.at(1), timeout=1000)
        if (child := os.fork()) == 0:
            signal.alarm(60)
            try:
                waiting.result()
            except tl.Cancelled as error:
                print("forked" in str(error), end=" ")
            print(device.stats().live_bytes, asyncio.run(module.invoke(weight, timeout=1000)),
                  queue.call(int, "5").result(), flush=True)
            os._exit(0)
        os.waitpid(child, 0)
        start.signal(1)
        print(waiting.result())

        # At any moment of a busy device.
        for round in range(20):
            calls = [each for _ in range(20) for each in (module.submit(weight), queue.call(int))]
            calls[round].result()
            if (child := os.fork()) == 0:
                signal.alarm(20)
                before = module(weight * 0)
                sound = module(weight) == before + 1 and device.stats().pending == 0
                device.close()
                os._exit(0 if sound else 1)
            assert os.waitpid(child, 0)[1] == 0
    """
    assert run_script(source).splitlines() == ["True 0 2.0 5", "11.0"]


def test_a_module_reaches_a_spawned_worker():
    source = """
        import multiprocessing, numpy as np, timelane as tl
        x = np.arange(3, dtype="f4")
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(pool.apply(tl.compile(lambda y: {"a": y * x, "b": -y}, x), (x,))["a"])
    """
    assert run_script(source) == "[0. 1. 4.]"


@pytest.mark.linux
def test_an_idle_device_uses_no_cpu():
    source = """
        import os, pathlib, time, numpy as np, timelane as tl
        weight, device = np.eye(256, dtype="f4"), tl.Device()
        module = tl.compile(lambda x: x @ weight, weight, device=device)
        never = tl.Semaphore().at(1)
        module(weight), device.queue().call(int).result()
        module.submit(weight, wait=never, timeout=1000), device.queue().call(int, wait=never)

        def run_times():
            tasks = pathlib.Path("/proc/self/task").iterdir()
            others = [task for task in tasks if int(task.name) != os.getpid()]
            return [time.clock_gettime_ns(~int(task.name) << 3 | 6) for task in others]

        while True:  # Threads that polled would never let this end.
            before = run_times()
            time.sleep(0.3)
            if run_times() == before:
                break
        print("idle")
    """
    assert run_script(source) == "idle"


@pytest.mark.anyio
async def test_loading_leaves_the_loop_free(gate):
    def slow(x):
        gate()
        return x

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(tl.load, slow, VECTOR)
        await gate.entered()
        gate.open()
