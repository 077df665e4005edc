"""Which items a checkpoint skips, and which files it refuses."""

import datetime
import enum
import io
import itertools
import os
import random
import re
import shutil
import sqlite3
import subprocess
import threading
from collections import deque
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import anyio
import numpy as np
import pytest
from PIL import Image

import timelane as tl
from helpers import version1_checkpoints as version1
from helpers.pipelines import run_blocking
from helpers.version1_checkpoints import Opaque, Record, database_row
from helpers.waiting import script
from timelane.pipelines import store
from timelane.pipelines.digests import digest

pytestmark = pytest.mark.anyio


@pytest.fixture
def path(tmp_path):
    return tmp_path / "job.progress"


@pytest.fixture
def take(path):
    def take(count, *args, **options):
        with tl.pipeline(*args, checkpoint=path, commit=None, **options) as results:
            return list(itertools.islice(results, count))

    return take


@pytest.fixture
def run(take):
    return lambda *args, **options: take(None, *args, **options)


@pytest.fixture
def refused(path, run):
    """Checks that a run names the file and the reason, and leaves the folder as it was."""

    def refused(message, *args, **options):
        before = {each: each.read_bytes() for each in path.parent.iterdir()}
        with pytest.raises(tl.InputError, match=f"{path.name} {message}"):
            run(*args, **options)
        assert {each: each.read_bytes() for each in path.parent.iterdir()} == before

    return refused


async def test_a_finished_job_has_nothing_left_but_what_its_source_gains(collect, path):
    assert await collect(range(5), str, checkpoint=path, commit=None) == list("01234")
    assert await collect(range(5), str, checkpoint=str(path), commit=None) == []
    async with tl.pipeline(range(7), tl.stage(str, 2), checkpoint=path, commit=None) as results:
        assert [each async for each in results] == list("56")
    assert results.stats().skipped == 5
    assert list(path.parent.iterdir()) == [path]


def test_an_item_is_done_when_the_consumer_is_back_after_its_last_result(take):
    job = [2, 0, 3, 1], tl.flat_map(lambda n: [n] * n), tl.batch(2)
    assert take(1, *job) == [[2, 2]]
    assert take(2, *job) == [[2, 2], [3, 3]]
    assert take(2, *job) == [[3, 3], [3, 1]]
    assert take(9, *job) == [[3, 3], [3, 1]]
    assert take(9, *job) == []


def test_a_raised_error_comes_again_and_a_returned_one_does_not(run):
    job = ["1", "two", "3"], int
    with pytest.raises(ValueError):
        run(*job)
    error, three = run(*job, on_error="return")
    assert (type(error), three) == (ValueError, 3)
    assert run(*job) == []


async def test_each_consumer_answers_for_its_own_result(path, run):
    async def consume():
        async for _ in results:
            pass

    async with tl.pipeline(range(50), checkpoint=path, commit=None, window=2) as results:
        assert await anext(results) == 0
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(consume)
            tasks.start_soon(consume)
    assert run(range(50)) == [0]


def test_a_thread_does_not_answer_for_one_that_has_ended(path, run):
    with tl.pipeline(range(9), checkpoint=path, commit=None) as results:
        for _ in range(9):  # The system gives them the same id.
            (thread := threading.Thread(target=next, args=[results])).start()
            thread.join()
    assert run(range(9)) == list(range(9))


def test_more_items_than_are_held_in_memory(take, run, refused, monkeypatch):
    monkeypatch.setattr(store, "MAX_UNINDEXED", 50)
    monkeypatch.setattr(store, "SEGMENT_ROWS", 70)
    monkeypatch.setattr(store, "FILTER_BYTES", 100)
    assert take(301, range(400)) == list(range(301))
    assert run(range(400)) == list(range(300, 400))
    refused("is from another job: its source had at least 400", range(399))


# Other jobs.


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ((range(9), repr), "its stages were str, not repr"),
        ((range(1, 10), str), "item 0 of its source"),
        (([0, 1, 3, 2, 4], str), "item 2 of its source"),
        ((range(3), str), "its source had at least 4 items"),
    ],
)
def test_another_job_is_refused_before_it_does_anything(take, refused, job, message):
    take(5, range(9), str)
    refused(f"is from another job: {message}", *job, on_error="return")


def test_another_job_adds_nothing_while_its_source_is_in_doubt(take, refused):
    job = tl.filter(str.isupper), tl.batch(2)
    assert take(1, "AbC", *job) == [["A", "C"]]
    refused("is from another job", "xyZ", *job, window=1)


Colour = enum.Enum("Colour", "RED GREEN")


