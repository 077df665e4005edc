"""Turn a folder of Parquet files into Parquet files of embeddings, one part for each commit.

    python examples/embed_parquet.py reviews/ vectors/ --column review --keep id

Killed at any moment and run again, it gives each row exactly once. A later run embeds only the
files that are new or have changed. The output has the columns `file` and `row`, those that are
kept, and `embedding`, which is null where the text is. `pyarrow.parquet.read_table` reads it whole.
"""

import argparse
import contextlib
import json
import os
import sys
import uuid
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from jobs import files_in, name_of

import timelane as tl
from timelane.text import Embedder

OWN_COLUMNS = ("file", "row", "embedding")


class JobError(Exception):
    """The files or the options are not what the job needs."""


def read_rows(folder: Path, column: str, keep: list[str]) -> Iterator[dict]:
    """Each row names its file's `path`, and so is done again if that changes."""
    for path in files_in(folder, (".parquet",)):
        try:
            with pq.ParquetFile(path) as file:
                schema = file.schema_arrow
                if missing := [name for name in (column, *keep) if name not in schema.names]:
                    raise JobError(f"{path} has the columns {schema.names}, and not {missing}")
                name, count = name_of(path, folder), file.metadata.num_rows
                numbers = iter(range(count))
                for batch in file.iter_batches(1024, columns=[*{column, *keep}]):
                    kept = pa.table(batch.select(keep))
                    for place, text in enumerate(batch[column].to_pylist()):
                        if not isinstance(text, str | None):
                            raise JobError(f"{column!r} of {path} is not a column of texts")
                        where = {"path": path, "file": name, "row": next(numbers), "of": count}
                        yield {**where, "text": text, "kept": (kept, place)}
        except pa.ArrowException as error:
            raise JobError(f"Cannot read {path}: {error}") from None


class Parts:
    """The output folder. Readers of Parquet pass over its files whose names start with `_`.

    A kill can come between writing a part and recording its rows as done, and those rows then come
    again. So a commit first takes its rows out of the older parts, as SQL's `REPLACE` would.
    """

    def __init__(self, folder: Path, dimensions: int) -> None:
        self.folder, self.dimensions = folder, dimensions
        self.rows: list[dict] = []
        self.spans: dict[str, dict[Path, tuple[int, int]]] = defaultdict(dict)
        """For each input file, the parts that have rows of it, each with the lowest and highest."""

    def scan(self) -> None:
        for part in self.folder.glob("part-*.parquet"):
            self._note(part, pq.read_table(part, columns=["file", "row"], partitioning=None))

    def _note(self, part: Path, table: pa.Table) -> None:
        spans = table.group_by("file").aggregate([("row", "min"), ("row", "max")])
        for span in spans.to_pylist():
            self.spans[span["file"]][part] = span["row_min"], span["row_max"]

    def commit(self) -> None:
        if not self.rows:
            return
        table = self._table()
        for file, count in {row["file"]: row["of"] for row in self.rows}.items():
            numbers = [row["row"] for row in self.rows if row["file"] == file]
            self._remove(file, numbers, count)
        self._write(self.folder / f"part-{uuid.uuid4().hex}.parquet", table)
        self.rows.clear()

    def _table(self) -> pa.Table:
        rows, blank = self.rows, np.zeros(self.dimensions, "float32")
        vectors = [blank if row["embedding"] is None else row["embedding"] for row in rows]
        embeddings = pa.ListArray.from_arrays(
            np.arange(len(rows) + 1, dtype="int32") * self.dimensions,
            np.concatenate(vectors),
            mask=pa.array([row["embedding"] is None for row in rows]),
        )
        slices = [table.slice(place, 1) for table, place in (row["kept"] for row in rows)]
        kept = pa.concat_tables(slices, promote_options="permissive")
        own = {"file": [row["file"] for row in rows], "row": [row["row"] for row in rows]}
        columns = dict(zip(kept.column_names, kept.combine_chunks().columns, strict=True))
        return pa.table({**own, **columns, "embedding": embeddings})

    def _remove(self, file: str, numbers: list[int], count: int) -> None:
        """Take out those rows of a file, and any that it no longer has."""
        first, last, row = min(numbers), max(numbers), pc.field("row")
        is_stale = (pc.field("file") == file) & (row.isin(numbers) | (row >= count))
        for part, (lowest, highest) in list(self.spans[file].items()):
            if (lowest <= last and highest >= first) or highest >= count:
                del self.spans[file][part]
                if rest := pq.read_table(part, partitioning=None).filter(~is_stale):
                    self._write(part, rest)
                else:
                    part.unlink()

    def _write(self, part: Path, table: pa.Table) -> None:
        with self.replacing(part) as file:
            pq.write_table(table, file)
        self._note(part, table)

    @contextlib.contextmanager
    def replacing(self, path: Path) -> Iterator:
        """A file that appears whole, or not at all."""
        with (draft := self.folder / "_draft").open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)

    def check_settings(self, settings: dict) -> None:
        """Vectors of two models, or of two columns, must not end up side by side."""
        if not (path := self.folder / "_settings.json").exists():
            with self.replacing(path) as file:
                file.write(json.dumps(settings).encode())
        elif (earlier := json.loads(path.read_bytes())) != settings:
            raise JobError(f"{self.folder} was made with {earlier}; give another folder")


