"""`commit=`: nothing is recorded as done before it is durable."""

import contextlib
import os
import sqlite3
import subprocess
import threading
from collections import Counter

import anyio
import pytest

import timelane as tl
from helpers.pipelines import run_blocking
from helpers.waiting import script
from timelane.pipelines import commits
from timelane.testing import explore

pytestmark = pytest.mark.anyio


@pytest.fixture
def path(tmp_path):
    return tmp_path / "job.progress"


@pytest.fixture
def often(monkeypatch):
    monkeypatch.setattr(commits, "COMMIT_SECONDS", 0.001)


def left_of(count, path, *stages):
    return run_blocking(range(count), *stages, checkpoint=path, commit=None)


class Buffered:
    """Like a buffered file, it keeps only what a commit has taken."""

    def __init__(self):
        self.buffer, self.durable, self.threads = [], [], []

    def commit(self):
        self.durable += self.buffer
        self.buffer.clear()
        self.threads.append(threading.current_thread())

    async def commit_later(self):
        rows, self.buffer = self.buffer, []
        await anyio.lowlevel.checkpoint()
        self.durable += rows
        self.threads.append(threading.current_thread())

    def commit_by_lambda(self):
        return self.commit_later()


@pytest.mark.parametrize("how", ["commit", "commit_later", "commit_by_lambda"])
@pytest.mark.parametrize("blocking", [False, True])
@pytest.mark.parametrize(
    ("ending", "stored", "done"),
    [("end", 9, 9), ("break", 5, 4), ("stage error", 4, 4), ("own error", 0, 0)],
)
async def test_the_last_commit(path, monkeypatch, how, blocking, ending, stored, done):
    monkeypatch.setattr(commits, "COMMIT_SECONDS", 3600)
    out, fails = Buffered(), ending == "stage error"

    def work(number):
        return {}[number] if fails and number == 4 else number

    def store(number):
        out.buffer.append(number)
        if (ending, number) == ("own error", 4):
            raise KeyError
        return (ending, number) == ("break", 4)

    flow = tl.pipeline(range(9), work, checkpoint=path, commit=getattr(out, how))
    with pytest.raises(KeyError) if "error" in ending else contextlib.nullcontext():
        if blocking:
            with flow as results:
                any(map(store, results))
        else:
            async with flow as results:
                async for number in results:
                    if store(number):
                        break
    fails = False
    assert (out.durable, len(out.threads)) == (list(range(stored)), stored > 0)
    assert left_of(9, path, work) == list(range(done, 9))
    if how == "commit" or not blocking:
        assert set(out.threads) <= {threading.current_thread()}


async def test_it_comes_once_a_second_and_does_not_wait_for_the_next_result(tmp_path):
    async def source():
        for number in range(12):
            await anyio.sleep(100 if number == 11 else 0.3)
            yield number

    async def run(device):
        start, times = anyio.current_time(), []
        options = {
            "checkpoint": tmp_path / str(device.seed),
            "commit": lambda: times.append(round(anyio.current_time() - start)),
        }
        async with tl.pipeline(source(), **options) as results:
            async for _ in results:
                pass
        assert times[:5] == [1, 2, 3, 4, 103] and len(times) <= 6

    await explore(run, seeds=3)


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_commit_that_fails_is_the_last_and_records_nothing(path, often, is_async):
    seen, counts = [], []

    def commit():
        counts.append(len(seen))
        if len(counts) == 3:
            raise OSError("the disk is full")

    async def commit_later():
        commit()

    options = {"checkpoint": path, "commit": commit_later if is_async else commit}
    async with tl.pipeline(range(10**9), **options) as results:
        with pytest.raises(OSError, match="full"):
            async for number in results:
                seen.append(number)
    assert len(counts) == 3
    assert left_of(counts[1] + 1, path) == [counts[1]]


async def test_cancelling_a_wait_leaves_a_commit_to_finish(path, often):
    out, scope = Buffered(), None

    async def commit():
        scope.cancel()
        await out.commit_later()

    async with tl.pipeline(range(10**9), checkpoint=path, commit=commit) as results:
        count = 0
        while len(out.threads) < 5:
            with anyio.CancelScope() as scope:
                out.buffer.append(await anext(results))
                count += 1
    assert out.durable == list(range(count))


async def test_cancelling_the_block_cancels_a_commit(path):
    ended = []

    async def commit():
        scope.cancel()
        try:
            await anyio.sleep_forever()
        finally:
            ended.append(True)

    with anyio.CancelScope() as scope:
        async with tl.pipeline(range(3), checkpoint=path, commit=commit) as results:
            async for _ in results:
                pass
    assert ended and left_of(3, path) == [0, 1, 2]


@pytest.mark.parametrize("option", ["commit", "key"])
def test_stop_iteration_is_not_taken_for_the_end(path, option):
    options = {"commit": None, option: lambda *_: next(iter(()))}
    with pytest.raises(RuntimeError, match=f"{option}= raised StopIteration"):
        run_blocking(range(3), checkpoint=path, **options)


def test_a_transaction_that_is_rolled_back_is_not_recorded(path, monkeypatch):
    monkeypatch.setattr(commits, "COMMIT_SECONDS", 3600)
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        db.execute("CREATE TABLE rows (number CHECK (number < 3))")
        flow = tl.pipeline(range(5), checkpoint=path, commit=db.commit)
        with pytest.raises(sqlite3.IntegrityError), flow as results, db:
            for number in results:
                db.execute("INSERT INTO rows VALUES (?)", (number,))
    assert left_of(5, path) == [0, 1, 2, 3, 4]


