"""The command's logs. A thread writes them, since a full pipe would block the event loop."""

import contextlib
import logging
import os
import queue
import threading
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from urllib.parse import quote

from starlette.types import Scope

from ..support.internals.uvicorn_http import is_about_a_dropped_response

MAX_WAITING_LINES = 4096
FLUSH_SECONDS = 1
_STDOUT, _STDERR = 1, 2

_access = logging.getLogger("timelane.access")


def log_request(
    scope: Scope,
    status: int,
    seconds: float = 0,
    model: str = "",
    tokens: Mapping[str, int] | None = None,
) -> None:
    if _access.isEnabledFor(logging.INFO):
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        client = ":".join(map(str, scope.get("client") or "-"))
        request = f"{scope['method']} {quote(scope['path'])} HTTP/{scope['http_version']}"
        counts = "".join(f" {kind}_tokens={count}" for kind, count in (tokens or {}).items())
        details = f"model={quote(model)}{counts}" if model else ""
        line = f'{now} {quote(client, ":")} "{request}" {status} {1000 * seconds:.1f}ms {details}'
        _access.info(line.rstrip())


class BackgroundHandler(logging.Handler):
    """Writes to a file descriptor. If that falls far behind, it says how many lines it left out."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(levelname)s: %(message)s"))
        self._descriptor, self._left_out = descriptor, 0
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write, name="timelane-log", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() >= MAX_WAITING_LINES:
            self._left_out += 1
        else:
            self._report_left_out()
            self._lines.put(self.format(record))

    def close(self) -> None:
        self._report_left_out()
        self._lines.put(None)
        self._writer.join(FLUSH_SECONDS)
        super().close()

    def _report_left_out(self) -> None:
        if self._left_out:
            self._lines.put(f"WARNING: {self._left_out} lines are missing, as the log was not read")
            self._left_out = 0

    def _write(self) -> None:
        # Not through sys.stdout, whose lock a blocked write would hold while Python exits.
        while (line := self._lines.get()) is not None:
            data = f"{line}\n".encode(errors="backslashreplace")
            with contextlib.suppress(OSError):
                while data:
                    data = data[os.write(self._descriptor, data) :]


@contextlib.contextmanager
def logging_in_background(access_log: bool) -> Iterator[None]:
    """Errors go to standard error, and requests to standard output."""
    with contextlib.ExitStack() as stack:

        def attach(descriptor: int, *names: str) -> logging.Handler:
            handler = stack.enter_context(contextlib.closing(BackgroundHandler(descriptor)))
            for logger in map(logging.getLogger, names):
                logger.addHandler(handler)
                stack.callback(logger.removeHandler, handler)
            return handler

        errors = attach(_STDERR, "uvicorn.error", "timelane.serving")
        errors.addFilter(lambda record: not is_about_a_dropped_response(record))
        if access_log:
            attach(_STDOUT, _access.name).setFormatter(logging.Formatter())
            stack.callback(_access.setLevel, _access.level)
            _access.setLevel(logging.INFO)
        yield
