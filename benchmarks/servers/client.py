"""Starts servers, and sends them requests. The client shares their cores, so it does little."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import deque
from pathlib import Path

import numpy as np
import psutil

from ..speed.encoders import download

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
TIMELANE = [Path(sys.executable).with_name("timelane"), "serve", f"minilm=hf:{REPOSITORY}"]
MAX_IDLE_SECONDS = 4
"""Less than any of the servers keeps an idle connection, or a request could meet its closing."""
NO_TELEMETRY = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"}


def queries(count):
    """Texts of 4 to 64 tokens, with a median of 12."""
    vocabulary = json.loads(Path(download("tokenizer.json")).read_text())["model"]["vocab"]
    words = [word for word in vocabulary if word.isascii() and word.isalpha()]
    random = np.random.default_rng(0)
    lengths = np.clip(np.rint(random.lognormal(np.log(12), 0.6, count)), 4, 64).astype(int)
    return [" ".join(words[n] for n in random.integers(len(words), size=k - 2)) for k in lengths]


def post(path, body, *headers):
    data = body if isinstance(body, bytes) else json.dumps(body, ensure_ascii=False).encode()
    lines = [f"POST {path} HTTP/1.1", "Host: localhost", "Content-Type: application/json", *headers]
    return "\r\n".join([*lines, f"Content-Length: {len(data)}", "", ""]).encode() + data


def embedding_request(text, path="/v1/embeddings"):
    """In base64, as OpenAI's client asks by default."""
    return post(path, {"model": "minilm", "input": text, "encoding_format": "base64"})


class Client:
    """Keeps its connections open. A response must have a Content-Length."""

    def __init__(self, port):
        self.port, self._idle = port, deque()

    async def connect(self):
        return await asyncio.open_connection("127.0.0.1", self.port)

    async def send(self, request):
        """The status and the body."""
        while self._idle and time.monotonic() - self._idle[0][2] > MAX_IDLE_SECONDS:
            self._idle.popleft()[1].close()
        reader, writer = self._idle.pop()[:2] if self._idle else await self.connect()
        writer.write(request)
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        body = await reader.readexactly(int(head.partition(b"\ncontent-length:")[2].split()[0]))
        if b"connection: close" in head:
            writer.close()
        else:
            self._idle.append((reader, writer, time.monotonic()))
        return int(head[9:12]), body

    def close(self):
        while self._idle:
            self._idle.pop()[1].close()


class Server(Client):
    """A command that takes --port, with its child processes."""

    def __init__(self, command, folder=None):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            super().__init__(probe.getsockname()[1])
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = psutil.Popen(
            [*map(str, command), "--port", str(self.port)],
            cwd=folder,
            env=os.environ | NO_TELEMETRY,
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )

    async def ready(self):
        while self._process.poll() is None:
            with contextlib.suppress(ConnectionError):
                if (await self.send(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"))[0] == 200:
                    return
            await asyncio.sleep(0.2)
        raise RuntimeError(f"{self._process.args} ended:\n{self.log()}")

    def resident_mib(self):
        return self._process.memory_info().rss / 2**20

    def log(self):
        self._log.seek(0)
        return self._log.read()

    def send_signal(self, number):
        for process in (*self._process.children(recursive=True), self._process):
            process.send_signal(number)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()
        with contextlib.suppress(psutil.NoSuchProcess):
            self.send_signal(signal.SIGKILL)
        self._process.wait()
        self._log.close()
