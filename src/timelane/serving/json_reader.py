"""Reads long JSON a piece at a time.

pydantic's parser takes a whole text in one call, and makes an object of every value. So this walks
the structure, counts the values, and hands that parser a piece at a time: a run of short members,
one long string, or a part of a tensor's data.
"""

import itertools
import re
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pydantic_core

from .limits import Limits
from .pacing import pace
from .refusals import Refusal

PIECE_BYTES = 1 << 15
"""A text of no more than this is parsed in one call."""
FIRST_SCAN_BYTES = 1 << 10
"""The pieces of tensor data grow, so that a short array costs little."""
MAX_DEPTH = 64
MAX_KEYS = 10_000
"""In one object."""
FEW_VALUES = 256

Place = tuple[str | None, ...]
"""The keys that lead to a value, with None for any index of an array."""

_BOM = b"\xef\xbb\xbf"
_WHITE_SPACE = b" \t\r\n"
_SPACE = re.compile(b"[%s]*" % _WHITE_SPACE)
_SCALAR = re.compile(rb"[^,\]} \t\r\n]*")
_INSIDE_STRING = re.compile(rb'(?:[^"\\]++|\\(?s:.))*+')
_STRING = re.compile(b'"%s"' % _INSIDE_STRING.pattern)
_QUOTE, _COMMA, _OPEN, _CLOSE = b'",[]'


def _run_of_members(depth: int) -> re.Pattern[bytes]:
    """Whole members of an array or object, each with its comma, and nested at most `depth` deep.

    It only finds where they end. Whether they are valid is for the parser to say.
    """
    nested = _STRING.pattern
    for _ in range(depth):
        nested = rb'%s|[\[{](?:[^"\[\]{}]++|%s)*+[\]}]' % (_STRING.pattern, nested)
    return re.compile(rb'(?:(?:[^"\[\]{},]++|%s)++,)*+' % nested)


_RUN = _run_of_members(depth=8)


class ArrayPiece(NamedTuple):
    """The part of a nested array that lies between two commas, made whole with brackets."""

    items: list[Any]
    open_before: int = 0
    """How many of the lists that it begins with had begun in an earlier piece."""
    open_after: int = 0
    """How many of the lists that it ends with go on in the next piece."""


class _Cut(NamedTuple):
    position: int
    depth: int


class _BracketScanner:
    """Follows the brackets of an array through pieces of its text that hold no escaped quote."""

    def __init__(self) -> None:
        self.depth, self._is_in_string = 0, False

    def last_cut(self, piece: bytearray) -> _Cut | None:
        """Just past the end of the array, or else at the last comma between its items."""
        has_strings = self._is_in_string or _QUOTE in piece
        if not (has_strings or _OPEN in piece or _CLOSE in piece):
            return _Cut(comma, self.depth) if (comma := piece.rfind(_COMMA)) >= 0 else None
        codes = np.frombuffer(piece, np.uint8)
        is_mark = (codes == _QUOTE) | (codes == _COMMA) | (codes == _OPEN) | (codes == _CLOSE)
        offsets = np.flatnonzero(is_mark)
        marks = codes[offsets]
        if has_strings:
            is_inside = np.logical_xor.accumulate(np.append(self._is_in_string, marks == _QUOTE))
            marks[is_inside[1:]] = _QUOTE
            self._is_in_string = bool(is_inside[-1])
        brackets = np.flatnonzero((marks == _OPEN) | (marks == _CLOSE))
        depths = np.append(self.depth, np.where(marks[brackets] == _OPEN, 1, -1)).cumsum()
        if (ends := np.flatnonzero(depths[1:] == 0)).size:
            return _Cut(int(offsets[brackets[ends[0]]]) + 1, 0)
        self.depth = int(depths[-1])
        if (comma := marks.tobytes().rfind(_COMMA)) < 0:
            return None
        return _Cut(int(offsets[comma]), int(depths[brackets.searchsorted(comma)]))


class UnreadArray:
    """An array whose text has been cut into pieces, and not yet parsed."""

    def __init__(self, text: bytearray, cuts: list[_Cut]) -> None:
        self._text, self._cuts = text, cuts
        self.nbytes = cuts[-1].position - cuts[0].position

    def __iter__(self) -> Iterator[ArrayPiece]:
        for (start, before), (end, after) in itertools.pairwise(self._cuts):
            text = self._text[start + 1 : end].strip(_WHITE_SPACE)
            if not text or (before and text[0] == _CLOSE) or (after and text[-1] == _OPEN):
                raise _invalid("a comma has no value beside it", start)
            yield ArrayPiece(_parse(b"[" * before + text + b"]" * after, start), before, after)


def read_short_json(text: bytearray, end: int) -> Any:
    """The value in `text[:end]`, which is no more than a piece."""
    return _parse(text[:end].removeprefix(_BOM))


def _parse(text: bytes | bytearray, position: int | None = None) -> Any:
    """`position` is that of `text` in the body, if it is only a part."""
    try:
        return pydantic_core.from_json(text)
    except ValueError as error:
        problem = str(error) if position is None else str(error).partition(" at line ")[0]
        raise _invalid(problem, position) from None


def _invalid(problem: str, position: int | None) -> Refusal:
    where = "" if position is None else f", at or after byte {position}"
    return Refusal(400, f"the body is not valid JSON: {problem}{where}")


