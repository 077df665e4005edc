"""Responses, which are built and sent in pieces so that a large one holds up nobody."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pydantic_core

from .pacing import pace

PIECE_BYTES = 1 << 18
NUMBERS_IN_A_PIECE = 8192
STRINGS_IN_A_PIECE = 64

Part = bytes | memoryview


def to_json(content: Any) -> bytes:
    return pydantic_core.to_json(content, inf_nan_mode="constants")


class Reply:
    """`on_growth` is told the size whenever that has grown past one piece, and may refuse it."""

    def __init__(self, on_growth: Callable[[int], None] | None = None) -> None:
        self.status, self.size = 200, 0
        self.headers = {"content-type": "application/json"}
        self._parts: list[Part] = []
        self._on_growth = on_growth

    def add(self, part: Part) -> None:
        self._parts.append(part)
        self.size += len(part)
        if self.size > PIECE_BYTES and self._on_growth is not None:
            self._on_growth(self.size)

    def add_json(self, content: Any) -> None:
        self.add(to_json(content))

    def begin_object(self, members: Mapping[str, Any], last_key: str) -> None:
        """The value of `last_key` is to follow, and then the closing brace."""
        self.add(to_json({**members, last_key: None}).removesuffix(b"null}"))

    async def add_array(self, count: int, step: int, items: Callable[[slice], list[Any]]) -> None:
        """A JSON array of `count` items, of which no more than `step` exist at a time."""
        for start in range(0, max(count, 1), step):
            if count > step:
                await pace()
            text = to_json(items(slice(start, start + step)))
            opener, closer = b"," if start else b"[", b"" if start + step < count else b"]"
            self.add(b"".join([opener, text[1:-1], closer]))

    def raw_headers(self) -> list[tuple[bytes, bytes]]:
        headers = self.headers | {"content-length": str(self.size)}
        return [(name.lower().encode(), value.encode()) for name, value in headers.items()]

    def pieces(self) -> Iterator[bytes]:
        """Each but the last has `PIECE_BYTES`, and the last is not empty."""
        gathered: list[Part] = []
        room = PIECE_BYTES
        for part in self._parts:
            while len(part) > room:
                view = memoryview(part)
                yield b"".join([*gathered, view[:room]])
                gathered, part, room = [], view[room:], PIECE_BYTES
            gathered.append(part)
            room -= len(part)
        yield b"".join(gathered)


def json_reply(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Reply:
    """For what is small whatever the request."""
    reply = Reply()
    reply.status = status
    reply.headers.update(headers or {})
    reply.add_json(content)
    return reply