def embed_parquet(options: argparse.Namespace, embedder: Embedder, progress=False) -> int:
    """Returns how many rows this run has embedded."""

    async def embed(texts):
        present = [text for text in texts if text is not None]
        vectors = iter(await embedder.embed(present, truncate=options.truncate))
        return [None if text is None else next(vectors) for text in texts]

    options.output.mkdir(parents=True, exist_ok=True)
    parts = Parts(options.output, embedder.dimensions)
    with tl.pipeline(
        read_rows(options.folder, options.column, options.keep),
        tl.batch(32),
        tl.stage(embed, workers=4, take="text", into="embedding"),
        tl.unbatch(),
        checkpoint=options.output / "_progress",
        key=lambda row: (row["file"], row["row"]),
        commit=parts.commit,
        progress=progress,
    ) as rows:
        # No other run can be writing now, as this one has the checkpoint.
        parts.check_settings({name: getattr(options, name) for name in ("model", "column", "keep")})
        parts.scan()
        for row in rows:
            parts.rows.append(row)
    return rows.stats().consumer.items


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="is searched for .parquet files")
    parser.add_argument("output", type=Path, help="a folder")
    parser.add_argument("--model", default="Xenova/all-MiniLM-L6-v2", help="or a folder")
    parser.add_argument("--column", default="text", help="the one to embed")
    parser.add_argument("--keep", nargs="+", default=[], help="columns to copy to the output")
    parser.add_argument("--truncate", action="store_true", help="cut texts that are too long")
    options = parser.parse_args(arguments)
    if next(files_in(options.folder, (".parquet",)), None) is None:
        parser.error(f"{options.folder} is not a folder with .parquet files in it")
    if options.output.resolve().is_relative_to(options.folder.resolve()):
        parser.error("the output must be outside the input folder, or it would be read too")
    if set(options.keep) & set(OWN_COLUMNS):
        parser.error(f"a column that is kept cannot have one of the names {OWN_COLUMNS}")
    return options


def main() -> None:
    options = parse()
    try:
        count = embed_parquet(options, Embedder(options.model), progress="Embedding")
    except (JobError, OSError, pa.ArrowException, tl.Error) as error:
        sys.exit("\n".join([str(error), *getattr(error, "__notes__", ())]))
    except KeyboardInterrupt:
        sys.exit("Stopped. Run the same command to go on.")
    print(f"Embedded {count} rows into {options.output}")


if __name__ == "__main__":
    main()
