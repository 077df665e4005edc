"""One request from start to end: its key, body, time limit, cancellation, errors and metrics."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import anyio
from starlette.types import Message, Receive, Scope, Send

from .bodies import read_body
from .deadlines import Deadlines
from .json_reader import PIECE_BYTES, LongJsonReader, read_short_json
from .logs import log_request
from .pacing import pace
from .refusals import CLIENT_LEFT, Refusal, client_left, refusal_for
from .replies import Reply, json_reply, to_json
from .service import Served, Service
from .validation import Schema, validate_in_pieces

S = TypeVar("S", bound=Schema)

LAST_WORD_SECONDS = 0.5
"""For sending an error, since a client that reads nothing would block that for ever."""
UNWATCHED_SECONDS = 0.01
"""A request that ends sooner is spared the task that watches for its client to leave."""
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold the events back.
]


class Exchange:
    """What a handler is given. It holds its share of each quota until its response is sent."""

    def __init__(self, service: Service, scope: Scope, receive: Receive, send: Send) -> None:
        self.service, self._receive, self._asgi_send = service, receive, send
        self.path_parameters: dict[str, str] = scope["path_params"]
        self.headers: dict[bytes, bytes] = dict(reversed(list(scope["headers"])))
        """By their names in lower case. Of several with one name, it has the first."""
        self.held, self.deadlines = contextlib.ExitStack(), Deadlines()
        self.body, self.model_name = bytearray(), ""
        self.started, self.tokens = time.perf_counter(), {"prompt": 0, "completion": 0}
        self.is_streaming = self.is_answered = False
        self._watching: asyncio.TimerHandle | asyncio.Task[None] | None = None

    def admit(self, served: Served) -> None:
        self.model_name = served.name
        served.requests.take(1, self.held)

    def count_tokens(self, kind: str, count: int) -> None:
        self.tokens[kind] += count
        self.service.metrics.tokens(self.model_name, kind).inc(count)

    async def receive(self) -> None:
        """Read the body. From then on, the request is cancelled if its client leaves."""
        service = self.service
        self.body = await read_body(
            self._receive, self.headers, service.limits, self.deadlines, service.bodies, self.held
        )
        self._watching = asyncio.get_running_loop().call_later(UNWATCHED_SECONDS, self._watch)
        self.held.callback(self._stop_watching)

    def _watch(self) -> None:
        self._watching = asyncio.create_task(self._watch_client())

    async def _watch_client(self) -> None:
        """An ASGI server does not cancel the handler of a client that leaves, so this does."""
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self.deadlines.set("client", 0, CLIENT_LEFT, str(client_left()))

    def _stop_watching(self) -> None:
        if self._watching is not None:
            self._watching.cancel()
            self._watching = None

    async def parse(self, schema: type[S], length: int | None = None) -> S:
        """The JSON of the body, or of its first `length` bytes.

        One pass of the garbage collector visits the lists and objects of all requests. So those
        that have many take turns, and a handler must let go of them before it next waits.
        """
        limits, length = self.service.limits, len(self.body) if length is None else length
        if length > limits.max_json_bytes:
            raise Refusal(413, f"the JSON is over the limit of {limits.max_json_bytes} bytes")
        await pace(length)
        if length <= PIECE_BYTES:
            return schema.model_validate(read_short_json(self.body, length))
        async with contextlib.AsyncExitStack() as stack:
            take_turn = partial(stack.enter_async_context, self.service.many_objects)
            reader = LongJsonReader(self.body, length, limits, schema.unread, take_turn)
            return await validate_in_pieces(schema, await reader.read())

    def new_reply(self) -> Reply:
        """One that may grow large, and so counts against the limit on all responses."""
        return Reply(self._hold_reply)

    def _hold_reply(self, size: int) -> None:
        quota = self.service.replies
        quota.take(min(size, quota.limit) - quota.share_of(self.held), self.held)

    async def respond(self, reply: Reply) -> None:
        start = {"status": reply.status, "headers": reply.raw_headers()}
        await self._send({"type": "http.response.start", **start})
        self.is_answered = True
        unsent, patience = reply.size, self.service.limits.body_timeout
        for piece in reply.pieces():
            if unsent := unsent - len(piece):
                await pace()
                self.deadlines.set("reader", patience, 408, "the client stopped reading")
            await self._send_body(piece, is_last=not unsent)

    async def send_event(self, data: bytes, is_last: bool = False) -> None:
        """A server-sent event. Until the first, an error can still have a status of its own."""
        if not self.is_streaming:
            self.is_streaming = True
            start = {"status": 200, "headers": _EVENT_HEADERS}
            await self._send({"type": "http.response.start", **start})
        await self._send_body(b"data: %s\n\n" % data, is_last)

    async def _send_body(self, piece: bytes, is_last: bool) -> None:
        if is_last:
            self._stop_watching()  # To the watcher, the end of a response looks like a disconnect.
        await self._send({"type": "http.response.body", "body": piece, "more_body": not is_last})

    async def _send(self, message: Message) -> None:
        try:
            await self._asgi_send(message)
        except OSError:  # That is how it reports a disconnect, from version 2.4 of ASGI.
            raise client_left() from None


def _drop_tracebacks(error: BaseException | None) -> None:
    """Their frames are often in a cycle, and would hold a large body until the next collection."""
    while error is not None:
        error.__traceback__, error = None, error.__context__


Handler = Callable[[Exchange], Awaitable[Reply | None]]
"""It gives None if it has sent events. The one that ends them is then sent for it."""


@dataclass(frozen=True)
class Endpoint:
    """The ASGI application for one route. `label` names it in metrics, if it is counted.

    A public one needs no key, so it takes no body either.
    """

    service: Service
    handler: Handler
    describe: Callable[[Refusal], Any]
    label: str | None = None
    is_public: bool = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(self.service, scope, receive, send)
        refusal = None
        try:
            with exchange.held, exchange.deadlines:
                await self._answer(exchange)
        except Exception as error:
            is_generating = any(each.streams.used for each in self.service.models.values())
            refusal = refusal_for(error, others_hold_memory=is_generating)
            _drop_tracebacks(error)
        if refusal is not None:
            exchange.body = bytearray()
            await self._refuse(exchange, refusal)
        status = 200 if refusal is None else refusal.status
        seconds = time.perf_counter() - exchange.started
        log_request(scope, status, seconds, exchange.model_name, exchange.tokens)
        if self.label is not None:
            self.service.idle_memory.release_soon()
            metrics, labels = self.service.metrics, (exchange.model_name, self.label)
            metrics.requests(*labels, status).inc()
            if refusal is None:
                metrics.seconds(*labels).observe(seconds)

    async def _answer(self, exchange: Exchange) -> None:
        self.service.enter(exchange.deadlines, exchange.held)
        if not self.is_public:
            self.service.authorize(exchange.headers.get(b"authorization", b""))
            await exchange.receive()
        if (reply := await self.handler(exchange)) is None:
            await exchange.send_event(b"[DONE]", is_last=True)
        else:
            await exchange.respond(reply)

    async def _refuse(self, exchange: Exchange, refusal: Refusal) -> None:
        content = self.describe(refusal)
        with anyio.move_on_after(LAST_WORD_SECONDS), contextlib.suppress(Refusal):
            if exchange.is_streaming:
                await exchange.send_event(to_json(content), is_last=True)
            elif not exchange.is_answered:
                await exchange.respond(json_reply(content, refusal.status, refusal.headers))
