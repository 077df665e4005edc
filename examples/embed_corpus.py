"""Embed a text, CSV, JSON or JSON Lines file into an .npy file with one row for each text.

    python examples/embed_corpus.py reviews.csv vectors.npy --column review

Reading, tokenising, the model and writing overlap, and memory use does not grow with the file.
Of a text that is too long for the model, the start is embedded.
"""

import argparse
import itertools
import sys
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from corpus import READERS, CorpusError, read_texts
from numpy.lib.format import write_array_header_1_0

import timelane as tl
from timelane.text import Embedder


def embed_corpus(
    texts: Iterable[str], embedder: Embedder, output: Path, progress=False, truncate=False
) -> int:
    """Returns the number of rows. `output` is replaced only once all of them are written."""
    unfinished = output.with_name(f"{output.name}.partial")
    rows = empty = 0

    def write_header(rows):
        # NumPy pads the header so that the count of rows can grow in place.
        layout = {"descr": np.dtype("float32").str, "fortran_order": False}
        file.seek(0)
        write_array_header_1_0(file, {**layout, "shape": (rows, embedder.dimensions)})

    async def embed(batch):
        nonlocal empty
        empty += batch.count("")
        return await embedder.embed(batch, truncate=truncate)

    try:
        with unfinished.open("wb") as file:
            write_header(0)
            stages = (tl.batch(32), tl.stage(embed, workers=4))
            with tl.pipeline(texts, *stages, progress=progress) as batches:
                for vectors in batches:
                    file.write(vectors)
                    rows += len(vectors)
            write_header(rows)
        unfinished.replace(output)
    finally:
        unfinished.unlink(missing_ok=True)
    if empty:
        print(f"{empty} of the texts are empty. They keep their rows.", file=sys.stderr)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", type=Path, help="blank lines and rows are skipped")
    parser.add_argument("output", type=Path)
    parser.add_argument("--model", default="Xenova/all-MiniLM-L6-v2", help="or a folder")
    parser.add_argument("--column", default="text", help="the CSV column or JSON field to embed")
    parser.add_argument("--encoding", default="utf-8")
    parser.add_argument("--format", choices=list(READERS), help="default: by suffix")
    parser.add_argument("--truncate", action="store_true", help="cut texts that are too long")
    options = parser.parse_args()
    if options.output.suffix != ".npy":
        parser.error(f"the output must end in .npy, but is {options.output}")

    texts = read_texts(options.corpus, options.column, options.encoding, options.format)
    try:
        # Before the model loads, so that most mistakes are reported at once.
        if (first := next(texts, None)) is None:
            raise CorpusError("it holds no texts")
        texts = itertools.chain([first], texts)
        embedder = Embedder(options.model)
        rows = embed_corpus(texts, embedder, options.output, "Embedding", options.truncate)
    except (CorpusError, LookupError) as error:
        sys.exit(f"Cannot read {options.corpus}: {error}")
    except (OSError, tl.Error) as error:
        sys.exit(str(error))
    print(f"Wrote {rows} vectors to {options.output}")


if __name__ == "__main__":
    main()
