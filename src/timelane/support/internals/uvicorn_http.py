"""What the server uses of uvicorn beyond its documented settings. `check` says if that holds."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

CHECK_TURNS = 20
"""Of the loop: several times what an answer takes."""


class Observer(Protocol):
    """It is told how far a request has come."""

    def on_body(self) -> None: ...

    def on_request_complete(self) -> None: ...

    def on_response_complete(self) -> None: ...


class Http(HttpToolsProtocol):
    """uvicorn's HTTP/1.1, with an observer. It drops trailers, which uvicorn adds to the headers.

    Of its transport it needs only `write`, `close`, `is_closing`, `get_extra_info`, `pause_reading`
    and `resume_reading`. Its `shutdown` closes the connection after the response under way.
    """

    def __init__(self, server: uvicorn.Server, observer: Observer) -> None:
        super().__init__(server.config, server.server_state, {})
        self._observer, self._is_in_head = observer, True
        self.declared_length = b"0"
        """The Content-Length of the latest request. It is valid if the parser has taken it."""

    def on_message_begin(self) -> None:
        self._is_in_head, self.declared_length = True, b"0"
        super().on_message_begin()

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._is_in_head:
            if name.lower() == b"content-length":
                self.declared_length = value
            HttpToolsProtocol.on_header(self, name, value)  # `super()` would double the cost.

    def on_headers_complete(self) -> None:
        self._is_in_head = False
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._observer.on_body()

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._observer.on_request_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._observer.on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        # After an error, uvicorn would leave its keep-alive timer holding all of this.
        super().connection_lost(None)


class HookedServer(uvicorn.Server):
    """It accepts nothing itself: its owner makes an `Http` for each connection."""

    def __init__(
        self,
        config: uvicorn.Config,
        on_start: Callable[[], None],
        on_stop: Callable[[], Awaitable[None]],
    ) -> None:
        super().__init__(config)
        self._on_start, self._on_stop = on_start, on_stop

    async def startup(self, sockets: Any = None) -> None:
        await super().startup([])
        await check()
        self._on_start()

    async def shutdown(self, sockets: Any = None) -> None:
        await self._on_stop()
        await super().shutdown()

    def stop(self, at_once: bool = False) -> None:
        """From any thread."""
        self.should_exit = True
        self.force_exit |= at_once


def is_about_a_dropped_response(record: logging.LogRecord) -> bool:
    """uvicorn takes it for our fault when we give up on a client, or are told to stop at once."""
    is_cancelled = asyncio.CancelledError in (record.exc_info or ())
    return is_cancelled or str(record.msg).startswith("ASGI callable returned without")


class _Probe:
    """The observer, the transport and the application of one request."""

    def __init__(self) -> None:
        self.events: list[str] = []

    def __getattr__(self, name: str) -> Callable[..., None]:
        if not name.startswith("on_") and name not in _TRANSPORT:
            raise AttributeError(f"it asks a transport for {name}")
        return lambda *_, **__: self.events.append(name)

    async def answer(self, scope: Any, receive: Any, send: Any) -> None:
        await send({"type": "http.response.start", "status": 204})
        await send({"type": "http.response.body"})


_TRANSPORT = ("write", "close", "is_closing", "get_extra_info", "pause_reading", "resume_reading")


async def check() -> None:
    """Pass a request through `Http`, and raise `ImportError` unless each hook is called."""
    probe: Any = _Probe()
    try:
        config = uvicorn.Config(probe.answer, ws="none", interface="asgi3", log_config=None)
        http = Http(uvicorn.Server(config), probe)
        http.access_log = False
        http.connection_made(probe)
        http.data_received(b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 1\r\n\r\na")
        for _ in range(CHECK_TURNS):
            await asyncio.sleep(0)
        http.shutdown()
        http.connection_lost(None)
        seen = [event for event in probe.events if event.startswith("on_")]
        expected = ["on_body", "on_request_complete", "on_response_complete"]
        if (seen, http.declared_length) != (expected, b"1"):
            raise AttributeError(f"of the hooks {expected}, it calls {seen}")
    except (AttributeError, TypeError) as error:
        message = f"the server cannot run on uvicorn {uvicorn.__version__}: {error}"
        raise ImportError(message, name="uvicorn") from error
