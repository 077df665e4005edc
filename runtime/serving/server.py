"""Runs the application on uvicorn, with uvloop where that exists, until a signal drains it."""

import math
import signal
import socket
from functools import partial
from typing import Any

import uvicorn
from starlette.applications import Starlette

from ...errors import InputError
from ...platform.processes import allow_quick_restart
from .connections import BACKLOG, Acceptor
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

    def __init__(
        self, app: Starlette, grace: float, max_connections: int, access_log: bool = False
    ) -> None:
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
        self._max_connections = max_connections

    def listen(self, listener: socket.socket) -> str:
        """From now on clients may connect, and SIGTERM drains. Gives the URL."""
        # uvicorn raises the signal again once it has drained, which must not kill the process.
        signal.signal(signal.SIGTERM, self.handle_exit)
        listener.listen(BACKLOG)
        host, port = listener.getsockname()[:2]
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        (listener,), state = sockets or [], self.server_state
        kind: Any = self.config.http_protocol_class
        protocol = partial(kind, self.config, state, self.lifespan.state)
        self._acceptor = Acceptor(listener, protocol, state.connections, self._max_connections)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self._acceptor.aclose()
        self._service.drain(self._grace)
        await super().shutdown()
