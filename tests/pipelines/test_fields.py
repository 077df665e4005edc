"""`take=` and `into=`, `unbatch`, and the notes on errors."""

import gc
import operator
import weakref
from collections import namedtuple

import numpy as np
import pytest

import timelane as tl
from helpers.pipelines import collect_async, run_blocking
from helpers.waiting import turns

pytestmark = pytest.mark.anyio

SCALAR, VECTOR = tl.Spec((), "int64"), tl.Spec(("n",), "int64")
Pair = namedtuple("Pair", "low high")


async def subtract(a, b):
    return a - b


async def test_every_kind_of_stage_reads_and_adds_fields(collect):
    rows = [{"a": 5, "b": 3}, {"a": 1, "b": 1}]
    stages = (
        tl.stage(subtract, take=["a", "b"], into="c"),
        tl.filter(bool, take="c"),
        tl.flat_map(range, take="c", into="d"),
        tl.stage(divmod, take=("a", "b"), into=("a", "e")),
        tl.stage(len, into="count"),
    )
    same = {"a": 1, "b": 3, "c": 2, "e": 2, "count": 5}
    assert await collect(rows, *stages) == [{**same, "d": 0}, {**same, "d": 1}]
    assert await collect(rows, tl.stage(str, take="a")) == ["5", "1"]
    assert rows == [{"a": 5, "b": 3}, {"a": 1, "b": 1}]


def test_a_process_gets_only_the_fields_that_it_takes():
    row = {"a": 5, "b": 3, "unpicklable": (n for n in "a")}
    stage = tl.stage(operator.sub, take=["a", "b"], into="c", processes=True)
    assert run_blocking([row], stage) == [{**row, "c": 2}]


@pytest.mark.parametrize(
    "result", [{"high": 2, "low": 1, "other": 0}, Pair(1, 2), np.array([1, 2])]
)
def test_several_results_go_by_name_or_else_by_position(result):
    assert run_blocking([{}], tl.stage(lambda _: result, into=["low", "high"])) == [
        {"low": 1, "high": 2}
    ]


@pytest.mark.parametrize(
    ("item", "options", "message"),
    [
        ({"b": 1}, {"take": "a"}, r"field 'a', but the item has only \['b'\]"),
        (1, {"take": "a"}, "take= reads a dict, but the item is a int"),
        (1, {"into": "a"}, "into= adds to a dict"),
        ({"a": 1}, {"into": ["a", "b"]}, r"the result has \['a'\]"),
        ({"a": (1,)}, {"take": "a", "into": ["a", "b"]}, "expected 2 values"),
        ({"a": "xy"}, {"take": "a", "into": ["a", "b"]}, "but got a str"),
        ({"a": Pair(1, 2)}, {"take": "a", "into": ["high", "b"]}, "'high' would go to .* 'b'"),
    ],
)
def test_an_item_or_a_result_that_does_not_fit_is_named(item, options, message):
    with pytest.raises(tl.InputError, match=message):
        run_blocking([item], tl.stage(lambda same: same, **options))


async def test_modules_with_fields_are_all_submitted_before_the_first_ends(cpu):
    submitted = tl.Semaphore()

    async def hold(x):
        await submitted.wait(1)
        return x + 1

    first = tl.compile(lambda x: tl.host_call(hold, x, result=SCALAR), SCALAR, device=cpu)
    both = tl.compile(lambda a, b: {"low": a - b, "high": a + b}, SCALAR, SCALAR, device=cpu)
    double = tl.compile(lambda x: x * 2, SCALAR, device=cpu)

    async def source():
        yield {"id": "one", "a": 10}
        assert cpu.stats().pending == 5
        submitted.signal(1)

    (row,) = await collect_async(
        source(),
        tl.stage(first, take="a", into="b"),
        tl.stage(double, take="a", into="unrelated"),
        tl.stage(both, take=["b", "a"], into=["high", "low"]),
        tl.stage(both, take=["high", "low"], into="outputs"),
        tl.stage(double, take="low", into="a"),
    )
    assert dict(row.pop("outputs")) == {"low": 22, "high": 20}
    assert row == {"id": "one", "a": -2, "b": 11, "unrelated": 20, "high": 21, "low": -1}
    assert {type(each) for each in row.values()} == {str, np.ndarray}


async def test_a_module_with_fields_has_the_whole_window_in_flight(cpu):
    opened = tl.Semaphore()

    async def hold(x):
        await opened.wait(1)
        return x

    module = tl.compile(lambda x: tl.host_call(hold, x, result=SCALAR), SCALAR, device=cpu)

    async def source():
        for number in range(20):
            yield {"x": number}
        assert cpu.stats().pending == 20
        opened.signal(1)

    rows = await collect_async(source(), tl.stage(module, take="x", into="y"))
    assert rows == [{"x": number, "y": number} for number in range(20)]


# Batches.


def test_after_a_batch_fields_are_lists_and_outputs_are_columns(cpu):
    module = tl.compile(lambda x: {"low": x - 1, "high": x + 1}, VECTOR, device=cpu)
    rows = [{"x": number} for number in range(4)]
    stage = tl.stage(module, take="x", into=["high", "low"])
    assert run_blocking(rows, tl.batch(2), stage, tl.unbatch()) == [
        {"x": n, "low": n - 1, "high": n + 1} for n in range(4)
    ]
    results = run_blocking(range(4), tl.batch(2), module, tl.unbatch())
    assert [dict(each) for each in results] == [{"low": n - 1, "high": n + 1} for n in range(4)]


