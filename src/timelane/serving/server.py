"""Runs the application on uvicorn, with uvloop where that exists, until a signal drains it."""

import asyncio
import concurrent.futures
import contextlib
import math
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import NoReturn

import anyio
import uvicorn
from starlette.applications import Starlette

from .. import InputError
from ..support.internals.uvicorn_http import HookedServer, Http
from ..support.platform.processes import allow_quick_restart
from .acceptor import Acceptor
from .connection import ConnectionSettings
from .exchange import LAST_WORD_SECONDS
from .logs import logging_in_background
from .pacing import Pacer
from .service import Service

KEEP_ALIVE_SECONDS = 75
"""Longer than clients and proxies keep an idle connection, or a request could meet its closing."""
BACKLOG = 2048
SIGNAL_SECONDS = 0.2
"""How often the main thread wakes, since not every system ends a wait for a signal."""
_NEVER = 10**6


def listen(host: str, port: int) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        allow_quick_restart(listener)
        listener.bind((host, port))
        listener.listen(BACKLOG)
    except OSError as error:
        listener.close()
        raise InputError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server:
    """uvicorn would end late requests with a 500. The application ends them first, with a 503."""

    acceptor: Acceptor

    def __init__(
        self,
        app: Starlette,
        listener: socket.socket,
        grace: float,
        max_connections: int,
        access_log: bool = False,
    ) -> None:
        self._service: Service = app.state.service
        self._listener, self._max_connections = listener, max_connections
        self._grace, self._access_log = grace, access_log
        config = uvicorn.Config(
            app,
            http="httptools",
            ws="none",
            proxy_headers=access_log,  # Only the log shows a client's address.
            lifespan="off",
            log_config=None,
            log_level="warning",
            access_log=False,
            timeout_keep_alive=_NEVER,  # Each `Connection` keeps its own time.
            timeout_graceful_shutdown=math.ceil(grace + LAST_WORD_SECONDS) + 1,
        )
        self._uvicorn = HookedServer(config, self._start_accepting, self._drain)
        self._started: concurrent.futures.Future[None] = concurrent.futures.Future()

    async def serve(self) -> None:
        """On the running loop, until it has been stopped and has drained."""
        await self._uvicorn.serve()

    def stop(self) -> None:
        self._uvicorn.stop()

    @contextlib.contextmanager
    def in_background(self) -> Iterator[Callable[[], None]]:
        """Serve on another thread while the main one loads models, and drain as the block ends.

        It gives a function to call once they have loaded, which waits for good. SIGTERM ends the
        block with `SystemExit`, and Ctrl-C with `KeyboardInterrupt`.
        """
        with (
            _handling_signals(),
            logging_in_background(self._access_log),
            concurrent.futures.ThreadPoolExecutor(1, "timelane-server") as thread,
        ):
            running = thread.submit(self._run)
            try:
                _wait_for_any(running, self._started)
                yield partial(_wait_for_any, running)
            finally:
                try:
                    self.stop()
                    signal.signal(signal.SIGTERM, signal.SIG_IGN)
                    _wait_for_any(running)
                finally:
                    self._uvicorn.stop(at_once=True)  # After a second Ctrl-C.

    def _run(self) -> None:
        try:
            self._uvicorn.run()
        except ImportError as error:
            raise InputError(f"{error}. Install another release of {error.name}") from error

    def _start_accepting(self) -> None:
        anyio.current_time()  # It imports its backend now, and not in the first request.
        make_http = partial(Http, self._uvicorn)
        settings = ConnectionSettings(make_http, self._service.limits, KEEP_ALIVE_SECONDS, Pacer())
        on_lost = self._service.idle_memory.release_soon
        self.acceptor = Acceptor(self._listener, settings, self._max_connections, on_lost)
        serving = asyncio.current_task()
        assert serving is not None
        serving.add_done_callback(lambda _: self.acceptor.close())
        self._started.set_result(None)

    async def _drain(self) -> None:
        await self.acceptor.stop_listening(self._grace + LAST_WORD_SECONDS)
        self._service.drain(self._grace)


def _wait_for_any(*futures: concurrent.futures.Future[None]) -> None:
    """It raises the error of one that has failed."""
    done: set[concurrent.futures.Future[None]] = set()
    while not done:
        done, _ = concurrent.futures.wait(futures, SIGNAL_SECONDS, "FIRST_COMPLETED")
    done.pop().result()


@contextlib.contextmanager
def _handling_signals() -> Iterator[None]:
    def terminate(*_: object) -> NoReturn:
        sys.exit(0)

    handlers = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: terminate}
    if sys.platform == "win32":
        handlers[signal.SIGBREAK] = terminate
    with contextlib.ExitStack() as stack:
        for number, handler in handlers.items():
            stack.callback(signal.signal, number, signal.signal(number, handler))
        yield
