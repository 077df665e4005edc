"""One client's connection, which stands between its socket and uvicorn.

uvicorn parses all that arrives, at once and with no limit, and stops reading when a request is
pipelined, so that it misses a disconnect. This gives it one request at a time, in paced pieces,
keeps reading meanwhile, and times out a client that is silent, dribbles or does not read.
"""

import asyncio
import contextlib
import re
import socket
import struct
import time
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, cast

from ..support.internals.uvicorn_http import Http, Observer
from . import kserve, openai
from .exchange import LAST_WORD_SECONDS
from .limits import Limits
from .pacing import SMALL_BYTES, Pacer, loop_pacer
from .refusals import Refusal
from .replies import to_json

MAX_HEAD_BYTES = 1 << 16
"""The request line and the headers. It also bounds trailers, and what is read ahead."""
MAX_REQUEST_LINE_BYTES = 8192
MAX_HEADERS = 100
CHUNKED_PIECE_BYTES = 1 << 14
"""Each chunk costs a call into Python, and may be a single byte."""
SECONDS_PER_REQUEST = 1e-4
SECONDS_PER_HEAD_BYTE = 5e-7
"""What routing and logging may spend on a long head."""

CROWDED_SECONDS = 5
"""How long a connection may go without a request under way, while no other can be opened."""
PIPELINE_SECONDS = 1
"""How long reading may rest behind a slow request, since a disconnect cannot be seen meanwhile."""
LINGER_SECONDS = 1
"""For a client that is still sending to read our last word, which a reset could destroy."""

_BLANK_LINE = re.compile(rb"\n\r?\n")
_METHOD = re.compile(rb"(?!CONNECT )[A-Z]")
_UPGRADE = re.compile(rb"\n(?i:upgrade):[^\n]*")


@dataclass(frozen=True)
class ConnectionSettings:
    """What the connections of one server share."""

    make_http: Callable[[Observer], Http]
    limits: Limits
    keep_alive: float
    small_requests: Pacer
    """Of their own, so that they never queue behind large ones."""


def raw_refusal(refusal: Refusal, request: bytes) -> bytes:
    """A whole response, in the shape that the start of the request calls for."""
    protocol = kserve if request.startswith((b"GET /v2", b"POST /v2")) else openai
    body = to_json(protocol.describe(refusal))
    headers = {"Content-Type": "application/json", "Content-Length": len(body), **refusal.headers}
    lines = [f"HTTP/1.1 {refusal.status} {HTTPStatus(refusal.status).phrase}"]
    lines += [f"{name}: {value}" for name, value in (headers | {"Connection": "close"}).items()]
    return "\r\n".join([*lines, "", ""]).encode() + body


