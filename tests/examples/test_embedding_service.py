import asyncio
import contextlib
import re
import signal
import socket
import subprocess
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
import uvicorn
from embedding_service import MAX_BODY_BYTES, MAX_TEXTS, make_app
from encoder import TOKENS, Encoder, built_in

import timelane as tl
from support.examples import command
from support.waiting import until

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio", {"use_uvloop": True}


def client_of(port):
    return httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=100, trust_env=False)


@contextlib.asynccontextmanager
async def serving(timeout=100):
    """The service, on a model whose calls stay in flight until `gate` is signalled."""
    device, gate, cancelled = tl.Device("reference", max_pending=4), tl.Semaphore(), []
    plain, entered = built_in(device), []

    async def hold(ids):
        entered.append(ids)
        try:
            await gate.wait(1)
        except asyncio.CancelledError:
            cancelled.append(ids)
            raise
        return ids

    def embed(ids, mask):
        return plain.module(tl.host_call(hold, ids, result=TOKENS), mask)

    held = Encoder("held", plain.tokenize, tl.compile(embed, TOKENS, TOKENS, device=device))
    server = uvicorn.Server(uvicorn.Config(make_app(held, device, timeout), log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        running = asyncio.create_task(server.serve([listener]))
        async with client_of(listener.getsockname()[1]) as client:

            def ask(*texts):
                return asyncio.create_task(client.post("/embed", json={"texts": texts}))

            try:
                yield SimpleNamespace(**locals())
            finally:
                server.should_exit = True
                if not gate.value:
                    gate.signal(1)
                await running


async def test_a_client_that_disconnects_cancels_its_work():
    async with serving() as service:
        leaving, staying = service.ask("one"), service.ask("two")
        await until(lambda: len(service.entered) == 2)
        leaving.cancel()
        await until(lambda: service.cancelled)
        assert service.device.stats().pending == 1
        service.gate.signal(1)
        assert (await staying).status_code == 200
        metrics = (await service.client.get("/metrics")).text
        assert re.search(r"^timelane_cancellations_total\S* 1.0$", metrics, re.MULTILINE)


async def test_overload_is_a_503_with_retry_after():
    async with serving() as service:
        admitted = [service.ask("text") for _ in range(4)]
        await until(lambda: service.device.stats().pending == 4)
        refused = await service.ask("one more")
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        service.gate.signal(1)
        assert [(await each).status_code for each in admitted] == [200] * 4
        assert (await service.ask("one more")).status_code == 200


async def test_a_request_that_takes_too_long_is_a_503():
    async with serving(timeout=0.01) as service:
        assert (await service.ask("text")).status_code == 503


async def test_bad_input_is_a_4xx():
    bodies = [b"", b"{", b"\xff", b"[]", b"[" * 100_000, b'{"text": "a"}', b'{"texts": "a"}']
    bodies += [b'{"texts": [%s]}' % each for each in (b"", b"1", b"NaN", b'""', b'"\\ud800"')]
    bodies += [b'{"texts": ["a"], "\\ud800": 1}', b'{"texts": [%s"a"]}' % (b'"a",' * MAX_TEXTS)]
    async with serving() as service:

        async def status(body):
            headers = {"content-type": "application/json"}
            return (await service.client.post("/embed", content=body, headers=headers)).status_code

        for body in bodies:
            assert await status(body) in (400, 422), body[:50]
        assert await status(b" " * (MAX_BODY_BYTES + 1)) == 413
        assert service.device.stats().submissions == 0


async def test_shutdown_drains():
    async with serving() as service:
        asked = [service.ask("text", "a long text " * 500) for _ in range(3)]
        await until(lambda: len(service.entered) == 3)
        service.server.should_exit = True
        await until(lambda: not service.server.servers[0].is_serving())
        service.gate.signal(1)
        assert [len((await each).json()["vectors"]) for each in asked] == [2] * 3
        await service.running
        with pytest.raises(tl.DeviceClosed):
            service.device.queue().execute()


@pytest.mark.timeout(300)
async def test_the_script_serves_minilm_until_it_is_told_to_stop(minilm_path):
    texts = ["The bread was stale", "Rates rose again", "My loaf was dry and old"]
    start = command("embedding_service.py", "--port", 0)
    with subprocess.Popen(start, stderr=subprocess.PIPE, text=True) as child:
        try:
            found = (re.search(r"http://127.0.0.1:(\d+)", line) for line in child.stderr)
            async with client_of(next(filter(None, found))[1]) as client:
                asked = (client.post("/embed", json={"texts": [text]}) for text in texts * 10)
                vectors = np.array([r.json()["vectors"][0] for r in await asyncio.gather(*asked)])
                assert (await client.get("/health")).json()["pending"] == 0
        finally:
            child.send_signal(signal.SIGTERM)
        assert "Application shutdown complete" in child.stderr.read()
    bread, rates, loaf = vectors[:3]
    assert bread @ loaf > 0.5 > 0.3 > bread @ rates
    np.testing.assert_array_equal(vectors, np.tile(vectors[:3], (10, 1)))
