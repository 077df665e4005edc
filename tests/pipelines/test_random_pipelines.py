"""Pipelines of random stages, failures and early exits, against a plain loop.

Threads switch all the time. A value is an array of one number, or a list of values. Those whose
items are dicts are made in `row_pipelines`.
"""

import contextlib
import os
import random
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass
from functools import partial

import anyio
import cloudpickle
import numpy as np
import pytest

import timelane as tl
from helpers import row_pipelines
from helpers.leftovers import nothing_left_behind
from timelane.testing import explore

pytestmark = pytest.mark.anyio

cloudpickle.register_pickle_by_value(sys.modules[__name__])

VECTOR = tl.Spec(("n",), "int64")
OUT_OF_RANGE = 1000
TABLE = np.arange(OUT_OF_RANGE)
FAILED = "failed"
ERRORS = IndexError, tl.InputError, tl.ExecutionError


def add_one(x):
    return tl.asarray(TABLE)[x] + 1


def add_one_on_the_host(x):
    return tl.host_call(lambda y: y + 1, tl.asarray(TABLE)[x], result=VECTOR)


def number_of(value):
    if isinstance(value, list):
        return sum(place * number_of(each) for place, each in enumerate(value, 1)) % 499
    return int(value[0])


def checked(bad, value):
    if (number := number_of(value)) % 61 == bad:
        raise IndexError(number)
    return number


def mix(bad, value):
    """Now and then, it gives what a module will refuse."""
    number = checked(bad, value)
    return np.array([OUT_OF_RANGE if number % 67 == bad else (7 * number + 1) % 499])


def keep(bad, value):
    return checked(bad, value) % 3


def cut(bad, value):
    number, reused = number_of(value), np.zeros(1, "int64")
    for place in range((0, 1, 1, 2, 3, 9)[number % 6]):
        reused[0] = checked(bad, [value, np.array([place])])
        yield reused


def or_die(function, value):
    try:
        return function(value)
    except IndexError:
        os._exit(9)


async def later(function, value):
    await anyio.lowlevel.checkpoint()
    return function(value)


async def each_later(function, value):
    for each in function(value):
        await anyio.lowlevel.checkpoint()
        yield each


def failing_once(function):
    """The first try at each value fails, so one retry gives what `function` gives."""
    tried = {}

    def call(value):
        if tried.pop(id(value), None) is None:
            tried[id(value)] = value
            raise OSError
        return function(value)

    return call


@dataclass
class Step:
    """A stage, and the kind and the function (or size) by which the plain loop does the same."""

    stage: object
    kind: str
    plain: object


def random_step(chance, modules, takes_arrays, process_rate):
    kinds = ["map", "map", "filter", "flat_map", "batch", *["module"] * 3 * takes_arrays]
    kind, workers = chance.choice(kinds), chance.choice([None, 1, 3])
    if kind == "batch":
        size = chance.choice([1, 2, 3, 10, 40])
        return Step(tl.batch(size, chance.choice([None, 3600])), kind, size)
    if kind == "module":
        options = {"priority": chance.randrange(2), "retries": chance.choice([0, 0, 1])}
        module = tl.stage(chance.choice(modules), workers, **options)
        return Step(module, "map", lambda x: TABLE[x] + 1)
    make, body = {"map": (tl.stage, mix), "filter": (tl.filter, keep)}.get(kind, (tl.flat_map, cut))
    plain = partial(body, chance.choice([None, chance.randrange(61)]))
    if chance.random() < process_rate:
        target = chance.choice([plain, partial(or_die, plain)])
        return Step(make(target, chance.choice([1, 2]), processes=True, timeout=60), kind, plain)
    waits = partial(each_later if kind == "flat_map" else later, plain)
    stages = [make(target, workers) for target in (plain, waits, lambda x: waits(x))]
    stages += [make(failing_once(plain), workers, retries=1), make(waits, workers, timeout=3600)]
    return Step(chance.choice(stages), kind, plain)


