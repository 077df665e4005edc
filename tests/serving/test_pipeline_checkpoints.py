import itertools
import os
import subprocess
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import anyio
import numpy as np
import pytest

import timelane as tl
from support.pipelines import run_blocking
from support.waiting import script
from timelane.runtime.pipeline import checkpoint as checkpoints
from timelane.runtime.pipeline.digests import digest

pytestmark = pytest.mark.anyio


@pytest.fixture
def path(tmp_path):
    return tmp_path / "job.progress"


def take(count, *args, **options):
    with tl.pipeline(*args, **options) as results:
        return list(itertools.islice(results, count))


async def test_a_finished_job_has_nothing_left_but_what_its_source_gains(collect, path):
    assert await collect(range(5), str, checkpoint=path) == list("01234")
    assert await collect(range(5), str, checkpoint=str(path)) == []
    async with tl.pipeline(range(7), tl.stage(str, workers=2), checkpoint=path) as results:
        assert [each async for each in results] == list("56")
    assert results.stats().skipped == 5
    assert list(path.parent.iterdir()) == [path]


def test_an_item_is_done_when_the_consumer_is_back_after_its_last_result(path):
    job = [2, 0, 3, 1], tl.flat_map(lambda n: [n] * n), tl.batch(2)
    assert take(1, *job, checkpoint=path) == [[2, 2]]
    assert take(2, *job, checkpoint=path) == [[2, 2], [3, 3]]
    assert take(2, *job, checkpoint=path) == [[3, 3], [3, 1]]
    assert take(9, *job, checkpoint=path) == [[3, 3], [3, 1]]
    assert take(9, *job, checkpoint=path) == []


def test_a_raised_error_comes_again_and_a_returned_one_does_not(path):
    job = ["1", "two", "3"], int
    with pytest.raises(ValueError):
        run_blocking(*job, checkpoint=path)
    error, three = run_blocking(*job, checkpoint=path, on_error="return")
    assert (type(error), three) == (ValueError, 3)
    assert run_blocking(*job, checkpoint=path) == []


async def test_each_consumer_answers_for_its_own_result(path):
    async def consume():
        async for _ in results:
            pass

    async with tl.pipeline(range(50), checkpoint=path, window=2) as results:
        assert await anext(results) == 0
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(consume)
            tasks.start_soon(consume)
    assert run_blocking(range(50), checkpoint=path) == [0]


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ((range(9), repr), "its stages were str, not repr"),
        ((range(1, 10), str), "items 0 to 3 of its source"),
        (([1, 0, 2, 3, 4], str), "items 0 to 3 of its source"),
        ((range(3), str), "had at least 4 items"),
    ],
)
def test_another_job_is_refused_before_it_does_anything(path, job, message):
    take(5, range(9), str, checkpoint=path)
    before = path.read_bytes()
    with pytest.raises(tl.InputError, match=f"{path.name} is from another job: .*{message}"):
        take(1, *job, checkpoint=path, on_error="return")
    assert path.read_bytes() == before


def test_another_job_adds_nothing_while_its_source_is_in_doubt(path):
    job = tl.filter(str.isupper), tl.batch(2)
    assert take(1, "AbC", *job, checkpoint=path) == [["A", "C"]]
    before = path.read_bytes()
    with pytest.raises(tl.InputError, match="another job"):
        run_blocking("xyZ", *job, checkpoint=path)
    assert path.read_bytes() == before


def midway(path):
    """The file as a kill would leave it."""
    with tl.pipeline(range(9), checkpoint=path) as results:
        assert list(itertools.islice(results, 4)) == [0, 1, 2, 3]
        return path.read_bytes()


def test_any_changed_byte_is_refused(path):
    content = midway(path)
    for place in range(len(content)):
        damaged = bytearray(content)
        damaged[place] ^= 0x41
        path.write_bytes(damaged)
        with pytest.raises(tl.InputError, match=f"{path.name} is damaged"):
            run_blocking(range(9), checkpoint=path)
        assert path.read_bytes() == damaged


def test_only_the_lines_that_were_being_added_may_be_cut_short(path):
    content = midway(path)
    summary_end = len(b"".join(content.splitlines(keepends=True)[:2]))
    for length in range(0, len(content), 3):
        path.write_bytes(content[:length] + b"\0" * (length % 2))
        if length < summary_end:
            with pytest.raises(tl.InputError, match="is damaged"):
                run_blocking(range(9), checkpoint=path)
        else:
            assert take(1, range(9), checkpoint=path) == [content[:length].count(b"\n") - 2]


def test_a_later_version_is_named_and_windows_line_ends_are_read(path):
    content = midway(path)
    path.write_bytes(content.replace(b"checkpoint 1", b"checkpoint 2"))
    with pytest.raises(tl.InputError, match=f"{path.name} has version 2"):
        run_blocking(range(9), checkpoint=path)
    path.write_bytes(content.replace(b"\n", b"\r\n"))
    assert take(1, range(9), checkpoint=path) == [3]


def test_the_file_stays_short(path, monkeypatch):
    monkeypatch.setattr(checkpoints, "MAX_APPENDED", 10)
    with tl.pipeline(range(100), checkpoint=path) as results:
        assert max(path.read_bytes().count(b"\n") for _ in results) == 12
    assert run_blocking(range(101), checkpoint=path) == [100]


def test_a_file_that_cannot_be_written_ends_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "MAX_APPENDED", 1)
    (folder := tmp_path / "here").mkdir()
    with pytest.raises(OSError), tl.pipeline(range(9), checkpoint=folder / "job") as results:
        folder.rename(tmp_path / "gone")
        list(results)
    assert results.stats().consumer.items < 9


@dataclass
class Record:
    name: str


def test_digests_tell_items_apart_but_not_their_addresses_or_orders():
    def items():
        arrays = np.arange(6), np.arange(6).reshape(2, 3), np.arange(6).reshape(3, 2).T, np.ones(())
        nests = ("a", "b"), ("ab",), {"a": 1}, {"a": 2}, {1, 2}, Record("a"), Record("b")
        return [*arrays, *nests, "a", "\ud800", b"b", 1, 1.5, 10**5000, Path("c"), None, object()]

    first, second = items(), items()
    assert [digest(0, each) for each in first] == [digest(0, each) for each in second]
    assert len({digest(0, each) for each in first}) == len(first)
    assert digest(0, {"a": 1, "b": 2}) == digest(0, {"b": 2, "a": 1})
    first.append(first)
    assert digest(0, first) != digest(1, first)


@pytest.mark.posix
def test_kills_lose_nothing_and_repeat_at_most_a_window(path):
    """A timer kills the job at moments that nothing in it chose, again and again."""
    code = f"""
        import os, random, signal, timelane as tl
        from timelane.runtime.pipeline import checkpoint
        checkpoint.MAX_APPENDED = 50

        def cut(number):
            os.write(1, b"cut %d\\n" % number)
            return [(number, part) for part in range(number % 4)]

        def job(seconds):
            stages = tl.flat_map(cut, workers=2), tl.stage(tuple, workers=2)
            options = dict(window=8, ordered=False, checkpoint={str(path)!r})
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
