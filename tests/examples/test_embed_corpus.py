import anyio
import numpy as np
import pytest
from corpus import CorpusError, read_texts
from embed_corpus import embed_corpus

import timelane as tl
from helpers.examples import run_example
from helpers.text_models import tiny_embedder
from timelane.text import Embedder

TEXTS = ["Good café, fine bread", 'She said "no"; twice']
QUOTED = ['"Good café, fine bread"', '"She said ""no""; twice"']
RECORDS = ['{"id": 1, "Text": "Good caf\\u00e9, fine bread"}', '"She said \\"no\\"; twice"']
SAVED = {
    "plain.txt": "{}\n{}".format(*TEXTS),
    "notepad.txt": "\ufeff{} \r\n\r\n{}\r\n".format(*TEXTS),
    "mac.txt": "{}\r{}\r".format(*TEXTS),
    "plain.csv": "id,text\n1,{}\n2,{}\n".format(*QUOTED),
    "spaced.csv": "id, Text \n1, {}\n2, {}\n".format(*QUOTED),
    "excel.CSV": "\ufeffsep=;\r\nReviews;;\r\n;;\r\nid;TEXT;\r\n"
    f"1;{TEXTS[0]};\r\n;;\r\n2;{QUOTED[1]};\r\n",
    "one column.csv": f"text\n{TEXTS[0]}\n{QUOTED[1]}\n",
    "joined.csv": "id,text\n1,{}\n\ufeffid,text\n2,{}\n".format(*QUOTED),
    "tabs.tsv": "text\tid\n{}\t1\n{}\t2\n".format(*TEXTS),
    "array.json": "\ufeff\r\n[\r\n  {},\r\n  {}\r\n]\r\n".format(*RECORDS),
    "one line.json": "[{},{}{}]".format(RECORDS[0], " " * 200_000, RECORDS[1]),
    "lines.json": "\n{}{}\n{}\n".format(RECORDS[0], " " * 200_000, RECORDS[1]),
    "records.jsonl": "\ufeff{}\r\n\n{}".format(*RECORDS),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name].encode())
    assert list(read_texts(tmp_path / name)) == TEXTS


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_is_asked_for_and_then_read(tmp_path, encoding):
    path = tmp_path / "texts.txt"
    path.write_text(SAVED["plain.txt"], encoding)
    with pytest.raises(CorpusError, match="--encoding"):
        list(read_texts(path))
    assert list(read_texts(path, encoding=encoding)) == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,review\n1,x\n", "'id,review'.*--column"),
        ("a.csv", "id,text\n1,x\n2,one, two\n", "line 3 has 3 fields"),
        ("a.csv", "id,text\n1\n", "line 2 has 1 fields"),
        ("a.csv", 'id,text\n1,"open\n2,x\n3,y\n', "line 2 has a stray quote"),
        ("a.csv", "text,text\nx,y\n", "more than once"),
        ("a.jsonl", '{"text": "x"}\n{"text": ', "line 2 is not one whole"),
        ("a.jsonl", '{"body": "x"}', r"\['body'\].*--column"),
        ("a.json", '["x", {"text": "y"}, 5]', "record 3 has 5"),
        ("a.json", '["x", "y", {"text', "not one whole JSON array.* after 2 records"),
        ("a.json", '["x"]\n["y"]\n', "not one whole JSON array"),
        ("a.jsonl", '{"text": null}', "line 1 has null"),
    ],
)
def test_what_would_need_a_guess_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(CorpusError, match=message):
        list(read_texts(tmp_path / name))


def test_rows_are_in_order_and_a_failure_keeps_the_old_output(tmp_path, cpu, capsys):
    embedder = Embedder(tiny_embedder(tmp_path / "model"), device=cpu)
    output = tmp_path / "out.npy"
    texts = ["", *(f"text {number} " * (1 + number % 5) for number in range(1200))]
    assert embed_corpus(texts, embedder, output, truncate=True) == len(texts)
    expected = anyio.run(lambda: embedder.embed(texts, truncate=True))
    np.testing.assert_array_equal(np.load(output), expected)
    assert "1 of the texts are empty" in capsys.readouterr().err

    with pytest.raises(tl.InputError):
        embed_corpus(["fine", 5], embedder, output)
    np.testing.assert_array_equal(np.load(output), expected)
    assert list(tmp_path.glob("out*")) == [output]


@pytest.mark.timeout(300)
def test_the_script_embeds_a_spreadsheet(tmp_path, minilm_path):
    rows = ["id;review", "1;The bread was stale", "2;Rates rose again", "3;My loaf was dry and old"]
    corpus, output = tmp_path / "reviews.csv", tmp_path / "out.npy"
    corpus.write_text("\n".join(rows), "utf-8-sig")
    assert "--column" in run_example("embed_corpus.py", corpus, output, succeeds=False).stderr
    done = run_example("embed_corpus.py", corpus, output, "--column", "review")
    assert "Wrote 3 vectors" in done.stdout
    bread, rates, loaf = np.load(output)
    assert bread @ bread == pytest.approx(1, abs=1e-5)
    assert bread @ loaf > 0.5 > 0.3 > bread @ rates
