"""One request from start to end: its key, body, time limit, cancellation, errors and metrics."""

import asyncio
import contextlib
import time
import zlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import anyio
import pydantic_core
from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from .deadlines import Deadlines
from .refusals import CLIENT_LEFT, Refusal, refusal_for
from .service import Served, Service

M = TypeVar("M", bound=BaseModel)

LAST_WORD_SECONDS = 0.5
"""For sending an error, since a client that reads nothing would block that for ever."""
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold the events back.
]
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


def to_json(content: Any) -> bytes:
    return pydantic_core.to_json(content, inf_nan_mode="constants")


def json_response(content: Any, status: int = 200, headers: Any = None) -> Response:
    return Response(to_json(content), status, headers, "application/json")


class Exchange:
    """What a handler is given. It holds its share of each quota until its response is sent."""

    def __init__(self, service: Service, request: Request, send: Send) -> None:
        self.service, self.request, self._send = service, request, send
        self.held, self.deadlines = contextlib.ExitStack(), Deadlines()
        self.body, self.model_name = b"", ""
        self.is_streaming = self.is_answered = False

    def admit(self, served: Served) -> None:
        self.model_name = served.name
        served.requests.take(1, self.held)

    def count_tokens(self, kind: str, count: int) -> None:
        self.service.metrics.tokens.labels(self.model_name, kind).inc(count)

    async def read_body(self) -> None:
        limit, headers = self.service.limits.max_body_bytes, self.request.headers
        too_large = f"the body is over the limit of {limit} bytes"
        if (declared := headers.get("content-length", "")).isdecimal() and float(declared) > limit:
            raise Refusal(413, too_large)
        encoding = headers.get("content-encoding", "identity").lower()
        if encoding not in ("identity", "gzip", "deflate"):
            raise Refusal(415, f"the Content-Encoding {encoding} is not gzip or deflate")
        inflater = None if encoding == "identity" else zlib.decompressobj(_GZIP_OR_ZLIB)
        chunks, size, is_last = [], 0, False
        while not is_last:
            chunk, is_last = await self._next_chunk()
            if inflater is not None:
                chunk = _inflate(inflater, chunk, limit - size + 1, is_last)
            if (size := size + len(chunk)) > limit:
                raise Refusal(413, too_large)
            self.service.bodies.take(len(chunk), self.held)
            chunks.append(chunk)
        self.body = b"".join(chunks)

    async def _next_chunk(self) -> tuple[bytes, bool]:
        seconds = self.service.limits.body_timeout
        self.deadlines.set("body", seconds, 408, f"no more of the body came for {seconds:g} s")
        message = await self.request.receive()
        self.deadlines.clear("body")
        if message["type"] == "http.disconnect":
            raise Refusal(CLIENT_LEFT, "the client left")
        return message.get("body", b""), not message.get("more_body", False)

    async def watch_client(self) -> None:
        """An ASGI server does not cancel the handler of a client that leaves, so this does."""
        while (await self.request.receive())["type"] != "http.disconnect":
            pass
        self.deadlines.set("client", 0, CLIENT_LEFT, "the client left")

    def parse(self, schema: type[M], length: int | None = None) -> M:
        """The JSON of the body, or of its first `length` bytes."""
        limit = self.service.limits.max_json_bytes
        if (len(self.body) if length is None else length) > limit:
            raise Refusal(413, f"the JSON is over the limit of {limit} bytes")
        try:
            content = pydantic_core.from_json(self.body[:length].removeprefix(b"\xef\xbb\xbf"))
        except ValueError as error:
            raise Refusal(400, f"the body is not valid JSON: {error}") from None
        return schema.model_validate(content)

    async def respond(self, response: Response) -> None:
        start = {"status": response.status_code, "headers": response.raw_headers}
        await self._send({"type": "http.response.start", **start})
        self.is_answered = True
        await self._send({"type": "http.response.body", "body": response.body})

    async def send_event(self, data: bytes, is_last: bool = False) -> None:
        """A server-sent event. Until the first, an error can still have a status of its own."""
        if not self.is_streaming:
            self.is_streaming = True
            start = {"status": 200, "headers": _EVENT_HEADERS}
            await self._send({"type": "http.response.start", **start})
        event = {"body": b"data: %s\n\n" % data, "more_body": not is_last}
        await self._send({"type": "http.response.body", **event})


def _inflate(inflater: Any, chunk: bytes, room: int, is_last: bool) -> bytes:
    try:
        inflated: bytes = inflater.decompress(chunk, room)
    except zlib.error as error:
        raise Refusal(400, f"the body cannot be decompressed: {error}") from None
    if inflater.unused_data or (is_last and not inflater.eof and len(inflated) < room):
        raise Refusal(400, "the body is not one whole compressed stream")
    return inflated


def _drop_tracebacks(error: BaseException | None) -> None:
    """Their frames are often in a cycle, and would hold a large body until the next collection."""
    while error is not None:
        error.__traceback__, error = None, error.__context__


Handler = Callable[[Exchange], Awaitable[Response | None]]
"""It gives None if it has sent events. The one that ends them is then sent for it."""


@dataclass(frozen=True)
class Endpoint:
    """The ASGI application for one route. `label` names it in metrics, if it is counted."""

    service: Service
    handler: Handler
    describe: Callable[[Refusal], Any]
    label: str | None = None
    is_public: bool = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(self.service, Request(scope, receive), send)
        started, status = time.perf_counter(), 200
        try:
            with exchange.held, exchange.deadlines:
                await self._answer(exchange)
        except Exception as error:
            status = await self._refuse(exchange, error)
            _drop_tracebacks(error)
        if self.label is not None:
            metrics, labels = self.service.metrics, (exchange.model_name, self.label)
            metrics.requests.labels(*labels, status).inc()
            if status == 200:
                metrics.seconds.labels(*labels).observe(time.perf_counter() - started)

    async def _answer(self, exchange: Exchange) -> None:
        self.service.enter(exchange.deadlines, exchange.held)
        if not self.is_public:
            self.service.authorize(exchange.request.headers.get("authorization", ""))
        await exchange.read_body()
        watching = asyncio.create_task(exchange.watch_client())
        try:
            response = await self.handler(exchange)
        finally:
            watching.cancel()
        if response is None:
            await exchange.send_event(b"[DONE]", is_last=True)
        else:
            await exchange.respond(response)

    async def _refuse(self, exchange: Exchange, error: Exception) -> int:
        if isinstance(error, OSError) and not isinstance(error, TimeoutError):
            return CLIENT_LEFT  # That is how `send` says so, from version 2.4 of ASGI.
        is_generating = any(each.streams.used for each in self.service.models.values())
        refusal = refusal_for(error, others_hold_memory=is_generating)
        content = self.describe(refusal)
        with anyio.move_on_after(LAST_WORD_SECONDS), contextlib.suppress(OSError):
            if exchange.is_streaming:
                await exchange.send_event(to_json(content), is_last=True)
            elif not exchange.is_answered:
                await exchange.respond(json_response(content, refusal.status, refusal.headers))
        return refusal.status
