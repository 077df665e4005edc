"""Protobuf's wire format, for the few fields of a model that a session needs.

The protobuf package would copy every weight to get at them, and holds the GIL while it does.
"""

from collections import defaultdict
from mmap import mmap

_VARINT, _DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}


class Message:
    """One message's fields, by number. Raises `ValueError` or `IndexError` if it is damaged."""

    def __init__(self, data: bytes | mmap, start: int, end: int) -> None:
        self._data = data
        self._numbers: dict[int, int] = {}
        self._spans: dict[int, list[tuple[int, int]]] = defaultdict(list)
        while start < end:
            key, start = _read_varint(data, start)
            field, wire_type = divmod(key, 8)
            if wire_type == _VARINT:
                self._numbers[field], start = _read_varint(data, start)
            elif wire_type == _DELIMITED:
                length, start = _read_varint(data, start)
                self._spans[field].append((start, start + length))
                start += length
            elif wire_type in _FIXED_WIDTHS:
                start += _FIXED_WIDTHS[wire_type]
            else:
                raise ValueError(f"a field has the wire type {wire_type}")
        if start > end:
            raise ValueError("a field is cut short")

    def has(self, field: int) -> bool:
        return field in self._numbers or bool(self._spans[field])

    def number(self, field: int, default: int = 0) -> int:
        """As a signed integer of 64 bits."""
        return (self._numbers.get(field, default) + 2**63) % 2**64 - 2**63

    def text(self, field: int) -> str:
        start, end = self._last_span(field)
        return self._data[start:end].decode(errors="replace")

    def message(self, field: int) -> "Message":
        return Message(self._data, *self._last_span(field))

    def messages(self, field: int) -> list["Message"]:
        return [Message(self._data, *span) for span in self._spans[field]]

    def _last_span(self, field: int) -> tuple[int, int]:
        return spans[-1] if (spans := self._spans[field]) else (0, 0)


def _read_varint(data: bytes | mmap, position: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
    raise ValueError("a number is too long")


def encode(field: int, value: int | bytes) -> bytes:
    """One field: a number that is not negative, or text or a message."""
    if isinstance(value, int):
        return _varint(field * 8 + _VARINT) + _varint(value)
    return _varint(field * 8 + _DELIMITED) + _varint(len(value)) + value


def _varint(value: int) -> bytes:
    rest, low = divmod(value, 0x80)
    return bytes([low | 0x80]) + _varint(rest) if rest else bytes([low])