def unlike_items():
    plain = "1", 1, 1.0, b"1", "\ud800", 10**5000, None, "None", "", range(3), Path("c"), abs, int
    nests = [], {}, set(), ("a", "b"), ("ab",), [["a"], "b"], {"a", "b"}, {"a": "b"}, deque([7])
    arrays = np.arange(6), np.arange(6).reshape(2, 3), np.arange(6).reshape(3, 2).T, np.ones(())
    makers = [
        *(Opaque, database_row, Colour, slice, datetime.timedelta, datetime.time),
        lambda n: np.ma.array([1, 2], mask=[0, n - 1]),
        lambda n: np.timedelta64(1, " sh"[n]),
        lambda n: Record(str(n), frozenset("abc")),
        lambda n: SimpleNamespace(a=n),
        lambda n: re.compile(str(n)),
        lambda n: io.StringIO(str(n)),
        lambda n: Image.new("L", (2, 2), n),
        lambda n: [[[[[[[[n]]]]]]]],
    ]
    odd = [np.array([n], kind) for n in (1, 2) for kind in ("O", "T", "M8[D]", "i1,f4", "g")]
    return [*plain, *nests, *arrays, *odd, *(make(n) for make in makers for n in (1, 2))]


def test_digests_tell_items_apart_but_not_their_addresses_or_orders():
    first, second = unlike_items(), unlike_items()
    assert [*map(digest, first)] == [*map(digest, second)]
    assert len({*map(digest, first)}) == len(first)
    assert digest({"a": 1, "b": 2}) == digest({"b": 2, "a": 1})
    first.append(first)
    assert digest(first) != digest(second)


def test_digests_stay_as_they_are_stored():
    item = {"a": [1, "b", b"c", None, 0.5], "d": {"e", "f"}, "g": np.arange(2, dtype="<i4")}
    assert (
        digest([item, Opaque(1), Record("h", frozenset())]).hex()
        == "1d7b713f21bd7b49cd4a5f1d01dcfdc2"
    )


@pytest.mark.parametrize("make", [Opaque, database_row, lambda n: np.array([n, "a"], object)])
def test_items_of_any_type_are_compared(run, refused, make):
    assert len(run(map(make, range(3)))) == 3
    assert run(map(make, range(3))) == []
    refused("is from another job", map(make, range(10, 13)))


@pytest.mark.parametrize("part", [object(), threading.Lock(), lambda: 0, (n for n in "a")])
def test_an_item_that_cannot_be_compared_is_refused_in_the_first_run(run, part):
    with pytest.raises(tl.InputError, match=r"could not tell item 1 .* pass a key="):
        run([0, {"part": part}])
    assert run([0, 1]) == [1]


# Keys.


@pytest.mark.parametrize("unindexed", [7, 1000])
def test_with_keys_the_source_may_gain_lose_and_reorder_items(take, monkeypatch, unindexed):
    monkeypatch.setattr(store, "SEGMENT_ROWS", 70)
    monkeypatch.setattr(store, "MAX_UNINDEXED", unindexed)
    monkeypatch.setattr(store, "FILTER_BYTES", 100)
    chance, done = random.Random(0), set()
    for _ in range(12):
        numbers = chance.choice([sorted, list])(chance.sample(range(300), 200))
        rows = [{"id": (f"a{number}", number), "other": object()} for number in numbers]
        results = [row["id"][1] for row in take(20, rows, key=lambda row: row["id"])]
        assert results == [number for number in numbers if number not in done][:20]
        done.update(results[:19])


def test_with_keys_a_failed_item_is_tried_until_it_succeeds(run):
    def cut(word):
        yield from word

    def check(letters):
        return [KeyError(each) if each in bad else each for each in letters]

    stages = tl.flat_map(cut), tl.batch(2), check, tl.unbatch()
    for bad, again in (("bd", "abcde"), ("b", "abcd"), ("", "abc"), ("", "")):  # noqa: B007
        results = run(["abc", "d", "e"], *stages, key=str, on_error="return")
        assert "".join(str(each).strip("'") for each in results) == again


@pytest.mark.parametrize("unindexed", [1, 1000])
@pytest.mark.parametrize("earlier", [[], [0], [50]])
@pytest.mark.parametrize("repeated", [0, 49, np.int64(3)])
def test_a_repeated_key_is_an_error(run, monkeypatch, unindexed, earlier, repeated):
    monkeypatch.setattr(store, "MAX_UNINDEXED", unindexed)
    monkeypatch.setattr(store, "FILTER_BYTES", 100)
    run(earlier, key=lambda same: same)
    with pytest.raises(tl.InputError, match=f"item 50 of the source .* earlier one: .*{repeated}"):
        run([*range(50), repeated], key=lambda same: same)
    assert run(range(50), key=lambda same: same) == []


