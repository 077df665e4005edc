"""Real servers on loopback: on the test's own loop, or as the command."""

import asyncio
import contextlib
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import httpx

import timelane as tl
from timelane.serving import Limits, create_app
from timelane.serving.server import Server, listen, url_of

from .waiting import until


@contextlib.asynccontextmanager
async def serving(
    models,
    device=None,
    api_key=None,
    grace=0,
    max_connections=200,
    truncate=False,
    token_ids=False,
    **limits,
):
    options = {"api_key": api_key, "truncate": truncate, "token_ids": token_ids}
    app = create_app(models, device=device, limits=Limits(**limits), **options)
    with listen("127.0.0.1", 0) as listener:
        server, port = Server(app, listener, grace, max_connections), listener.getsockname()[1]
        url, running = url_of(listener), asyncio.create_task(server.serve())
        try:
            async with httpx.AsyncClient(base_url=url, timeout=100, trust_env=False) as client:
                await until(lambda: hasattr(server, "acceptor") or running.done())
                yield SimpleNamespace(
                    url=url, port=port, client=client, server=server, service=app.state.service
                )
        finally:
            server.stop()
            await running


@contextlib.contextmanager
def serve_command(*arguments):
    """The process and its URL."""
    command = [Path(sys.executable).with_name("timelane"), "serve", *arguments, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as child:
        try:
            said = ""
            while not (found := re.search(r"Serving on (\S+)", said)):
                line = child.stderr.readline()
                assert line, said
                said += line
            yield child, found[1]
        finally:
            child.kill()


class Held:
    """A model whose calls stay in flight until `gate` is signalled."""

    def __init__(self, device):
        self.gate, self.entered, self.cancelled = tl.Semaphore(), 0, 0
        spec = tl.Spec(())
        self.module = tl.compile(
            lambda x: tl.host_call(self._hold, x, result=spec), spec, device=device
        )

    async def _hold(self, x):
        self.entered += 1
        try:
            await self.gate.wait(1)
        except asyncio.CancelledError:
            self.cancelled += 1
            raise
        return x
