"""Cut a folder of documents into chunks, embed those, and write them to a SQLite database.

    python examples/index_documents.py notes/ index.db

If the job is stopped or killed, the same command goes on from where it was. A later run does only
the documents that are new or have changed. One that is gone, or has no words left, keeps its rows.
"""

import argparse
import re
import sqlite3
import sys
import textwrap
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from corpus import CorpusError, read_whole
from jobs import checkpoint_of, files_in, name_of

import timelane as tl
from timelane.text import Embedder

SUFFIXES = (".txt", ".md", ".rst")
CHUNK_LENGTH = 800
"""In characters. That many of English fit in MiniLM's 256 tokens."""
ROWS_AT_ONCE = 500
TABLE = """
    CREATE TABLE IF NOT EXISTS chunks (
        document TEXT, position INTEGER, text TEXT, vector BLOB, PRIMARY KEY (document, position)
    )
"""


class Chunk(NamedTuple):
    document: str
    position: int
    text: str


def read_documents(folder: Path, encoding: str) -> Iterator[tuple[str, str]]:
    for path in files_in(folder, SUFFIXES):
        try:
            yield name_of(path, folder), read_whole(path, encoding)
        except CorpusError as error:
            raise CorpusError(f"Cannot read {path}: {error}") from None


def chunks(document: tuple[str, str]) -> Iterator[Chunk]:
    """One for each paragraph, or several if it is long."""
    name, text = document
    paragraphs = (" ".join(each.split()) for each in re.split(r"\n\s*\n", text))
    pieces = (piece for each in paragraphs for piece in textwrap.wrap(each, CHUNK_LENGTH))
    for position, piece in enumerate(pieces):
        yield Chunk(name, position, piece)


def has_words(chunk: Chunk) -> bool:
    """Not so a rule under a heading, say."""
    return any(letter.isalnum() for letter in chunk.text)


def index_documents(
    documents, embedder: Embedder, database: Path, progress=False, folder=Path(), truncate=False
) -> int:
    """Returns how many chunks the database has in the end. The documents are files of `folder`."""

    async def embed(chunk):
        return *chunk, (await embedder.embed([chunk.text], truncate=truncate)).tobytes()

    flow = tl.pipeline(
        documents,
        tl.flat_map(chunks),
        tl.filter(has_words),
        tl.stage(embed, workers=32),
        tl.batch(ROWS_AT_ONCE),
        checkpoint=checkpoint_of(database),
        commit=None,  # Each batch is a transaction.
        key=lambda document: folder.resolve() / document[0],
        progress=progress,
    )
    with closing(sqlite3.connect(database)) as connection:
        connection.execute(TABLE)
        last = None
        with flow as batches:
            for rows in batches:
                # A document that has changed, or was only partly written, comes again whole.
                begun = {(name,) for name, *_ in rows if name != last}
                last = rows[-1][0]
                with connection:
                    connection.executemany("DELETE FROM chunks WHERE document = ?", begun)
                    connection.executemany("REPLACE INTO chunks VALUES (?, ?, ?, ?)", rows)
        return connection.execute("SELECT count(*) FROM chunks").fetchone()[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help=f"is searched for {', '.join(SUFFIXES)} files")
    parser.add_argument("database", type=Path)
    parser.add_argument("--model", default="Xenova/all-MiniLM-L6-v2", help="or a folder")
    parser.add_argument("--encoding", default="utf-8")
    parser.add_argument("--truncate", action="store_true", help="cut chunks with too many tokens")
    options = parser.parse_args()
    if next(files_in(options.folder, SUFFIXES), None) is None:
        parser.error(f"{options.folder} is not a folder with {', '.join(SUFFIXES)} files in it")

    documents = read_documents(options.folder, options.encoding)
    try:
        embedder = Embedder(options.model)
        count = index_documents(
            documents, embedder, options.database, "Indexing", options.folder, options.truncate
        )
    except sqlite3.Error as error:
        sys.exit(f"Cannot write {options.database}: {error}")
    except (CorpusError, LookupError, OSError, tl.Error) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("Stopped. Run the same command to go on.")
    print(f"{options.database} has {count} chunks")


if __name__ == "__main__":
    main()