def plain_loop(step, entries, raises):
    """An entry is (source, value), and a source is a position or a list of sources."""
    members = []

    def batch():
        if members:
            yield [source for source, _ in members], [value for _, value in members]
            members.clear()

    for source, value in entries:
        try:
            if value is FAILED:
                raise IndexError
            if step.kind == "batch":
                members.append((source, value))
                yield from batch() if len(members) == step.plain else ()
            elif step.kind == "flat_map":
                yield from ((source, each.copy()) for each in step.plain(value))
            elif step.kind == "map":
                yield source, step.plain(value)
            elif step.plain(value):
                yield source, value
        except IndexError:
            yield from batch() if raises else ()
            yield source, FAILED
            if raises:
                return
    yield from batch()


def expected_of(steps, items, raises):
    entries = [(int(item[0]), item) for item in items]
    for step in steps:
        entries = list(plain_loop(step, entries, raises))
    return [as_text(*entry) for entry in entries]


def as_text(source, value):
    def plain(part):
        if isinstance(part, list):
            return [plain(each) for each in part]
        return int(part[0]) if isinstance(part, np.ndarray) else part

    return str(plain(source)), FAILED if isinstance(value, ERRORS) else str(plain(value))


async def take(flow, most, blocking, describe=as_text):
    """The results, whether an error ended them, and the stats."""
    taken, raised = [], True
    with contextlib.suppress(*ERRORS):
        if blocking:
            with flow as results:
                taken.extend(result for _, result in zip(range(most), results, strict=False))
        else:
            async with flow as results:
                async for result in results:
                    taken.append(result)
                    if len(taken) == most:
                        break
        raised = False
    return [describe(*each) for each in taken], raised, results.stats()


async def check(seed, modules, folder, process_rate=0.0, may_block=True):
    chance = random.Random(seed)
    items = [np.array([number]) for number in range(chance.randrange(40))]
    ordered, raises, blocking, resumes = (chance.random() < share for share in (0.6, 0.4, 0.5, 0.3))
    steps, takes_arrays = [], True
    for _ in range(chance.randrange(1, 6)):
        step = random_step(chance, modules, takes_arrays, process_rate)
        takes_arrays = takes_arrays if step.kind == "filter" else step.kind != "batch"
        steps.append(step)
        if step.kind == "batch" and not ordered:  # What later stages make of it would be chance.
            break
    has_batch = any(step.kind == "batch" for step in steps)

    async def source():
        for item in items:
            yield item

    async def run(most):
        flow = tl.pipeline(
            chance.choice([items, source()]),
            *(step.stage for step in steps),
            window=chance.choice([None, 1, 2, 7]),
            ordered=ordered,
            on_error="raise" if raises else "return",
            with_source=True,
            checkpoint=folder / f"{seed}.progress" if resumes else None,
            commit=chance.choice([None, list, anyio.lowlevel.checkpoint]) if resumes else None,
        )
        return await take(flow, most, blocking and may_block)

    most = chance.choice([10**6, chance.randrange(1, 30)])
    taken, raised, stats = await run(most)
    expected = expected_of(steps, items, raises)
    fails = raises and any(value == FAILED for _, value in expected)
    if ordered:
        wanted = expected[:-1] if fails else expected
        assert (taken, raised) == (wanted[:most], fails and len(wanted) < most)
    else:
        steps = steps[:-1] if has_batch else steps
        possible, members = Counter(expected_of(steps, items, False)), members_of(taken, has_batch)
        assert members <= possible
        if len(taken) < most:
            assert raised == fails
            assert fails or members == possible
    assert stats.consumer.items == len(taken)
    if len(taken) < most and not raised:
        assert stats.source.items == len(items)
        assert sum(stage.errors for stage in stats) == sum(value == FAILED for _, value in taken)

    if resumes and not raises and not has_batch:
        again, _, _ = await run(10**6)
        used = Counter(taken if len(taken) < most else taken[:-1])
        unfinished = {source for source, _ in Counter(expected) - used}
        assert Counter(again) >= Counter(each for each in expected if each[0] in unfinished)
        assert Counter(again) <= Counter(expected)
        assert len({source for source, _ in again} - unfinished) <= 32 * (len(taken) == most)


