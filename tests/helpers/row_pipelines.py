"""Random pipelines over dicts, with `take=`, `into=` and `unbatch`, and the plain loop of each.

Run as a script, it kills such pipelines again and again while their folder changes.
"""

import itertools
import json
import os
import random
import signal
import sys
from functools import partial
from pathlib import Path

import anyio
import numpy as np

import timelane as tl

FIELDS = "abc"
TABLE = np.arange(970)
"""Numbers go up to 1000, so now and then a module fails."""
FAILED = "failed"


def mix(a, b):
    return (tl.asarray(TABLE)[a] * 7 + b) % 1000


def modules_on(*devices):
    scalar = tl.Spec((), "int64")
    bodies = {1: mix, 2: lambda a, b: (mix(a, b), b)}
    return {
        count: [tl.compile(body, scalar, scalar, device=device) for device in devices]
        for count, body in bodies.items()
    }


def plain_mix(count, a, b):
    result = (int(TABLE[a]) * 7 + int(b)) % 1000
    return result if count == 1 else (result, b)


def each_mix(count, a, b):
    for part in range(int(a + b) % 4):
        yield plain_mix(count, (a + 333 * part) % 1000, b)


def mix_all(count, first, second):
    return [plain_mix(count, a, b) for a, b in zip(first, second, strict=True)]


def with_results(row, into, result):
    results = [result] if isinstance(into, str) else result
    return {**row, **dict(zip(into, results, strict=True))}


async def later(function, *arguments):
    await anyio.lowlevel.checkpoint()
    return function(*arguments)


def attempt(function, row):
    """What comes of a row, as a list."""
    results = []
    try:
        results.extend([FAILED] if row is FAILED else function(row))
    except IndexError:
        results.append(FAILED)
    return results


def for_each(function):
    return lambda pairs: [
        (source, each) for source, row in pairs for each in attempt(function, row)
    ]


def in_batches(size, function):
    """`function` gives a value for each row of a batch, or None to drop them all."""

    def loop(pairs):
        sound = [place for place, (_, row) in enumerate(pairs) if row is not FAILED]
        results = dict(enumerate(row for _, row in pairs))
        for start in range(0, len(sound), size):
            places = sound[start : start + size]
            try:
                values = function([results[place] for place in places]) or [None] * len(places)
            except IndexError:
                values = [FAILED] * len(places)
            results.update(zip(places, values, strict=True))
        return [(pairs[at][0], row) for at, row in results.items() if row is not None]

    return loop


def random_step(chance, modules, fixed_batches):
    """Some stages, and what they do to a list of (source, row).

    Without `fixed_batches`, no result may depend on which rows share a batch.
    """
    count, workers = chance.choice([1, 2]), chance.choice([None, 1, 3])
    into = chance.choice(FIELDS) if count == 1 else chance.sample(FIELDS, 2)
    take = chance.choice(["ab", "ac", "cb", "cc", "ca"])
    options = {"take": [*take], "into": into}
    function = partial(plain_mix, count)

    def mapped(row):
        return [with_results(row, into, function(*map(row.get, take)))]

    def one_by_one(rows):
        outcomes = (attempt(mapped, row)[0] for row in rows)
        return [IndexError() if each is FAILED else each for each in outcomes]

    kinds = ["function", "filter", "flat_map", "members", "nested", *["module"] * 4]
    kind = chance.choice(kinds + ["batch", "batch", "filter batch"] * fixed_batches)
    batch = tl.batch(size := chance.choice([1, 2, 3, 10]))
    if kind == "module":
        more = {"priority": chance.randrange(2), "retries": chance.choice([0, 0, 0, 1])}
        return [tl.stage(chance.choice(modules[count]), workers, **options, **more)], for_each(
            mapped
        )
    if kind == "function":
        target = chance.choice([function, partial(later, function)])
        return [tl.stage(target, workers, **options)], for_each(mapped)
    if kind == "filter":
        stage = tl.filter(lambda number: number % 5, workers, take=take[0])
        return [stage], for_each(lambda row: [row] * bool(row[take[0]] % 5))
    if kind == "flat_map":
        cut = partial(each_mix, count)
        return [tl.flat_map(cut, workers, **options)], for_each(
            lambda row: (with_results(row, into, each) for each in cut(*map(row.get, take)))
        )
    if kind == "members":
        return [batch, tl.stage(one_by_one, workers), tl.unbatch()], for_each(mapped)
    if kind == "nested":
        inner = tl.batch(2), lambda batches: [*map(one_by_one, batches)], tl.unbatch()
        return [batch, *inner, tl.unbatch()], for_each(mapped)
    if kind == "batch":
        stage = tl.stage(partial(mix_all, count), workers, **options)
        return [batch, stage, tl.unbatch()], in_batches(
            size, lambda rows: [mapped(r)[0] for r in rows]
        )
    stage = tl.filter(lambda numbers: numbers[0] % 3, take="a")
    return [batch, stage, tl.unbatch()], in_batches(
        size, lambda rows: rows * bool(rows[0]["a"] % 3)
    )


