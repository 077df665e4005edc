"""The Parquet job gives each row once, whenever it is killed and however its input changes."""

import os
import subprocess

import anyio
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from embed_parquet import JobError, embed_parquet, parse

import timelane as tl
from helpers.examples import EXAMPLES, run_example
from helpers.text_models import tiny_embedder
from helpers.waiting import script
from timelane.text import Embedder

KILLED = """
    import itertools, os, pathlib, signal, sys
    sys.path.insert(0, {examples!r})
    from embed_parquet import Embedder, embed_parquet, parse
    from timelane.pipelines import commits
    commits.COMMIT_SECONDS = 0.001
    options = parse({arguments!r})
    embedder = Embedder(options.model)
    import pyarrow.acero, pyarrow.dataset, timelane.pipelines.interface  # Not in each child.

    def dying(method, moments):
        def call(path, *rest, **how):
            for moment in ("before", "after"):
                if path.name.startswith(("_draft", "part")) and next(moments) == last:
                    os.kill(os.getpid(), signal.SIGKILL)
                if moment == "before":
                    method(path, *rest, **how)
        return call

    for last in {lasts}:
        if not os.fork():
            moments = itertools.count()
            for name in ("replace", "unlink"):
                setattr(pathlib.Path, name, dying(getattr(pathlib.Path, name), moments))
            embed_parquet(options, embedder)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.wait()[1])
        assert status in (0, -signal.SIGKILL)
        print(status)
"""


class Job:
    def __init__(self, folder, device):
        self.source, self.output, self.texts = folder / "in", folder / "out", {}
        self.source.mkdir()
        model = tiny_embedder(folder / "model")
        self.embedder = Embedder(model, device=device)
        self.arguments = [*map(str, (self.source, self.output, "--model", model, "--keep", "id"))]

    def write(self, name, count, word="row"):
        texts = [None if number % 50 == 7 else f"{word} {number}" for number in range(count)]
        self.texts[name] = texts
        table = pa.table({"id": pa.array(range(count), "int16"), "text": texts})
        pq.write_table(table, self.source / name, row_group_size=64)

    def run(self, *more):
        return embed_parquet(parse([*self.arguments, *more]), self.embedder)

    def kill(self, lasts):
        """Run it once for each of `lasts`, and kill it at that change to the output."""
        code = KILLED.format(examples=str(EXAMPLES), arguments=self.arguments, lasts=lasts)
        environment = {**os.environ, "PYTHONWARNINGS": "ignore::DeprecationWarning"}
        assert b"-9" in subprocess.check_output(script(code), timeout=100, env=environment)

    def check(self):
        table = pq.read_table(self.output).sort_by([("file", "ascending"), ("row", "ascending")])
        rows = [(f, n, text) for f in sorted(self.texts) for n, text in enumerate(self.texts[f])]
        assert table.select(["file", "row", "id"]).to_pylist() == [
            {"file": file, "row": number, "id": number} for file, number, _ in rows
        ]
        assert table["id"].type == pa.int16()
        assert table["embedding"].is_null().to_pylist() == [text is None for *_, text in rows]
        expected = anyio.run(self.embedder.embed, [text for *_, text in rows if text is not None])
        np.testing.assert_array_equal(table["embedding"].drop_null().to_pylist(), expected)


@pytest.fixture
def job(tmp_path, cpu):
    return Job(tmp_path, cpu)


@pytest.mark.posix
def test_each_row_comes_once_across_kills_and_changes(job):
    job.write("b.parquet", 300)
    job.write("c.parquet", 300)
    job.kill([0, 3, 1, 2, 5])
    job.write("a.parquet", 100)
    job.write("b.parquet", 40, "changed")
    job.kill([1, 4, 3, 7])
    job.run()
    job.check()
    assert job.run() == 0
    job.write("c.parquet", 10, "shorter")
    assert job.run() == 10
    job.check()


def test_the_script_runs_and_names_its_mistakes(job):
    job.write("a.parquet", 20)
    assert "Embedded 20 rows" in run_example("embed_parquet.py", *job.arguments).stdout
    job.check()
    with pytest.raises(JobError, match="give another folder"):
        job.run("--keep", "text")
    job.write("long.parquet", 1, "word " * 99)
    with pytest.raises(tl.InputError, match=r"long\.parquet"):
        job.run()
    assert job.run("--truncate") == 1
    pq.write_table(pa.table({"id": [1], "body": ["a"]}), job.source / "other.parquet")
    with pytest.raises(JobError, match=r"other.parquet has the columns .* not \['text'\]"):
        job.run()
    (job.source / "other.parquet").write_text("id,text")
    with pytest.raises(JobError, match=r"Cannot read .*other\.parquet"):
        job.run()
