"""Runs the application on uvicorn, with uvloop where that exists, until a signal drains it."""

import asyncio
import contextlib
import math
import signal
import socket
from typing import Any

import uvicorn
from starlette.applications import Starlette

from ...errors import InputError
from ...platform.processes import allow_quick_restart
from .exchange import LAST_WORD_SECONDS

KEEP_ALIVE_SECONDS = 75
"""Longer than clients and proxies keep an idle connection, or a request could meet its closing."""


def bind(host: str, port: int) -> socket.socket:
    """Before the models load, so that a port in use is reported at once. It does not listen yet."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        allow_quick_restart(listener)
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise InputError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    return listener


class Server(uvicorn.Server):
    """uvicorn would end late requests with a 500. The application ends them first, with a 503."""

    def __init__(self, app: Starlette, grace: float, access_log: bool = False) -> None:
        config = uvicorn.Config(
            app,
            ws="none",
            proxy_headers=access_log,  # Only the log shows a client's address.
            lifespan="off",
            log_level="info" if access_log else "warning",
            access_log=access_log,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=math.ceil(grace + LAST_WORD_SECONDS),
        )
        super().__init__(config)
        self._service, self._grace = app.state.service, grace
        self._connecting: set[asyncio.Task[None]] = set()

    def listen(self, listener: socket.socket) -> str:
        """From now on clients may connect, and SIGTERM drains. Gives the URL."""
        # uvicorn raises the signal again once it has drained, which must not kill the process.
        signal.signal(signal.SIGTERM, self.handle_exit)
        listener.listen(self.config.backlog)
        host, port = listener.getsockname()[:2]
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        (listener,) = sockets or []
        self._listener = listener.dup()
        self._listener.setblocking(False)
        asyncio.get_running_loop().add_reader(self._listener, self._accept_the_rest)

    def _accept_the_rest(self) -> None:
        """uvloop accepts one connection in each turn of the loop, and under load a turn is long.

        New clients would wait in the backlog until they timed out, and never get their 503.
        """
        with contextlib.suppress(OSError):
            for _ in range(self.config.backlog):
                task = asyncio.create_task(self._connect(self._listener.accept()[0]))
                self._connecting.add(task)
                task.add_done_callback(self._connecting.discard)

    async def _connect(self, connection: socket.socket) -> None:
        protocol: Any = self.config.http_protocol_class
        with contextlib.suppress(OSError):  # The client has left already.
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: protocol(self.config, self.server_state, self.lifespan.state), connection
            )

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().remove_reader(self._listener)
        self._listener.close()
        await asyncio.gather(*self._connecting)
        self._service.drain(self._grace)
        await super().shutdown(sockets)
