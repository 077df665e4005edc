"""Stages in worker processes. Each test starts as few as it can."""

import itertools
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import anyio
import numpy as np
import pytest

import timelane as tl
from helpers.leftovers import children, is_running, nothing_left_behind, shared_memory
from helpers.pipelines import run_blocking
from helpers.waiting import script
from timelane.pipelines import processes
from timelane.pipelines.worker import BLOCK_BYTES


@pytest.fixture(autouse=True)
def clean():
    with nothing_left_behind():
        yield


def run_each(**options):
    """A stage whose items are functions, so that one worker can try many things."""
    return tl.stage(lambda function: function(), processes=True, **options)


def wait_until_gone(pids):
    """They are not this process's children, so there is nothing to wait on."""
    while any(map(is_running, pids)):
        time.sleep(0.01)


def bytes_written():
    return int(Path("/proc/self/io").read_text().split()[3])


@pytest.mark.parametrize("own", [None, "7"])
def test_workers_share_the_cpus_among_their_libraries_threads(monkeypatch, own):
    monkeypatch.setattr(processes, "usable_cpus", lambda: 12)
    for name in processes.THREAD_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    if own:
        monkeypatch.setenv("OMP_NUM_THREADS", own)
    reading = tl.stage(lambda name: os.getenv(name), 4, processes=True)
    with tl.pipeline(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], reading) as results:
        assert list(results) == ([own, None] if own else ["3", "3"])


