"""Receives the body of a request, and decompresses it."""

import contextlib
import time
import zlib
from collections.abc import Iterator, Mapping

from starlette.types import Receive

from .deadlines import Deadlines
from .limits import Limits
from .pacing import pace
from .quotas import Quota
from .refusals import Refusal, client_left

MIN_BYTES_PER_SECOND = 1024
"""A body may fall behind this rate by `Limits.body_timeout`."""

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_COMPRESSED_PIECE = 1 << 13
"""Compressed data can take long and give nothing, so what goes in at once is bounded too."""
_INFLATED_PIECE = 1 << 18


async def read_body(
    receive: Receive,
    headers: Mapping[bytes, bytes],
    limits: Limits,
    deadlines: Deadlines,
    quota: Quota,
    held: contextlib.ExitStack,
) -> bytearray:
    """Its bytes count against `quota` until `held` closes."""
    limit, patience = limits.max_body_bytes, limits.body_timeout
    declared = headers.get(b"content-length", b"")
    if declared.isdigit() and float(declared) > limit:
        raise _too_large(limit)
    encoding = headers.get(b"content-encoding", b"identity").decode("latin-1").lower()
    if encoding not in ("identity", "gzip", "deflate"):
        raise Refusal(415, f"the Content-Encoding {encoding} is not gzip or deflate")
    inflater = None if encoding == "identity" else _Inflater()

    body, seconds_left, is_last = bytearray(), patience, False
    while not is_last:
        deadlines.set("body", seconds_left, 408, "the body stopped, or came too slowly")
        started = time.monotonic()
        message = await receive()
        deadlines.clear("body")
        if message["type"] == "http.disconnect":
            raise client_left()
        chunk, is_last = message.get("body", b""), not message.get("more_body", False)
        earned = len(chunk) / MIN_BYTES_PER_SECOND - (time.monotonic() - started)
        seconds_left = min(seconds_left + earned, patience)
        for piece in [chunk] if inflater is None else inflater.inflate(chunk, is_last):
            if len(body) + len(piece) > limit:
                raise _too_large(limit)
            quota.take(len(piece), held)
            await pace(len(body) if inflater is None else None)
            body += piece  # Now and then this moves the whole body.
    return body


def _too_large(limit: int) -> Refusal:
    return Refusal(413, f"the body is over the limit of {limit} bytes")


class _Inflater:
    def __init__(self) -> None:
        self._stream = zlib.decompressobj(_GZIP_OR_ZLIB)

    def inflate(self, chunk: bytes, is_last: bool) -> Iterator[bytes]:
        for start in range(0, len(chunk), _COMPRESSED_PIECE):
            yield (piece := self._next_piece(chunk[start : start + _COMPRESSED_PIECE]))
            while len(piece) == _INFLATED_PIECE:
                yield (piece := self._next_piece(self._stream.unconsumed_tail))
        if is_last and not self._stream.eof:
            raise Refusal(400, "the body ends before its compressed stream does")

    def _next_piece(self, compressed: bytes) -> bytes:
        try:
            piece = self._stream.decompress(compressed, _INFLATED_PIECE)
        except zlib.error as error:
            raise Refusal(400, f"the body cannot be decompressed: {error}") from None
        if self._stream.unused_data:
            raise Refusal(400, "the body goes on after its compressed stream")
        return piece