class Connection(asyncio.Protocol):
    """To the loop it is a protocol, and to uvicorn a transport."""

    def __init__(
        self, settings: ConnectionSettings, on_lost: Callable[["Connection"], None]
    ) -> None:
        self._settings, self._on_lost = settings, on_lost
        self._transport: asyncio.Transport | None = None
        self._unread = b""
        """What has arrived, and has not been given to uvicorn."""
        self._body_left = 0
        """Of a body with a Content-Length."""
        self._framing_bytes = 0
        """Of a chunked body, since its last data."""
        self._request_began = self._waiting_since = time.monotonic()
        self._has_part_of_head = self._is_receiving = self._is_answering = False
        self._is_body_paused = self._is_writing_paused = self._is_reading_paused = False
        self._is_queued = self._is_discarding = self._is_closing = False

    def check_time(self, now: float, is_crowded: bool) -> None:
        """Call it often. This stands in for several timers, which each request would reset."""
        if self._transport is None:
            return
        limits, waited = self._settings.limits, now - self._waiting_since
        patience = min(limits.body_timeout, limits.timeout)
        idle_limit = self._settings.keep_alive
        if is_crowded:
            patience, idle_limit = min(patience, CROWDED_SECONDS), min(idle_limit, CROWDED_SECONDS)
        is_overdue = now - self._request_began > limits.timeout + 2 * LAST_WORD_SECONDS

        if self._is_answering:
            if is_overdue:
                self.abort()
            elif self._is_reading_paused and not self._is_receiving and waited > PIPELINE_SECONDS:
                self._discard_input()  # HTTP has a client send again what was not answered.
                self._http.shutdown()
        elif self._transport.get_write_buffer_size():
            if is_overdue or waited > limits.body_timeout:
                self.abort()
        elif self._is_closing:
            if waited > LINGER_SECONDS:
                self._transport.close()
        elif self._is_queued:
            pass  # It is we who are late.
        elif self._has_part_of_head:
            if waited > patience:
                self._refuse(Refusal(408, f"the headers took over the limit of {patience:g} s"))
        elif waited > (patience if self._is_receiving else idle_limit):
            self.close()

    def abort(self) -> None:
        """Reset the connection, so that the system drops what was not sent too."""
        if self._transport is not None:
            with contextlib.suppress(OSError):
                no_linger = struct.pack("ii", 1, 0)
                raw = self._transport.get_extra_info("socket")
                raw.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
            self._transport.abort()

    # As a protocol.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._http = self._settings.make_http(self)
        self._http.connection_made(cast(asyncio.Transport, self))

    def data_received(self, data: bytes) -> None:
        if not self._is_discarding:
            self._unread += data
            self._advance()

    def pause_writing(self) -> None:
        self._is_writing_paused = True
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._is_writing_paused = False
        self._http.resume_writing()
        self._advance()

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport, self._unread, self._is_closing = None, b"", True
        self._http.connection_lost(exc)
        del self._http  # It refers back to this, and may hold part of a body.
        self._on_lost(self)

    # As uvicorn's transport.

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return default if self._transport is None else self._transport.get_extra_info(name, default)

    def write(self, data: bytes) -> None:
        if self._transport is not None and not self.is_closing():
            self._transport.write(data)

    def pause_reading(self) -> None:
        self._is_body_paused = True

    def resume_reading(self) -> None:
        self._is_body_paused = False
        self._advance()

    def is_closing(self) -> bool:
        return self._is_closing or self._transport is None or self._transport.is_closing()

    def close(self) -> None:
        if self._transport is None or self.is_closing():
            return
        may_send_more = self._is_receiving or self._is_discarding or bool(self._unread)
        self._is_closing, self._is_answering = True, False
        self._waiting_since = time.monotonic()
        self._discard_input()
        try:
            if may_send_more:
                self._transport.write_eof()
            else:
                self._transport.close()
        except OSError:  # The client has reset the connection.
            self._transport.abort()

    # As uvicorn's observer.

    def on_body(self) -> None:
        self._framing_bytes = 0

    def on_request_complete(self) -> None:
        self._is_receiving = False

    def on_response_complete(self) -> None:
        self._is_answering, self._waiting_since = False, time.monotonic()
        self._advance()

    # From the socket to uvicorn.

    def _advance(self) -> None:
        while self._unread and not self._is_queued and self._is_wanted():
            is_chunked = self._is_receiving and not self._body_left
            is_small = len(self._unread) <= SMALL_BYTES and not is_chunked
            pacer = self._settings.small_requests if is_small else loop_pacer()
            if not pacer.has_time():
                self._is_queued = True
                pacer.call_later(self._take_turn)
            elif not self._feed():
                break
        self._pause_if_full()

    def _take_turn(self) -> None:
        self._is_queued = False
        if self._unread and self._is_wanted() and not self._feed():
            self._pause_if_full()
        else:
            self._advance()

    def _is_wanted(self) -> bool:
        if self._is_receiving:
            return not self._is_body_paused
        return not (self._is_answering or self._is_writing_paused)

    def _pause_if_full(self) -> None:
        is_full = len(self._unread) > MAX_HEAD_BYTES
        if is_full != self._is_reading_paused and self._transport is not None:
            self._is_reading_paused = is_full
            if self._transport.is_closing():
                return
            if is_full:
                self._transport.pause_reading()
            else:
                self._transport.resume_reading()

    def _feed(self) -> bool:
        """Give uvicorn a piece that goes no further than its request. False if more must arrive."""
        try:
            if not self._is_receiving:
                return self._feed_head()
            if self._body_left:
                piece = self._take(self._body_left)
                self._body_left -= len(piece)
                self._http.data_received(piece)
            else:
                self._feed_chunks()
        except Refusal as refusal:
            self._refuse(refusal)
        return True

    def _feed_head(self) -> bool:
        self._unread = self._unread.lstrip(b"\r\n")
        if not self._unread:
            return False
        if (size := _head_size(self._unread)) is None:
            if not self._has_part_of_head:
                self._has_part_of_head, self._waiting_since = True, time.monotonic()
            return False
        self._request_began = self._waiting_since = time.monotonic()
        self._has_part_of_head, self._is_receiving, self._is_answering = False, True, True
        self._framing_bytes = 0
        # The parser would drop the body of a request that offers HTTP/2, as Java's client does.
        self._http.data_received(_UPGRADE.sub(b"", self._take(size)))
        if not self._is_closing:
            self._body_left = int(self._http.declared_length.strip().lstrip(b"0") or 0)
        # The work that this sets off runs in the next turn, so it is counted in advance.
        self._settings.small_requests.spend(SECONDS_PER_REQUEST)
        if size > SMALL_BYTES:
            loop_pacer().spend(size * SECONDS_PER_HEAD_BYTE)
        return True

    def _feed_chunks(self) -> None:
        """A chunked body ends with a blank line, so no piece goes past one."""
        if self._unread[0] in b"\r\n":  # The blank line may have begun in the last piece.
            piece = self._take(1)
        else:
            found = _BLANK_LINE.search(self._unread, 0, CHUNKED_PIECE_BYTES)
            piece = self._take(CHUNKED_PIECE_BYTES if found is None else found.end())
        self._framing_bytes += len(piece)
        self._http.data_received(piece)
        if self._framing_bytes > MAX_HEAD_BYTES:
            raise Refusal(431, f"the trailers are over the limit of {MAX_HEAD_BYTES} bytes")

    def _take(self, nbytes: int) -> bytes:
        piece, self._unread = self._unread[:nbytes], self._unread[nbytes:]
        return piece

    def _discard_input(self) -> None:
        self._is_discarding, self._unread = True, b""
        self._pause_if_full()

    def _refuse(self, refusal: Refusal) -> None:
        self.write(raw_refusal(refusal, self._unread))
        self.close()


def _head_size(data: bytes) -> int | None:
    """That of the request line and headers with which `data` begins, if they are all there."""
    if not _METHOD.match(data):
        raise Refusal(400, "this server takes only plain HTTP/1.1 requests")
    if len(data) > MAX_REQUEST_LINE_BYTES and data.find(b"\n", 0, MAX_REQUEST_LINE_BYTES) < 0:
        raise Refusal(414, f"the request line is over the limit of {MAX_REQUEST_LINE_BYTES} bytes")
    if (found := _BLANK_LINE.search(data, 0, MAX_HEAD_BYTES)) is None:
        if len(data) >= MAX_HEAD_BYTES:
            raise Refusal(431, f"the headers are over the limit of {MAX_HEAD_BYTES} bytes")
        return None
    if data.count(b"\n", 0, found.start()) > MAX_HEADERS:
        raise Refusal(431, f"there are more headers than the limit of {MAX_HEADERS}")
    return found.end()