def test_arrays_of_every_size_and_layout_come_back_as_the_callers_own():
    large = np.arange(BLOCK_BYTES // 3, dtype="float64")
    arrays = [large, large[::2], large[:90_000].reshape(300, 300).T, large[:5], large[:0]]
    items = [*arrays, {"parts": [large, large[:70_000]]}, np.array(["a", None] * 9000)]
    with tl.pipeline(items, tl.stage(lambda same: same, processes=True)) as results:
        returned = list(results)
    np.testing.assert_equal(returned, items)
    assert all(each.flags.writeable for each in returned[: len(arrays)])


@pytest.mark.linux
def test_large_arrays_go_through_a_block_with_no_name_and_not_the_pipe():
    before = bytes_written()
    with tl.pipeline(
        [np.ones(BLOCK_BYTES)], tl.stage(lambda same: same, processes=True)
    ) as results:
        list(results)
        (block,) = shared_memory()
        assert block.endswith("(deleted)") and bytes_written() - before < 300_000


def test_an_error_fails_only_its_item_and_keeps_its_worker():
    class Awkward(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")

    def awkward():
        raise Awkward(1, 2)

    items = [os.getpid, lambda: {}["key"], awkward, threading.Lock, threading.Lock(), os.getpid]
    first, missing, odd, result, item, last = run_blocking(items, run_each(), on_error="return")
    assert first == last != os.getpid()
    assert type(missing) is KeyError and '{}["key"]' in str(missing.__cause__)
    assert type(odd) is tl.ExecutionError and "Awkward: 1 and 2" in str(odd)
    assert all(type(each) is TypeError and "pickle" in str(each) for each in (result, item))


@pytest.mark.posix
def test_a_worker_that_dies_fails_only_its_item(tmp_path):
    def die_once():
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(3)
        return "again"

    items = [die_once, lambda: os.kill(os.getpid(), signal.SIGKILL), lambda: "after"]
    again, killed, after = run_blocking(items, run_each(retries=1), on_error="return")
    assert (again, after) == ("again", "after")
    assert type(killed) is tl.ExecutionError and "killed by signal 9" in str(killed)


@pytest.mark.linux
def test_a_worker_that_dies_between_items_fails_none():
    gone = threading.Event()

    def source():
        yield os.getpid
        gone.wait(60)
        yield os.getpid

    with tl.pipeline(source(), run_each()) as results:
        os.kill(first := next(results), signal.SIGKILL)
        os.waitid(os.P_PID, first, os.WEXITED | os.WNOWAIT)
        gone.set()
        assert next(results) != first


def test_a_timeout_kills_the_worker_and_what_it_started():
    def start_and_stall(seconds):
        yield subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"]).pid
        time.sleep(seconds)

    stage = tl.flat_map(start_and_stall, processes=True, timeout=1)
    started, error = run_blocking([100], stage, on_error="return")
    assert type(error) is TimeoutError and "start_and_stall" in str(error)
    wait_until_gone([started])


@pytest.mark.anyio
async def test_cancelling_kills_a_generator_that_never_ends():
    with anyio.CancelScope() as scope:
        async with tl.pipeline([0], tl.flat_map(itertools.count, processes=True)) as results:
            async for number in results:
                if number == 100:
                    scope.cancel()
    assert results.stats()[0].outputs <= 101 + 32


def test_a_function_that_cannot_get_there_ends_the_run():
    class Unloadable:
        def __call__(self, item):
            return item

        def __reduce__(self):
            return __import__, ("no_such_module",)

    lock = threading.Lock()
    with pytest.raises(tl.InputError, match=r"cannot be sent .*lock"):
        run_blocking([1], tl.stage(lambda _: lock.locked(), processes=True))
    with pytest.raises(tl.ExecutionError, match=r"cannot load Unloadable: .*no_such_module"):
        run_blocking([1], tl.stage(Unloadable(), processes=True), on_error="return")


@pytest.mark.posix
@pytest.mark.parametrize("closed", [">&-", "<&- >&- 2>&-"])
def test_a_program_needs_no_standard_streams(closed):
    code = """
        import os, timelane as tl
        def noisy(number):
            print("noise", flush=True)
            os.write(1, b"noise")
            return abs(number)
        with tl.pipeline([-1, -2], tl.stage(noisy, processes=True), progress=True) as results:
            assert list(results) == [1, 2]
    """
    subprocess.run(["sh", "-c", f'exec "$@" {closed}', "sh", *script(code)], check=True, timeout=60)


SCRIPT = """
    import os, signal, sys, timelane as tl
    from dataclasses import dataclass
    signal.signal(signal.SIGINT, signal.default_int_handler)
    SEEN = []

    @dataclass
    class Job:
        power: int
        def note(self):
            SEEN.append(self.power)

    def work(job):
        assert "timelane" not in sys.modules
        os.write(1, b"%d\\n" % os.getpid())
        return Job(sum(range(10**job.power)))  # It holds the GIL throughout.

    with tl.pipeline([Job(0), Job(1), Job(10)], tl.stage(work, processes=True)) as results:
        for result in results:
            result.note()
            if SEEN == [0, 45]:
                os.write(1, b"classes work\\n")
"""


@pytest.mark.parametrize("number", [2, 9], ids=["Ctrl-C", "kill -9"])
@pytest.mark.linux
def test_a_script_with_no_main_guard_takes_its_workers_with_it(tmp_path, number):
    (path := tmp_path / "job.py").write_text(textwrap.dedent(SCRIPT))
    options = {"stdout": -1, "stderr": -1, "text": True, "start_new_session": True}
    with subprocess.Popen([sys.executable, path], **options) as parent, ExitStack() as stack:
        stack.callback(parent.kill)
        lines = sorted(parent.stdout.readline() for _ in range(4))
        assert lines[1:] == [lines[0], lines[0], "classes work\n"]
        family, blocks = children(parent.pid), shared_memory(parent.pid)
        assert int(lines[0]) in family
        assert [block.endswith("(deleted)") for block in blocks] == [True]
        (os.killpg if number == signal.SIGINT else os.kill)(parent.pid, number)
        errors = parent.communicate(timeout=30)[1]
    wait_until_gone(family)
    assert errors.count("Traceback") == errors.count("KeyboardInterrupt") == (number == 2)
    assert "leaked" not in errors
