"""The jobs that fill a database are killed midway, and must end with an unbroken run's rows."""

import signal
import sqlite3
import subprocess
from contextlib import closing

import anyio
import numpy as np
import onnx
import pytest
from classify_images import DEVIATION, MEAN, classify_images, load_classifier
from index_documents import index_documents, read_documents
from pictures import decode
from PIL import Image

from helpers.examples import EXAMPLES, run_example
from helpers.text_models import tiny_embedder
from helpers.waiting import script
from timelane.text import Embedder

KILLED = """
    import os, runpy, signal, sqlite3, sys
    sys.path.insert(0, {examples!r})
    sys.argv, connect, count = {argv!r}, sqlite3.connect, 0

    def on_statement(text):
        global count
        count += text.startswith("REPLACE")
        if count == {rows}:
            os.kill(os.getpid(), signal.SIGKILL)

    def watched(*args, **options):
        connection = connect(*args, **options)
        connection.set_trace_callback(on_statement)
        return connection

    sqlite3.connect = watched
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


def run_and_kill(rows, name, *args):
    """Run an example, until it is about to write that many rows."""
    argv = [str(EXAMPLES / name), *map(str, args)]
    code = KILLED.format(examples=str(EXAMPLES), argv=argv, rows=rows)
    done = subprocess.run(script(code), capture_output=True, text=True)
    assert done.returncode == -signal.SIGKILL, done.stderr


def rows_of(database, table):
    with closing(sqlite3.connect(database)) as connection:
        return connection.execute(f"SELECT * FROM {table} ORDER BY 1, 2").fetchall()


@pytest.mark.posix
def test_documents_are_indexed_across_a_kill(tmp_path, monkeypatch, cpu):
    model = tiny_embedder(tmp_path / "model")
    (folder := tmp_path / "notes" / "old").mkdir(parents=True)
    for number in range(40):
        paragraphs = [f"note {number},\npart {part}" for part in range(number)]
        text = "\n\n----\n\n".join(paragraphs)
        saved = {"encoding": "utf-8-sig", "newline": "\r\n"} if number % 2 else {}
        (folder / f"{number:02}.md").write_text(text, **saved)
    (folder.parent / "long.TXT").write_text("word " * 400)
    (folder.parent / "._long.txt").write_bytes(b"\0\5\26\7")
    folder, embedder, read = folder.parent, Embedder(model, device=cpu), []

    def index(database):
        documents = read_documents(folder, "utf-8")
        return index_documents(
            documents, embedder, tmp_path / database, folder=folder, truncate=True
        )

    assert index("unbroken.db") == sum(range(40)) + 3
    expected = rows_of(tmp_path / "unbroken.db", "chunks")
    assert expected[3][:3] == ("old/01.md", 0, "note 1, part 0")
    assert expected[3][3] == anyio.run(embedder.embed, ["note 1, part 0"]).tobytes()

    run_and_kill(
        600, "index_documents.py", folder, tmp_path / "killed.db", "--model", model, "--truncate"
    )
    assert len(rows_of(tmp_path / "killed.db", "chunks")) == 500
    embed = embedder.embed
    monkeypatch.setattr(
        embedder, "embed", lambda texts, **how: read.append(texts) or embed(texts, **how)
    )
    index("killed.db")
    assert rows_of(tmp_path / "killed.db", "chunks") == expected
    assert len(read) == sum(range(32, 40)), "only the document that was cut in two is repeated"

    (folder / "old" / "09.md").write_text("shorter")
    (folder / "added.md").write_text("new")
    read.clear()
    assert index("killed.db") == len(expected) - 9 + 2
    assert sorted(read) == [["new"], ["shorter"]]


@pytest.mark.posix
def test_images_are_classified_across_a_kill(tmp_path):
    """The classes are red, green and blue."""
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        colours (float[batch, 3, 224, 224] pixels) => (float[batch, 3] logits) {
            logits = ReduceMean<axes = [2, 3], keepdims = 0>(pixels)
        }""")
    onnx.save(model, path := tmp_path / "colours.onnx")
    (folder := tmp_path / "photos").mkdir()
    for number in range(24):
        image = Image.new("RGB", (300 + number, 200), ("red", "green", "blue")[number % 3])
        image.convert("CMYK" if number == 1 else "RGB").save(folder / f"{number:02}.jpg")
    (folder / "05.jpg").write_bytes((folder / "05.jpg").read_bytes()[:700])
    (folder / "11.jpg").write_bytes(b"")
    (folder / "20.jpg").write_text("<html>Not found</html>")

    classifier = load_classifier(path)
    assert classify_images(folder, classifier, tmp_path / "unbroken.db", workers=1) == (24, 3)
    expected = rows_of(tmp_path / "unbroken.db", "images")
    assert [row[1] for row in expected] == [None if n in (5, 11, 20) else n % 3 for n in range(24)]
    assert "truncated" in expected[5][3]
    odds = np.exp(((decode(folder / "00.jpg") - MEAN) / DEVIATION).mean((0, 1), "float64"))
    assert expected[0][2] == pytest.approx(odds[0] / odds.sum(), abs=1e-4)

    arguments = "classify_images.py", path, folder, tmp_path / "killed.db", "--workers", 1
    run_and_kill(13, *arguments)
    assert rows_of(tmp_path / "killed.db", "images") == expected[:12]
    assert "24 files, of which 3" in run_example(*arguments).stdout
    assert rows_of(tmp_path / "killed.db", "images") == expected

    (folder / "05.jpg").write_bytes((folder / "02.jpg").read_bytes())
    (folder / "00 added.jpg").write_bytes((folder / "02.jpg").read_bytes())
    assert classify_images(folder, classifier, tmp_path / "killed.db", workers=1) == (25, 2)