def random_job(chance, modules, fixed_batches=False):
    """The stages, and a function from rows to the (id, outcome) that they should give."""
    steps = [random_step(chance, modules, fixed_batches) for _ in range(chance.randrange(1, 6))]

    def plain_loop(rows):
        pairs = [(row, row) for row in rows]
        for _, loop in steps:
            pairs = loop(pairs)
        return [outcome(*pair) for pair in pairs]

    return [stage for stages, _ in steps for stage in stages], plain_loop


def random_row(chance, number):
    return {"id": number, **{name: chance.randrange(1000) for name in FIELDS}}


def outcome(source, row):
    if row is FAILED or isinstance(row, IndexError | tl.Error):
        return source["id"], FAILED
    assert row["id"] == source["id"]
    return source["id"], " ".join(str(int(row[name])) for name in FIELDS)


# Runs that are killed.


def run_until_killed(chance, stages, folder, order, is_killed):
    """In a child. Each file holds a row. It logs the files that it reads, and its results."""

    def load(path):
        os.write(reads.fileno(), f"{path.stem}\n".encode())
        return json.loads(path.read_text())

    def tick():
        """The kill comes at a result, or just before or after a commit's flush."""
        if is_killed and next(ticks) == last:
            os.kill(os.getpid(), signal.SIGKILL)

    def commit():
        tick()
        log.flush()
        tick()

    ticks, last = itertools.count(), chance.randrange(40)
    with (
        open(folder / "reads", "wb") as reads,
        open(folder / "log", "a", buffering=1 << 20) as log,
        tl.pipeline(
            [{"id": number, "path": folder / f"{number}.json"} for number in order],
            tl.stage(load, take="path"),
            *stages,
            window=chance.choice([None, 2]),
            ordered=chance.random() < 0.5,
            on_error="return",
            with_source=True,
            checkpoint=folder / "progress",
            key=lambda row: row["id"],
            commit=commit,
        ) as results,
    ):
        for pair in results:
            print(json.dumps(outcome(*pair)), file=log)
            tick()


def check_kills(seed, modules, folder):
    chance, rows, times = random.Random(seed), {}, itertools.count(1)
    stages, plain_loop = random_job(chance, modules)
    logged, kills = {}, 0

    def run(order, is_killed):
        """Adds the log to `logged`. Gives whether it was killed, and the files that it read."""
        own = random.Random(chance.random())
        (folder / "log").write_text("")
        if not os.fork():
            run_until_killed(own, stages, folder, order, is_killed)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.wait()[1])
        assert status in (0, -signal.SIGKILL)
        for number, result in map(json.loads, (folder / "log").read_text().splitlines()):
            logged[number].add((number, result))
        return status != 0, set(map(int, (folder / "reads").read_text().split()))

    for _ in range(4):
        for number in chance.sample(range(40), 6 if rows else 25):  # New files, and changed ones.
            rows[number], logged[number] = random_row(chance, number), set()
            (path := folder / f"{number}.json").write_text(json.dumps(rows[number]))
            os.utime(path, (0, next(times)))
        kills += run(chance.sample(sorted(rows), len(rows) - 3), True)[0]
    run(sorted(rows), False)
    expected = plain_loop(rows.values())
    assert set().union(*logged.values()) == set(expected), f"seed {seed}"
    failed = {number for number, result in expected if result == FAILED}
    assert run(sorted(rows, reverse=True), False)[1] == failed, f"seed {seed}"
    return kills


def main(folder, first, stop):
    from timelane.pipelines import commits, store

    commits.COMMIT_SECONDS, store.MAX_UNINDEXED, store.FILTER_BYTES = 0.001, 10, 16
    modules, kills = modules_on(tl.Device(lanes=2)), 0
    with tl.pipeline([{"a": 1, "b": 2}], modules[1][0]) as results:  # No child has to import these.
        list(results)
    anyio.run(anyio.sleep, 0)
    for seed in range(int(first), int(stop)):
        Path(folder, str(seed)).mkdir()
        kills += check_kills(seed, modules, Path(folder, str(seed)))
    print(kills)


if __name__ == "__main__":
    main(*sys.argv[1:])