def test_with_keys_a_file_that_has_changed_is_done_again(run, tmp_path):
    files = [tmp_path / name for name in "abc"]
    for file in files:
        file.write_text("old")
    run(files[:2], Path.read_text, key=lambda file: file.name)
    files[1].write_text("newer")
    assert run(files[::-1], Path.read_text, key=lambda file: file.name) == ["old", "newer"]


def test_keys_and_positions_do_not_share_a_file(path, run, refused):
    run("ab", key=str)
    refused("is from another job: it had a key=", "ab")
    refused("is from another job: its stages were none, not str", "ab", str, key=str)
    path.unlink()
    run("ab")
    refused("is from another job: it had no key=", "ab", key=str)


def test_a_released_checkpoint_may_go_on_with_keys(path, run):
    sample(path, "paths-unordered")
    items, left = version1.items_of("paths"), version1.LEFT["unordered"]
    assert run(items, version1.work, key=str) == [items[at] for at in left]
    assert run(["new", *reversed(items)], version1.work, key=str) == ["new"]


# Files that items name.


@pytest.mark.parametrize(
    "name", [Path, str, lambda p: {"id": 1, "files": [str(p)]}, Opaque, lambda p: p.name]
)
def test_a_file_that_has_changed_is_done_again(run, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    files = [tmp_path / f"{number}.txt" for number in range(4)]
    for file in files:
        file.write_text("old")
    items = [name(file) for file in files]
    assert run(items) == items
    before = files[1].stat().st_mtime_ns
    files[1].write_text("longer")
    os.utime(files[1], ns=(before, before))
    os.utime(files[2], (0, 0))
    files[3].unlink()
    assert run(items) == items[1:3]
    assert run(items) == []


def test_a_file_that_changes_while_it_is_in_use_is_done_again(path, run, tmp_path):
    (file := tmp_path / "note").write_text("half")
    with tl.pipeline([file], Path.read_text, checkpoint=path, commit=None) as results:
        for _ in results:
            file.write_text("half and half")
    assert run([file], Path.read_text) == ["half and half"]


def test_a_new_file_is_a_change_only_if_its_item_failed(run, tmp_path):
    pairs = [(tmp_path / f"{name}.in", tmp_path / f"{name}.out") for name in "ab"]
    job = pairs, lambda pair: shutil.copy(*pair)
    pairs[0][0].touch()
    assert type(run(*job, on_error="return")[1]) is FileNotFoundError
    assert run(*job) == []
    pairs[1][0].touch()
    assert run(*job) == [pairs[1][1]]


def test_text_that_is_no_local_path_is_not_looked_up(run, monkeypatch):
    asked = []
    monkeypatch.setattr("timelane.pipelines.stamps._regular_file", asked.append)
    run(["A sentence.", "3.14", "id-7", "file://a/b.txt", "//a/b.txt", r"\\a\b", "a/b\nc", "a.mp3"])
    assert asked == ["a.mp3"]


# The file itself.


def test_a_checkpoint_serves_one_run_at_a_time(path, run):
    code = f"""
        import timelane as tl
        with tl.pipeline(range(4), checkpoint={str(path)!r}, commit=None) as results:
            print(next(results), flush=True)
            input()
    """
    with tl.pipeline(range(4), checkpoint=path, commit=None):
        with pytest.raises(tl.InputError, match=f"{path.name} is in use"):
            run(range(4))
        assert b"is in use" in subprocess.run(script(code), input=b"", capture_output=True).stderr
    with subprocess.Popen(script(code), stdin=-1, stdout=-1) as child:
        assert child.stdout.readline().strip() == b"0"
        with pytest.raises(tl.InputError, match="is in use"):
            run(range(4))
        child.kill()
    assert run(range(4)) == [0, 1, 2, 3]


def test_other_files_are_refused(path, run, refused):
    for content in (b"", b"id,text\n1,a\n"):
        path.write_bytes(content)
        refused("is damaged, or is some other kind of file", range(3))
    path.unlink()
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript("PRAGMA journal_mode = WAL; CREATE TABLE results (id)")
    refused("is damaged, or is some other kind of file", range(3))
    path.unlink()
    run(range(3))
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA user_version = 9")
    refused("has version 9", range(3))


@pytest.mark.parametrize("key", [None, str])
@pytest.mark.parametrize("indexed", [False, True])
def test_damage_is_refused_or_loses_nothing(path, take, run, refused, monkeypatch, indexed, key):
    if indexed:
        monkeypatch.setattr(store, "MAX_UNINDEXED", 1)
        monkeypatch.setattr(store, "FILTER_BYTES", 100)
    take(201, range(203), key=key)
    content, chance, refusals = path.read_bytes(), random.Random(0), 0
    for length in range(0, len(content), 2048):
        path.write_bytes(content[:length])
        refused("is damaged", range(203), key=key)
    for place in chance.sample([at for at, byte in enumerate(content) if byte], 60):
        damaged = bytearray(content)
        damaged[place] ^= 1 << chance.randrange(8)
        path.write_bytes(damaged)
        try:
            *repeated, a, b, c = run(range(203), key=key)
            assert [a, b, c] == [200, 201, 202] and (indexed or not repeated)
        except tl.InputError as error:
            refusals += 1
            assert path.name in str(error) and path.read_bytes() == damaged
    assert refusals > 5


def test_a_deleted_checkpoint_starts_again_whatever_a_kill_left(path, run):
    log = path.with_name(f"{path.name}-wal")
    with tl.pipeline(range(9), checkpoint=path, commit=None) as results:
        list(results)
        left = log.read_bytes()
    path.unlink()
    log.write_bytes(left)
    assert run(range(9)) == list(range(9))


def test_a_folder_that_is_missing_is_named(tmp_path):
    with pytest.raises(OSError, match=r"checkpoint .*nowhere"):
        run_blocking([1], checkpoint=tmp_path / "nowhere" / "job", commit=None)


# Those of release 0.2.


def sample(path, name):
    return shutil.copyfile(version1.SAMPLES / f"{name}.progress", path).read_bytes()


@pytest.mark.parametrize("ending", version1.LEFT)
@pytest.mark.parametrize("kind", version1.KINDS)
def test_a_released_checkpoint_resumes(path, run, refused, kind, ending):
    """Items that it knew only by their type are done again."""
    sample(path, f"{kind}-{ending}")
    items, others = version1.items_of(kind), version1.items_of(kind, first=10)
    left = version1.LEFT[ending] if kind in version1.COMPARED else range(len(items))
    results = run(items, version1.work)
    assert [id(each) for each in results] == [id(items[at]) for at in left]
    assert list(path.parent.iterdir()) == [path] and path.read_bytes().startswith(b"SQLite")
    assert run(items, version1.work) == []
    refused("is from another job", others, version1.work)


@pytest.mark.parametrize("kind", version1.COMPARED)
def test_a_released_checkpoint_refuses_another_job(path, refused, kind):
    sample(path, f"{kind}-unordered")
    items = version1.items_of(kind)
    refused("is from another job: its stages were work, not str", items, str)
    refused("is from another job: items 5 to 5", [*items[:5], *items[6:]], version1.work)
    refused("is from another job: its source had at least 6", items[:5], version1.work)


def test_a_released_checkpoint_keeps_progress_before_it_is_all_checked(path, take, run):
    content, items = sample(path, "objects-finished"), version1.items_of("objects")
    assert take(3, items, version1.work, window=1) == items[:3]
    assert path.read_bytes() == content
    assert run(items, version1.work) == items[2:]


def test_a_released_checkpoint_does_not_cover_a_newer_file(path, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sample(path, "paths-finished")
    items, written = version1.items_of("paths"), path.stat().st_mtime
    Path("photos").mkdir()
    for number, item in enumerate(items):
        Path(item).touch()
        os.utime(item, (written, written + (60 if number == 2 else -60)))
    assert run(items, version1.work) == [items[2]]


def test_any_changed_byte_of_a_released_checkpoint_is_refused(path, refused):
    content = sample(path, "texts-killed")
    for place in range(len(content)):
        path.write_bytes(content[:place] + bytes([content[place] ^ 0x41]) + content[place + 1 :])
        refused("is damaged", version1.items_of("texts"), version1.work)


@pytest.mark.parametrize(
    ("change", "done"),
    [
        (lambda content: content[:-5], 4),
        (lambda content: content[:-5] + bytes(9), 4),
        (lambda content: content.replace(b"\n", b"\r\n"), 5),
    ],
    ids=["kill", "power cut", "Windows"],
)
def test_a_released_checkpoint_may_be_cut_short_or_have_other_line_ends(path, run, change, done):
    path.write_bytes(change(sample(path, "texts-killed")))
    items = version1.items_of("texts")
    assert run(items, version1.work) == items[done:]
