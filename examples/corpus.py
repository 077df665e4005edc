"""Reads the texts of a corpus, one at a time, from a text, CSV or JSON Lines file."""

import csv
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

FORMATS = {".csv": "csv", ".tsv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl"}
DELIMITERS = ",;\t|"
MAX_TITLE_LINES = 100

csv.field_size_limit(2**31 - 1)


class CorpusError(Exception):
    """The file cannot be read without guessing."""


def read_texts(
    path: Path, column: str = "text", encoding: str = "utf-8", format: str | None = None
) -> Iterator[str]:
    """One text for each line, row or record that is not blank, stripped of space around it."""
    format = format or FORMATS.get(path.suffix.lower(), "text")
    read = {"text": _from_text, "csv": _from_csv, "jsonl": _from_json_lines}[format]
    with path.open(encoding=encoding) as file:
        try:
            yield from (text.strip() for text in read(_lines(file), column))
        except UnicodeError as error:
            raise CorpusError(
                f"it is not {encoding} text ({error}); name its encoding, "
                "as in --encoding cp1252 or --encoding utf-16"
            ) from None


def _lines(file: Iterable[str]) -> Iterator[str]:
    for line in file:
        if "\0" in line:
            raise UnicodeError("it holds zero bytes")
        yield line.removeprefix("\ufeff")


def _from_text(lines: Iterator[str], column: str) -> Iterator[str]:
    return (line for line in lines if line.strip())


def _from_json_lines(lines: Iterator[str], column: str) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line, strict=False)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise CorpusError(f"line {number} is not one whole JSON record: {reason}") from None
        text = record
        if isinstance(record, dict):
            keys = list(record)
            if (place := _find(column, keys, number)) is None:
                raise CorpusError(
                    f"line {number} has {keys}, not {column!r}; name one with --column"
                )
            text = record[keys[place]]
        if not isinstance(text, str):
            raise CorpusError(f"line {number} has {json.dumps(text):.40} where a text should be")
        # JSON can spell half of a surrogate pair, which is no character.
        yield text.encode(errors="replace").decode()


def _from_csv(lines: Iterator[str], column: str) -> Iterator[str]:
    start, delimiter, header, place = _find_header(lines, column)
    # With one column, a comma is part of the text: spreadsheets that use semicolons leave it bare.
    between = delimiter if len(header) > 1 else "\0"
    rows = csv.reader(lines, delimiter=between, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        for row in rows:
            if "".join(row).strip() and (row != header or len(row) == 1):
                if len(row) <= place or "".join(row[len(header) :]).strip():
                    raise CorpusError(
                        f"line {line} has {len(row)} fields, but the header has {len(header)}; "
                        f"a text that holds {delimiter!r} needs quotes around it"
                    )
                yield row[place]
            line = start + rows.line_num + 1
    except csv.Error as error:
        raise CorpusError(
            f"line {line} has a stray quote ({error}); inside quotes, write each one twice"
        ) from None


def _find_header(lines: Iterator[str], column: str) -> tuple[int, str, list[str], int]:
    """The first line that names `column`: its number, delimiter and names, and where that is."""
    first = ""
    for number, line in enumerate(itertools.islice(lines, MAX_TITLE_LINES), 1):
        first = first or line.strip()
        for delimiter in DELIMITERS:
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if (place := _find(column, names, number)) is not None:
                return number, delimiter, names, place
    raise CorpusError(
        f"no header names the column {column!r}, and the file starts with {first[:80]!r}; "
        "name one with --column, or take whole lines with --format text"
    )


def _find(column: str, names: list[str], line: int) -> int | None:
    """Where `column` is in `names`, going by case and spaces only if that is needed."""
    found = [place for place, name in enumerate(names) if name == column] or [
        place for place, name in enumerate(names) if name.strip().lower() == column.lower()
    ]
    if len(found) > 1:
        raise CorpusError(f"line {line} names {column!r} more than once")
    return found[0] if found else None