async def check_rows(seed, modules, may_block=True):
    chance = random.Random(seed)
    rows = [row_pipelines.random_row(chance, number) for number in range(chance.randrange(40))]
    ordered, raises, blocking = (chance.random() < share for share in (0.6, 0.3, 0.5))
    window = chance.choice([None, 1, 2, 7])
    # A batch is cut short by an error that is raised, or by more errors than the window holds.
    fixed_batches = ordered and not raises and window is None
    stages, plain_loop = row_pipelines.random_job(chance, modules, fixed_batches)
    options = {"ordered": ordered, "on_error": "raise" if raises else "return"}
    window = 1000 if fixed_batches else window
    flow = tl.pipeline(rows, *stages, window=window, with_source=True, **options)
    taken, raised, _ = await take(flow, 10**6, blocking and may_block, row_pipelines.outcome)
    expected = plain_loop(rows)
    failures = [place for place, (_, result) in enumerate(expected) if result == FAILED]
    assert raised == (raises and bool(failures))
    if ordered:
        assert taken == (expected[: failures[0]] if raised else expected)
    else:
        assert Counter(taken) <= Counter(expected) and (raised or len(taken) == len(expected))


def members_of(taken, has_batch):
    """Takes batches apart, as their make-up is left open when there is no order."""
    members = Counter()
    for source, value in taken:
        if has_batch and value != FAILED:
            members.update(zip(source[1:-1].split(", "), value[1:-1].split(", "), strict=True))
        else:
            members[source, value] += 1
    return members


@pytest.fixture(scope="module")
def devices():
    interval = sys.getswitchinterval()
    with (
        tl.Device(lanes=2) as plain,
        tl.Device(lanes=2, max_pending=3) as full,
        tl.Device("sync") as blocking,
        tl.Device("reference", memory_limit=4096) as small,
    ):
        sys.setswitchinterval(1e-5)
        yield plain, full, blocking, small
    sys.setswitchinterval(interval)


@pytest.fixture(scope="module")
def modules(devices):
    functions = add_one, add_one_on_the_host
    return [tl.compile(each, VECTOR, device=device) for device in devices for each in functions]


@pytest.fixture(scope="module")
def row_modules(devices):
    return row_pipelines.modules_on(*devices)


async def check_all(seeds, *args, check=check, **options):
    with nothing_left_behind():
        for seed in seeds:
            try:
                await check(seed, *args, **options)
            except AssertionError as error:
                error.add_note(f"with seed {seed}")
                raise


@pytest.fixture
def first_seed(request):
    """Each loop gets seeds of its own."""
    return 10_000 * ["asyncio", "uvloop", "trio"].index(request.node.callspec.id)


async def test_a_pipeline_gives_what_a_plain_loop_does(modules, tmp_path, first_seed):
    await check_all(range(first_seed, first_seed + 70), modules, tmp_path)


async def test_so_does_one_with_worker_processes(modules, tmp_path, first_seed):
    await check_all([first_seed + 1], modules, tmp_path, process_rate=0.5)


async def test_so_does_one_with_fields_and_unbatch(row_modules, first_seed):
    await check_all(range(first_seed, first_seed + 50), row_modules, check=check_rows)


@pytest.mark.posix
@pytest.mark.parametrize(
    "seeds", [(0, 6), pytest.param((6, 200), marks=[pytest.mark.models, pytest.mark.timeout(1800)])]
)
def test_so_do_runs_that_are_killed_while_their_source_changes(tmp_path, seeds):
    command = [sys.executable, row_pipelines.__file__, tmp_path, *map(str, seeds)]
    assert int(subprocess.check_output(command)) > len(range(*seeds))


async def test_so_does_every_schedule(tmp_path_factory, first_seed):
    async def run(device):
        modules = [tl.compile(add_one, VECTOR, device=device)]
        folder = tmp_path_factory.mktemp("explored")
        await check(first_seed + device.seed, modules, folder, may_block=False)
        await check_rows(
            first_seed + device.seed, row_pipelines.modules_on(device), may_block=False
        )

    await explore(run, seeds=8)


@pytest.mark.models
@pytest.mark.timeout(1800)
async def test_many_more_pipelines(modules, row_modules, tmp_path, first_seed):
    await check_all(range(first_seed + 100, first_seed + 1100), modules, tmp_path)
    await check_all(range(first_seed + 2000, first_seed + 2040), modules, tmp_path, 0.5)
    await check_all(range(first_seed + 100, first_seed + 1100), row_modules, check=check_rows)
