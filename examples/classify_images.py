"""Classify a folder of JPEG files into a SQLite database, decoding them in worker processes.

    python examples/classify_images.py resnet18.onnx photos/ labels.db

The model is an ImageNet classifier that takes [batch, 3, 224, 224] and gives logits. A file that
cannot be decoded gets a row with the error. If the job is stopped or killed, the same command goes
on from where it was. A later run does only the files that are new, have changed or were broken.
"""

import argparse
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
from jobs import checkpoint_of, files_in, name_of
from pictures import SIDE, decode

import timelane as tl

SUFFIXES = (".jpg", ".jpeg")
MEAN = np.array([0.485, 0.456, 0.406], "float32") * 255
DEVIATION = np.array([0.229, 0.224, 0.225], "float32") * 255
TABLE = """
    CREATE TABLE IF NOT EXISTS images (
        file TEXT PRIMARY KEY, class INTEGER, probability REAL, error TEXT
    )
"""


def load_classifier(source: str | Path, precision="highest") -> tl.Module:
    """Scaling and softmax become part of the model, so only bytes go in and two numbers out."""
    model = tl.compile(source)

    def classify(pixels):
        scaled = (pixels.astype("float32") - MEAN) / DEVIATION
        logits = model(scaled.transpose(2, 0, 1)[None])[0]
        return np.argmax(logits), 1 / np.sum(np.exp(logits - np.max(logits)))

    return tl.compile(classify, tl.Spec((SIDE, SIDE, 3), "uint8"), precision=precision)


def classify_images(
    folder: Path, classifier: tl.Module, database: Path, workers: int = 2, progress=False
) -> tuple[int, int]:
    """Returns how many files the database has in the end, and how many of those are broken."""
    flow = tl.pipeline(
        list(files_in(folder, SUFFIXES)),
        # A decoder that crashes or hangs on a file costs that file alone.
        tl.stage(decode, workers, processes=True, timeout=60),
        classifier,
        on_error="return",
        with_source=True,
        checkpoint=checkpoint_of(database),
        commit=None,
        key=lambda path: name_of(path, folder),
        progress=progress,
    )
    with closing(sqlite3.connect(database, isolation_level=None)) as connection:
        # Each row is committed before the next is asked for, which a write-ahead log makes cheap.
        connection.executescript(f"PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; {TABLE}")
        with flow as results:
            for path, result in results:
                if isinstance(result, Exception):
                    row = None, None, f"{type(result).__name__}: {result}"
                else:
                    row = int(result[0]), float(result[1]), None
                name = name_of(path, folder)
                connection.execute("REPLACE INTO images VALUES (?, ?, ?, ?)", (name, *row))
        return connection.execute("SELECT count(*), count(error) FROM images").fetchone()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="an ONNX file, or hf:owner/name/file")
    parser.add_argument("folder", type=Path)
    parser.add_argument("database", type=Path)
    parser.add_argument(
        "--precision", default="highest", help="high is faster, and nearly as exact"
    )
    parser.add_argument("--workers", type=int, default=2, help="processes that decode")
    options = parser.parse_args()
    if next(files_in(options.folder, SUFFIXES), None) is None:
        parser.error(f"{options.folder} is not a folder with JPEG files in it")

    try:
        classifier = load_classifier(options.model, options.precision)
        count, broken = classify_images(
            options.folder, classifier, options.database, options.workers, progress="Classifying"
        )
    except sqlite3.Error as error:
        sys.exit(f"Cannot write {options.database}: {error}")
    except (OSError, tl.Error) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("Stopped. Run the same command to go on.")
    print(f"{options.database} has {count} files, of which {broken} could not be decoded")


if __name__ == "__main__":
    main()
