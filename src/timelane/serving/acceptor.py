"""Accepts connections, up to a limit, and keeps their time.

uvloop would accept one in each turn of the loop, and under load a turn is long, so new clients
would wait in the backlog until they timed out. Nor does it bound how many are open.
"""

import asyncio
import contextlib
import math
import socket
import time
from collections.abc import Callable

from .connection import MAX_HEAD_BYTES, Connection, ConnectionSettings, raw_refusal
from .refusals import Refusal

ACCEPTS_IN_A_TURN = 64
RETRY_SECONDS = 0.1
"""The rest that accepting takes when the process has run out of file descriptors."""
CHECK_SECONDS = 0.1
"""How often each connection's time limits are checked."""
CHECKS_IN_A_TURN = 256


class Acceptor:
    """`on_lost` is called whenever a connection has ended."""

    def __init__(
        self,
        listener: socket.socket,
        settings: ConnectionSettings,
        limit: int,
        on_lost: Callable[[], None],
    ) -> None:
        self._listener, self._settings = listener, settings
        self._limit, self._on_lost = limit, on_lost
        self.connections: set[Connection] = set()
        self._connecting: set[asyncio.Task[None]] = set()
        self._closing_time = math.inf
        self._loop = asyncio.get_running_loop()
        listener.setblocking(False)
        self._accepting = asyncio.create_task(self._accept())
        self._checking = asyncio.create_task(self._check_times())

    async def stop_listening(self, seconds_left: float) -> None:
        """Connections that are still open after `seconds_left` are reset."""
        self._closing_time = time.monotonic() + seconds_left
        self._accepting.cancel()
        await asyncio.wait([self._accepting, *self._connecting])
        self._listener.close()

    def close(self) -> None:
        self._accepting.cancel()
        self._checking.cancel()
        for connection in list(self.connections):
            connection.abort()

    async def _accept(self) -> None:
        while True:
            try:
                self._admit((await self._loop.sock_accept(self._listener))[0])
                for _ in range(ACCEPTS_IN_A_TURN):
                    self._admit(self._listener.accept()[0])
            except (BlockingIOError, ConnectionAbortedError):
                pass
            except OSError:
                await asyncio.sleep(RETRY_SECONDS)
            await asyncio.sleep(0)  # `sock_accept` does not yield while clients are waiting.

    def _admit(self, accepted: socket.socket) -> None:
        if len(self.connections) < self._limit:
            self.connections.add(connection := Connection(self._settings, self._forget))
            self._connecting.add(task := asyncio.create_task(self._connect(accepted, connection)))
            task.add_done_callback(self._connecting.discard)
        else:
            self._turn_away(accepted)

    async def _connect(self, accepted: socket.socket, connection: Connection) -> None:
        try:
            # asyncio turns Nagle's algorithm off only on sockets that were made as IPPROTO_TCP.
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self._loop.connect_accepted_socket(lambda: connection, accepted)
        except OSError:  # The client has left already.
            accepted.close()
            self._forget(connection)

    def _forget(self, connection: Connection) -> None:
        self.connections.discard(connection)
        self._on_lost()

    def _turn_away(self, accepted: socket.socket) -> None:
        """It waits for nothing, so it goes by as much of the request as has arrived."""
        refusal = Refusal(503, f"the server is at its limit of {self._limit} connections")
        with accepted, contextlib.suppress(OSError):
            accepted.setblocking(False)
            request = b""
            with contextlib.suppress(BlockingIOError):
                request = accepted.recv(MAX_HEAD_BYTES)
            accepted.send(raw_refusal(refusal, request))

    async def _check_times(self) -> None:
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            now, is_crowded = time.monotonic(), len(self.connections) >= self._limit
            for count, connection in enumerate(list(self.connections), 1):
                if now > self._closing_time:
                    connection.abort()
                else:
                    connection.check_time(now, is_crowded)
                if count % CHECKS_IN_A_TURN == 0:
                    await asyncio.sleep(0)