def test_threads_that_share_the_results_commit_one_at_a_time(path, often):
    seen, durable, alone = [], set(), threading.Lock()

    def commit():
        assert alone.acquire(blocking=False)
        durable.update(seen.copy())
        alone.release()

    def consume():
        for number in results:
            seen.append(number)

    with tl.pipeline(range(3000), checkpoint=path, commit=commit) as results:
        threads = [threading.Thread(target=consume) for _ in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert durable == set(range(3000)) and left_of(3000, path) == []


@pytest.mark.posix
def test_a_checkpoint_that_cannot_be_written_ends_the_run(path):
    code = f"""
        import resource, timelane as tl
        with tl.pipeline(range(10**9), checkpoint={str(path)!r}, commit=None) as results:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
            for number in results:
                print(number)
    """
    done = subprocess.run(script(code), capture_output=True, text=True, timeout=60)
    assert f"OSError: cannot use the checkpoint {path}" in done.stderr
    count = len(done.stdout.split())
    assert left_of(count + 1, path)[0] in range(count - 32, count + 1)


KILLED = """
    import itertools, os, random, signal, sqlite3, threading, anyio, timelane as tl
    from timelane.pipelines import checkpoint, commits, interface, store
    commits.COMMIT_SECONDS, store.MAX_UNINDEXED, store.FILTER_BYTES = 0.003, 100, 100
    os.chdir({folder!r})
    loop = {loop!r}
    anyio.run(anyio.sleep, 0, **loop or dict())  # So that no child has to import it.

    def job(sink, number, seconds, is_async):
        if sink == "file":
            file = open(sink, "a")
            write, commit = lambda row: file.write(" %d" % row), file.flush
        else:
            db = sqlite3.connect(sink)
            db.executescript("PRAGMA synchronous = OFF; CREATE TABLE IF NOT EXISTS rows (row)")
            write, commit = lambda row: db.execute("INSERT INTO rows VALUES (?)", [row]), db.commit
        count = itertools.count(1)

        def commit_and_aim():
            commit()
            if next(count) == 2:
                threading.Timer(seconds, os.kill, (os.getpid(), number)).start()

        async def commit_later():
            await anyio.lowlevel.checkpoint()
            commit_and_aim()

        flow = tl.pipeline(
            itertools.count(), tl.stage(abs, workers=2), ordered=False,
            checkpoint=sink + ".progress", commit=commit_later if is_async else commit_and_aim,
        )

        async def consume():
            async with flow as results:
                async for row in results:
                    write(row)

        if loop:
            anyio.run(consume, **loop)
        with flow as results:
            for row in results:
                write(row)

    chance = random.Random(0)
    for sink, number in itertools.product(("file", "db"), (signal.SIGTERM, signal.SIGKILL)):
        for is_async in (False, bool(loop)):
            seconds = chance.uniform(0.001, 0.01)
            if not os.fork():
                job(sink, number, seconds, is_async)
            assert os.waitstatus_to_exitcode(os.wait()[1]) == -number
"""
LOOPS = {
    "blocking": None,
    "asyncio": {"backend": "asyncio"},
    "uvloop": {"backend_options": {"use_uvloop": True}},
    "trio": {"backend": "trio"},
}


@pytest.mark.posix
@pytest.mark.parametrize("loop", LOOPS)
def test_sigterm_and_sigkill_lose_no_row_of_a_file_or_a_database(tmp_path, loop):
    code = KILLED.format(folder=str(tmp_path), loop=LOOPS[loop])
    subprocess.run(script(code), check=True, timeout=100)
    with contextlib.closing(sqlite3.connect(tmp_path / "db")) as db:
        stored = {
            "db": {number for (number,) in db.execute("SELECT * FROM rows")},
            "file": set(map(int, (tmp_path / "file").read_text().split())),
        }
    for sink, rows in stored.items():
        count = max(rows) + 1000
        done = set(range(count)) - set(left_of(count, tmp_path / f"{sink}.progress", abs))
        assert done and done <= rows


@pytest.mark.posix
def test_with_nothing_to_commit_kills_repeat_at_most_a_window(path):
    """A timer kills the job at moments that nothing in it chose, again and again."""
    code = f"""
        import os, random, signal, timelane as tl
        from timelane.pipelines import store
        store.MAX_UNINDEXED, store.FILTER_BYTES = 50, 100

        def cut(number):
            os.write(1, b"cut %d\\n" % number)
            return [(number, part) for part in range(number % 4)]

        def job(seconds):
            stages = tl.flat_map(cut, workers=2), tl.stage(tuple, workers=2)
            options = dict(window=8, ordered=False, checkpoint={str(path)!r}, commit=None)
            with tl.pipeline(range(1000), *stages, **options) as results:
                for count, result in enumerate(results):
                    if count == 20:
                        signal.setitimer(signal.ITIMER_REAL, seconds)
                    os.write(1, b"result %d %d\\n" % result)

        chance, status = random.Random(0), 1
        while status:
            seconds = chance.uniform(0.001, 0.03)
            if not os.fork():
                job(seconds)  # Nothing handles SIGALRM, so it kills as SIGKILL does.
                os._exit(0)
            status = os.waitstatus_to_exitcode(os.wait()[1])
            assert status in (0, -signal.SIGALRM)
            os.write(1, b"end\\n")
    """
    environment = {**os.environ, "PYTHONWARNINGS": "ignore::DeprecationWarning"}
    output = subprocess.check_output(script(code), text=True, timeout=100, env=environment)
    runs = [run.splitlines() for run in output.split("end\n")[:-1]]
    assert len(runs) > 1
    everything = Counter(line for run in runs for line in run)
    assert {f"result {n} {part}" for n in range(1000) for part in range(n % 4)} <= set(everything)
    earlier = set()
    for run in runs:
        delivered = {line.split()[1] for line in run if line.startswith("result")}
        assert len(delivered & earlier) <= 8
        earlier |= {line.split()[1] for line in run}