class LongJsonReader:
    """Reads the value in `text[:end]`. An array at the place `unread` comes as an `UnreadArray`.

    It awaits `on_many_values` before it makes more than a few.
    """

    def __init__(
        self,
        text: bytearray,
        end: int,
        limits: Limits,
        unread: Place | None,
        on_many_values: Callable[[], Awaitable[object]],
    ) -> None:
        self._text, self._end = text, end
        self._position = len(_BOM) if text.startswith(_BOM) else 0
        self._limits, self._unread, self._on_many_values = limits, unread, on_many_values
        self._values = 0

    async def read(self) -> Any:
        value = await self._value(())
        if await self._peek():
            raise _invalid("trailing characters", self._position)
        return value

    async def _value(self, place: Place) -> Any:
        await pace()
        await self._count(1)
        self._check_depth(len(place))
        match await self._peek():
            case b"{":
                return await self._object(place)
            case b"[" if place == self._unread:
                return await self._unread_array()
            case b"[":
                return await self._array(place)
            case b'"':
                return await self._string()
        start = self._position
        self._skip(_SCALAR)
        return _parse(self._text[start : self._position], start)

    async def _array(self, place: Place) -> list[Any]:
        items: list[Any] = []
        self._position += 1
        while await self._has_member(b"]", is_first=not items):
            while run := await self._run(b"[%s]", place):
                items += run
            items.append(await self._value((*place, None)))
        return items

    async def _object(self, place: Place) -> dict[str, Any]:
        members: dict[str, Any] = {}
        self._position += 1
        while await self._has_member(b"}", is_first=not members):
            while len(members) < MAX_KEYS and (run := await self._run(b"{%s}", place)):
                members |= run
            if len(members) >= MAX_KEYS:
                raise Refusal(413, f"a JSON object is over the limit of {MAX_KEYS} keys")
            if await self._peek() != b'"':
                raise _invalid("key must be a string", self._position)
            key = await self._string()
            if await self._peek() != b":":
                raise _invalid("expected `:`", self._position)
            self._position += 1
            members[key] = await self._value((*place, key))
        return members

    async def _run(self, brackets: bytes, place: Place) -> Any:
        """The next members that fit in a piece, or None. Another must follow them."""
        start = self._position
        leads_to_unread = self._unread is not None and self._unread[: len(place)] == place
        if leads_to_unread or not self._skip(_RUN):
            return None
        text = self._text[start : self._position - 1]
        structure = _STRING.sub(b"0", text).translate(None, _WHITE_SPACE)
        # A value comes first, after a comma, or first in an array or object that is not empty.
        firsts = structure.count(b"[") + structure.count(b"{")
        empties = structure.count(b"[]") + structure.count(b"{}")
        await self._count(1 + structure.count(b",") + firsts - empties)
        await pace()
        if not (members := _parse(brackets % text, start)):
            raise _invalid("a comma has no value before it", start)
        return members

    async def _count(self, values: int) -> None:
        if self._values <= FEW_VALUES < self._values + values:
            await self._on_many_values()
        self._values += values
        if self._values > (most := self._limits.max_values):
            raise Refusal(413, f"the JSON is over the limit of {most} values, tensor data aside")

    async def _has_member(self, closer: bytes, is_first: bool) -> bool:
        """Steps over the comma before it, or over the end of the array or object."""
        found = await self._peek()
        if found != closer and is_first:
            return True
        if found not in (closer, b","):
            raise _invalid(f"expected `,` or `{closer.decode()}`", self._position)
        self._position += 1
        return found != closer

    async def _string(self) -> str:
        start = self._position
        self._position += 1
        while self._skip(_INSIDE_STRING) and self._next_byte() != b'"':
            await pace()
        self._check_length(start)
        if self._next_byte() != b'"':
            raise _invalid("EOF while parsing a string", start)
        self._position += 1
        string: str = _parse(self._text[start : self._position], start)
        return string

    async def _unread_array(self) -> UnreadArray:
        cuts, scanner, size = [_Cut(self._position - 1, 0)], _BracketScanner(), FIRST_SCAN_BYTES
        while piece := self._piece_without_escapes(size):
            cut = scanner.last_cut(piece)
            self._check_depth(scanner.depth)
            if cut is not None:
                cuts.append(_Cut(self._position + cut.position, cut.depth))
                if cut.depth == 0:
                    self._position += cut.position
                    return UnreadArray(self._text, cuts)
            self._position += len(piece)
            self._check_length(cuts[-1].position)
            size = min(2 * size, PIECE_BYTES)
            await pace()
        raise _invalid("EOF while parsing a list", cuts[-1].position)

    def _piece_without_escapes(self, size: int) -> bytearray:
        """The next piece, in which each quote begins or ends a string. It splits no escape."""
        piece = self._text[self._position : min(self._position + size, self._end)]
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"__").replace(b'\\"', b"__").removesuffix(b"\\")
        return piece

    async def _peek(self) -> bytes:
        """The next byte that is not white space. It is empty at the end."""
        while self._skip(_SPACE) == PIECE_BYTES:
            await pace()
        return self._next_byte()

    def _next_byte(self) -> bytes:
        return bytes(self._text[self._position : min(self._position + 1, self._end)])

    def _skip(self, pattern: re.Pattern[bytes]) -> int:
        """Steps over what it matches of the next piece, and gives the length of that."""
        start = self._position
        found = pattern.match(self._text, start, min(start + PIECE_BYTES, self._end))
        assert found is not None
        self._position = found.end()
        return self._position - start

    def _check_depth(self, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise Refusal(400, f"the JSON is nested more than {MAX_DEPTH} deep")

    def _check_length(self, start: int) -> None:
        if self._position - start > (most := self._limits.max_string_bytes):
            raise Refusal(413, f"a string in the JSON is over the limit of {most} bytes")
