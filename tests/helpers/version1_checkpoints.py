"""The jobs whose checkpoints, as release 0.2 wrote them, are in tests/pipelines/checkpoints.

Run with that release, this file writes them again.
"""

import dataclasses
import datetime
import decimal
import itertools
import shutil
import sqlite3
import threading
import uuid
from contextlib import closing
from pathlib import Path, PurePosixPath

import numpy as np

import timelane as tl

SAMPLES = Path(__file__).parents[1] / "pipelines" / "checkpoints"
COUNT = 8
LEFT = {"finished": [], "left": [5, 6, 7], "killed": [5, 6, 7], "unordered": [1, 4, 6, 7]}
"""For each way in which a run ended, the positions that were not done."""


@dataclasses.dataclass
class Record:
    name: str
    tags: frozenset


class Opaque:
    def __init__(self, number):
        self.number = number


def database_row(number):
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.row_factory = sqlite3.Row
        return connection.execute("SELECT ? AS id", (number,)).fetchone()


COMPARED = {
    "numbers": lambda n: (n, n / 2, np.float32(n), decimal.Decimal(n), 10**30 + n)[n % 5],
    "texts": lambda n: f"café {n}" if n % 2 else b"%d" % n,
    "paths": lambda n: PurePosixPath(f"photos/{n}.jpg"),
    "arrays": lambda n: np.arange(n, n + 6, dtype="float32").reshape(2, 3).T,
    "rows": lambda n: {
        "id": uuid.UUID(int=n),
        "day": datetime.date(2026, 1, 1 + n),
        "note": None,
        "parts": [Record(str(n), frozenset("abc")), (True, range(n))],
    },
}
BY_TYPE_ALONE = {"objects": Opaque, "database_rows": database_row}
KINDS = COMPARED | BY_TYPE_ALONE


def items_of(kind, first=0):
    return [KINDS[kind](number) for number in range(first, first + COUNT)]


def work(item):
    return item


def write_sample(kind, ending):
    items, path = items_of(kind), SAMPLES / f"{kind}-{ending}.progress"
    path.unlink(missing_ok=True)
    stage, held, left = work, threading.Event(), LEFT[ending]
    if ending == "unordered":
        stage = tl.stage(_holding([repr(items[at]) for at in left], held), workers=COUNT)
    with tl.pipeline(items, stage, ordered=ending != "unordered", checkpoint=path) as results:
        list(itertools.islice(results, COUNT - len(left)))
        held.set()
        next(results, None)
        shutil.copy(path, midway := path.with_suffix(".midway"))
    if ending == "killed":
        midway.replace(path)
    midway.unlink(missing_ok=True)


def _holding(texts, held):
    def work(item):
        if repr(item) in texts:
            held.wait()
        return item

    return work


if __name__ == "__main__":
    for each in itertools.product(KINDS, LEFT):
        write_sample(*each)
