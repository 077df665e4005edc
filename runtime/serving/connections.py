"""Accepts connections, up to a limit.

uvloop would accept one in each turn of the loop, and under load a turn is long, so new clients
would wait in the backlog until they timed out. Nor does it bound how many are open.
"""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Sized

from . import kserve, openai
from .exchange import to_json
from .refusals import Refusal

BACKLOG = 2048
RETRY_SECONDS = 0.1
"""The rest that accepting takes when the process has run out of file descriptors."""


class Acceptor:
    """`connected` holds the protocols whose connections are open."""

    def __init__(
        self,
        listener: socket.socket,
        protocol: Callable[[], asyncio.Protocol],
        connected: Sized,
        limit: int,
    ) -> None:
        self._listener, self._protocol = listener, protocol
        self._connected, self._limit = connected, limit
        self._connecting: set[asyncio.Task[None]] = set()
        self._loop = asyncio.get_running_loop()
        listener.setblocking(False)
        self._accepting = asyncio.create_task(self._accept())

    async def aclose(self) -> None:
        self._accepting.cancel()
        await asyncio.wait([self._accepting, *self._connecting])
        self._listener.close()

    async def _accept(self) -> None:
        while True:
            try:
                self._admit((await self._loop.sock_accept(self._listener))[0])
                for _ in range(BACKLOG):
                    self._admit(self._listener.accept()[0])
            except (BlockingIOError, ConnectionAbortedError):
                pass
            except OSError:
                await asyncio.sleep(RETRY_SECONDS)
            await asyncio.sleep(0)  # `sock_accept` does not yield while clients are waiting.

    def _admit(self, connection: socket.socket) -> None:
        if len(self._connected) + len(self._connecting) < self._limit:
            self._connecting.add(task := asyncio.create_task(self._connect(connection)))
            task.add_done_callback(self._connecting.discard)
        else:
            self._turn_away(connection)

    async def _connect(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError):  # The client has left already.
            await self._loop.connect_accepted_socket(self._protocol, connection)

    def _turn_away(self, connection: socket.socket) -> None:
        """It waits for nothing, so it goes by as much of the request as has arrived."""
        refusal = Refusal(503, f"the server is at its limit of {self._limit} connections")
        with connection, contextlib.suppress(OSError):
            connection.setblocking(False)
            request = b""
            with contextlib.suppress(BlockingIOError):
                request = connection.recv(1 << 16)
            protocol = kserve if request.startswith((b"GET /v2", b"POST /v2")) else openai
            body = to_json(protocol.describe(refusal))
            connection.send(
                b"HTTP/1.1 503 Service Unavailable\r\nRetry-After: 1\r\nConnection: close\r\n"
                b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%s"
                % (len(body), body)
            )
