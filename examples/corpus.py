"""Reads the texts of a corpus, one at a time, from a text, CSV, JSON or JSON Lines file."""

import contextlib
import csv
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TextIO

FORMATS = {".csv": "csv", ".tsv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json"}
DELIMITERS = ",;\t|"
MAX_TITLE_LINES = 100
PIECE = 1 << 16

csv.field_size_limit(2**31 - 1)


class CorpusError(Exception):
    """The file cannot be read without guessing."""


def read_texts(
    path: Path, column: str = "text", encoding: str = "utf-8", format: str | None = None
) -> Iterator[str]:
    """One text for each line, row or record that is not blank, stripped of space around it."""
    format = format or FORMATS.get(path.suffix.lower(), "text")
    with _opened(path, encoding) as file:
        yield from (text.strip() for text in READERS[format](file, column))


def read_whole(path: Path, encoding: str = "utf-8") -> str:
    with _opened(path, encoding) as file:
        return "".join(_checked(file))


@contextlib.contextmanager
def _opened(path: Path, encoding: str) -> Iterator[TextIO]:
    with path.open(encoding=encoding) as file:
        try:
            yield file
        except UnicodeError as error:
            raise CorpusError(
                f"it is not {encoding} text ({error}); name its encoding, "
                "as in --encoding cp1252 or --encoding utf-16"
            ) from None


def _checked(lines: Iterable[str]) -> Iterator[str]:
    for line in lines:
        if "\0" in line:
            raise UnicodeError("it holds zero bytes")
        yield line.removeprefix("\ufeff")


def _from_text(file: TextIO, column: str) -> Iterator[str]:
    return (line for line in _checked(file) if line.strip())


def _from_json(file: TextIO, column: str) -> Iterator[str]:
    """One array, which may be a single line of any length, or else a record on each line."""
    pieces, start = _checked(iter(lambda: file.readline(PIECE), "")), ""
    while not start.strip() and (piece := next(pieces, None)) is not None:
        start += piece
    if start.lstrip().startswith("["):
        records = _array_records(itertools.chain([start], pieces))
    else:
        start += "" if start.endswith("\n") else file.readline()
        records = _line_records(
            _checked(itertools.chain(start.removesuffix("\n").split("\n"), file))
        )
    return (_text_of(record, column, where) for where, record in records)


def _array_records(pieces: Iterator[str]) -> Iterator[tuple[str, object]]:
    import ijson

    count, parsed = 0, ijson.sendable_list()
    parser = ijson.items_coro(parsed, "item", use_float=True)
    try:
        for piece in itertools.chain(pieces, [None]):
            if piece is None:
                parser.close()
            elif piece:
                parser.send(piece.encode())
            for record in parsed:
                count += 1
                yield f"record {count}", record
            parsed.clear()
    except ijson.JSONError as error:
        reason = str(error).splitlines()[0]
        raise CorpusError(
            f"it is not one whole JSON array: {reason}, after {count + len(parsed)} records"
        ) from None


def _line_records(lines: Iterator[str]) -> Iterator[tuple[str, object]]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            yield f"line {number}", json.loads(line, strict=False)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise CorpusError(f"line {number} is not one whole JSON record: {reason}") from None


def _text_of(record: object, column: str, where: str) -> str:
    text = record
    if isinstance(record, dict):
        keys = list(record)
        if (place := _find(column, keys, where)) is None:
            raise CorpusError(f"{where} has {keys}, not {column!r}; name one with --column")
        text = record[keys[place]]
    if not isinstance(text, str):
        raise CorpusError(f"{where} has {json.dumps(text):.40} where a text should be")
    # JSON can spell half of a surrogate pair, which is no character.
    return text.encode(errors="replace").decode()


def _from_csv(file: TextIO, column: str) -> Iterator[str]:
    lines = _checked(file)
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
            if (place := _find(column, names, f"line {number}")) is not None:
                return number, delimiter, names, place
    raise CorpusError(
        f"no header names the column {column!r}, and the file starts with {first[:80]!r}; "
        "name one with --column, or take whole lines with --format text"
    )


def _find(column: str, names: list[str], where: str) -> int | None:
    """Where `column` is in `names`, going by case and spaces only if that is needed."""
    found = [place for place, name in enumerate(names) if name == column] or [
        place for place, name in enumerate(names) if name.strip().lower() == column.lower()
    ]
    if len(found) > 1:
        raise CorpusError(f"{where} names {column!r} more than once")
    return found[0] if found else None


READERS = {"text": _from_text, "csv": _from_csv, "json": _from_json, "jsonl": _from_json}
