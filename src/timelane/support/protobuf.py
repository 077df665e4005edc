"""Protobuf's wire format, to get at a few fields of a large file.

The protobuf package would copy every weight of a model, and holds the GIL while it does.
"""

import os
from collections import defaultdict
from typing import BinaryIO

Span = tuple[int, int]
"""Where some bytes of the file start and end."""

_VARINT, _DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}


class Message:
    """One message's fields, by number. Raises `ValueError` if it is damaged."""

    def __init__(self, file: BinaryIO, span: Span | None = None) -> None:
        """Without a `span`, it is the whole file."""
        self._file = file
        self._span = start, end = span or (0, file.seek(0, os.SEEK_END))
        self._numbers: dict[int, int] = {}
        self._contents: dict[int, list[Span]] = defaultdict(list)
        self._wholes: dict[int, list[Span]] = defaultdict(list)
        """The same, with each one's key and length."""
        while start < end:
            file.seek(start)
            field, wire_type = divmod(_read_varint(file), 8)
            if field == 0:  # As in the zeros of a download that stopped.
                raise ValueError("a field has no number")
            if wire_type == _VARINT:
                self._numbers[field], start = _read_varint(file), file.tell()
            elif wire_type == _DELIMITED:
                stop = _read_varint(file) + file.tell()
                self._contents[field].append((file.tell(), stop))
                self._wholes[field].append((start, stop))
                start = stop
            elif wire_type in _FIXED_WIDTHS:
                start = file.tell() + _FIXED_WIDTHS[wire_type]
            else:
                raise ValueError(f"a field has the wire type {wire_type}")
        if start > end:
            raise ValueError("a field is cut short")

    def has(self, field: int) -> bool:
        return field in self._numbers or bool(self._contents[field])

    def number(self, field: int, default: int = 0) -> int:
        """As a signed integer of 64 bits."""
        return (self._numbers.get(field, default) + 2**63) % 2**64 - 2**63

    def span(self, field: int) -> Span:
        """That of a text, of bytes or of a message."""
        return spans[-1] if (spans := self._contents[field]) else (0, 0)

    def text(self, field: int) -> str:
        return self._read(*self.span(field)).decode(errors="replace")

    def message(self, field: int) -> "Message":
        return Message(self._file, self.span(field))

    def messages(self, field: int) -> list["Message"]:
        return [Message(self._file, span) for span in self._contents[field]]

    def without(self, *fields: int) -> bytes:
        """Its bytes, but for some fields of text, bytes or messages."""
        cuts = sorted(place for field in fields for span in self._wholes[field] for place in span)
        places = self._span[0], *cuts, self._span[1]
        return b"".join(map(self._read, places[::2], places[1::2]))

    def _read(self, start: int, end: int) -> bytes:
        self._file.seek(start)
        return self._file.read(end - start)


def _read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            raise ValueError("a number is cut short")
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise ValueError("a number is too long")


def encode(field: int, value: int | bytes) -> bytes:
    """One field: a number that is not negative, or text or a message."""
    if isinstance(value, int):
        return _varint(field * 8 + _VARINT) + _varint(value)
    return _varint(field * 8 + _DELIMITED) + _varint(len(value)) + value


def _varint(value: int) -> bytes:
    rest, low = divmod(value, 0x80)
    return bytes([low | 0x80]) + _varint(rest) if rest else bytes([low])