@pytest.mark.parametrize("form", [list, tuple, iter, np.array])
async def test_each_result_goes_back_to_its_own_item(collect, form):
    stages = tl.batch(2), tl.batch(2), form, tl.unbatch(), form, tl.unbatch()
    results = await collect(range(8), operator.neg, *stages, with_source=True, window=1)
    assert results == [(number, -number) for number in range(8)]


def test_errors_keep_their_places_and_batches_stay_full():
    def lookup(batch):
        batches.append(batch)
        return [OSError() if each == 2 else 1 / (each - 4) for each in batch]

    batches = []
    results = run_blocking("x1x2345", int, tl.batch(2), lookup, tl.unbatch(), on_error="return")
    assert batches == [[1, 2], [3, 4], [5]]
    kinds = ValueError, float, ValueError, OSError, ZeroDivisionError, ZeroDivisionError, float
    assert tuple(map(type, results)) == kinds


async def test_errors_do_not_pile_up_behind_a_batch_that_is_filling():
    read = 0

    async def source():
        nonlocal read
        while True:
            read += 1
            yield "x" if read > 1 else "1"

    async def parse(text):
        return int(text)

    stages = parse, tl.batch(2), tl.unbatch()
    async with tl.pipeline(source(), *stages, on_error="return", window=4) as results:
        assert await anext(results) == 1
        await turns(100)
        assert read < 30


@pytest.mark.parametrize("result", [[1], [1, 2, 3], "ab", {1, 2}, None, np.ones(()), {"a": [1]}])
def test_a_result_that_is_not_one_for_each_member_fails_them_all(result):
    results = run_blocking("ab", tl.batch(2), lambda _: result, tl.unbatch(), on_error="return")
    assert [type(each) for each in results] == [tl.InputError] * 2


def test_a_member_is_done_without_the_rest_of_its_batch(tmp_path):
    options = {"checkpoint": tmp_path / "job", "commit": None}
    with tl.pipeline(range(5), tl.batch(5), tl.unbatch(), **options) as results:
        assert 2 in results
    assert run_blocking(range(5), tl.batch(5), tl.unbatch(), **options) == [2, 3, 4]


# Notes.


def notes_of(*job, **options):
    with pytest.raises(Exception) as caught:
        run_blocking(*job, **options)
    return "\n".join(caught.value.__notes__)


def test_a_raised_error_names_its_stage_and_its_source_item(tmp_path):
    start = "In the pipeline's stage int, on item 1 of the source"
    assert notes_of(["1", " x"], str.strip, int, tl.batch(3)) == f"{start}: ' x'"
    assert notes_of(["1", "2x"], tl.flat_map(iter), int, tl.flat_map(range)) == f"{start}: '2x'"
    rows = [{"id": "a", "n": "1"}, {"id": "b", "n": "x"}]
    options = {"checkpoint": tmp_path / "job", "commit": None, "key": lambda row: row["id"]}
    assert notes_of(rows, tl.batch(2), tl.unbatch(), tl.stage(int, take="n"), **options) == (
        f"{start}, with the key 'b': {rows[1]}"
    )
    assert notes_of([None], tl.flat_map(range)).startswith(
        "In the pipeline's stage flat_map(range)"
    )
    assert notes_of(map(int, "12x")) == "In the pipeline's source, at item 2"


def test_the_note_of_a_batch_names_its_first_and_last_items():
    assert notes_of("abcde", tl.batch(5), sum, tl.unbatch()).splitlines() == [
        "In the pipeline's stage sum, on a batch from 5 items:",
        "  item 0 of the source: 'a'",
        "  item 1 of the source: 'b'",
        "  ...",
        "  item 4 of the source: 'e'",
    ]


def test_in_a_chain_the_note_names_the_module_that_failed(cpu):
    lookup = tl.compile(lambda at: tl.asarray(np.arange(3))[at], SCALAR, device=cpu)
    double = tl.compile(lambda x: x * 2, SCALAR, device=cpu)
    first = tl.stage(lookup, take="x", into="y", timeout=60, priority=1)
    rest = [tl.stage(double, take="x", into="z")] * 2
    assert "stage module(at), on item 1" in notes_of([{"x": 0}, {"x": 7}], first, *rest)


def test_a_note_is_short_and_never_hides_the_error():
    class Unprintable:
        def __repr__(self):
            raise KeyError

    assert len(notes_of([{"text": "x" * 10**6, "pixels": np.ones(10**6)}], int)) < 600
    assert "Unprintable" in notes_of([Unprintable()], int)


def test_a_batch_does_not_keep_its_source_items_for_the_sake_of_notes():
    alive = weakref.WeakValueDictionary()

    def source():
        for number in range(200):
            yield {"big": alive.setdefault(number, {number})}

    def count(batch):
        gc.collect()
        return len(alive)

    assert run_blocking(source(), len, tl.batch(200), count, window=4)[0] <= 4
