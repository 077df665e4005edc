"""Disconnects, overload, time limits, shutdown, keys, metrics, mounting and the command."""

import asyncio
import contextlib
import gc
import json
import logging
import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
from fastapi import FastAPI

import timelane as tl
from helpers.servers import serve_command, serving
from helpers.text_models import SCRIPT, tiny_embedder
from helpers.waiting import at_rest, turns, until
from timelane.cli.main import main
from timelane.serving import create_app, idle_memory, logs
from timelane.serving.exchange import Exchange

pytestmark = pytest.mark.anyio

TENSOR = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [], "data": [1]}]}
ENDLESS = {"prompt": "0", "temperature": 0, "max_tokens": 10**7}
HALF_A_REQUEST = b"POST /v1/embeddings HTTP/1.1\r\nHost: a\r\nContent-Length: 99\r\n\r\n{"


def ask(served, path="/v2/models/held/infer", body=TENSOR):
    return asyncio.create_task(served.client.post(path, json=body))


@contextlib.asynccontextmanager
async def stalled(served, data=HALF_A_REQUEST):
    reader, writer = await asyncio.open_connection("127.0.0.1", served.port)
    with contextlib.closing(writer):
        writer.write(data)
        yield reader


async def test_a_client_that_leaves_cancels_its_call(held, cpu):
    async with serving({"held": held.module}, cpu) as served:
        leaving, staying = ask(served), ask(served)
        await until(lambda: held.entered == 2)
        leaving.cancel()
        await until(lambda: held.cancelled and cpu.stats().pending == 1)
        held.gate.signal(1)
        assert (await staying).status_code == 200
        metrics = (await served.client.get("/metrics")).text
    for status in (200, 499):
        assert (
            f'timelane_requests_total{{model="held",route="infer",status="{status}"}} 1.0'
            in metrics
        )
    assert "timelane_cancellations_total 1.0" in metrics


@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_that_leaves_frees_its_stream(text_models, shared_device, stream):
    text_models["write"].clear_cache()
    async with serving(text_models, max_tokens=10**7, max_streams=2) as served:
        leaving = ask(served, "/v1/completions", ENDLESS | {"stream": stream, "n": 2})
        await until(lambda: shared_device.stats().live_bytes)
        assert (await ask(served, "/v1/completions", {"prompt": "?"})).status_code == 503
        leaving.cancel()
        await until(lambda: not served.service.models["write"].streams.used)
        text_models["write"].clear_cache()
        await at_rest(shared_device)
        assert shared_device.stats().live_bytes == 0
        assert (await ask(served, "/v1/completions", {"prompt": "?"})).status_code == 200


async def test_overload_is_a_503_for_that_model_only(held, text_models):
    async with serving({"held": held.module, **text_models}, max_requests=3) as served:
        admitted = [ask(served) for _ in range(3)]
        await until(lambda: held.entered == 3)
        refused = await ask(served)
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert (await ask(served, "/v1/embeddings", {"input": "a"})).status_code == 200
        held.gate.signal(1)
        assert [(await each).status_code for each in (*admitted, ask(served))] == [200] * 4


async def test_bodies_that_are_on_their_way_share_a_limit(text_models):
    async with (
        serving(text_models, max_body_bytes=100) as served,
        contextlib.AsyncExitStack() as all,
    ):
        for _ in range(8):
            await all.enter_async_context(stalled(served, HALF_A_REQUEST + b" " * 97))
        await until(lambda: served.service.bodies.used == 8 * 98)
        assert (await ask(served, "/v1/embeddings", {"input": "a" * 20})).status_code == 503
        await all.aclose()
        await until(lambda: served.service.bodies.used == 0)


async def test_a_failed_request_is_freed_without_the_cycle_collector(held, text_models):
    index = {"name": "input_ids", "datatype": "INT64", "shape": [1, 1], "data": [999]}
    async with serving({"held": held.module, **text_models}) as served:
        gc.collect()
        gc.disable()
        try:
            leaving = ask(served)
            await until(lambda: held.entered)
            leaving.cancel()
            await until(lambda: held.cancelled)
            await ask(served, "/v2/models/us/embed/infer", {"inputs": [index]})
            await ask(served, "/v1/embeddings", {"input": "a" * 5000})
            assert not any(type(each) is Exchange for each in gc.get_objects())
        finally:
            gc.enable()


async def test_time_limits(held, text_models):
    models = {"held": held.module, **text_models}
    async with serving(models, body_timeout=0.01) as served, stalled(served) as reader:
        assert (await reader.read()).startswith(b"HTTP/1.1 408")
        impatient = TENSOR | {"parameters": {"timeout": 1000}}
        assert (await ask(served, body=impatient)).status_code == 503
    async with serving(models, timeout=0.05) as served:
        late = await ask(served)
        assert (late.status_code, "0.05 s" in late.text) == (503, True)


async def test_shutdown_lets_requests_finish(held):
    async with serving({"held": held.module}, grace=100) as served:
        asked = ask(served)
        await until(lambda: held.entered)
        served.server.stop()
        await until(lambda: served.service.is_draining)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", served.port))
        held.gate.signal(1)
        assert (await asked).status_code == 200


async def test_what_outlasts_the_grace_period_is_told_so(held, text_models, shared_device):
    async with (
        serving({"held": held.module, **text_models}, grace=0, max_tokens=10**7) as served,
        stalled(served) as reader,
        served.client.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as events,
    ):
        asked = ask(served)
        await until(lambda: held.entered and served.service.bodies.used)
        served.server.stop()
        assert (await asked).status_code == 503
        assert (await reader.read()).startswith(b"HTTP/1.1 503")
        last = (await events.aread()).split(b"data: ")[-1]
        assert "shutting down" in json.loads(last)["error"]["message"]
    text_models["write"].clear_cache()
    assert (held.cancelled, shared_device.stats().live_bytes) == (1, 0)


async def test_a_key_guards_all_but_health(text_models):
    async with serving(text_models, api_key="sésame") as served:
        for path in ("/v1/models", "/v2", "/v2/models/rank", "/metrics"):
            for given, status in (("", 401), ("Bearer s", 401), ("bearer sésame", 200)):
                answer = await served.client.get(path, headers={"Authorization": given.encode()})
                assert answer.status_code == status
        for path in ("/health", "/v2/health/live", "/v2/health/ready"):
            assert (await served.client.get(path)).status_code == 200


async def test_a_client_cannot_add_series_to_the_metrics(text_models):
    async with serving({'a "b"': text_models["us/embed"]}) as served:
        for model in ('a "b"', "made up"):
            await ask(served, "/v1/embeddings", {"model": model, "input": "abc"})
        metrics = (await served.client.get("/metrics")).text
    assert 'timelane_tokens_total{kind="prompt",model="a \\"b\\""} 5.0' in metrics
    assert "made up" not in metrics


def test_it_mounts_in_another_application(tmp_path, text_models):
    outer = FastAPI()
    outer.middleware("http")(lambda request, call_next: call_next(request))
    outer.mount(
        "/ml", create_app({"embed": tiny_embedder(tmp_path), "write": text_models["write"]})
    )

    async def use():
        transport = httpx.ASGITransport(outer)
        async with httpx.AsyncClient(transport=transport, base_url="http://test/ml") as client:
            assert (await client.post("/v1/embeddings", json={"input": "a"})).json()[
                "model"
            ] == "embed"
            answer = await client.post("/v1/completions", json={"prompt": "?", "top_p": 0})
            assert answer.json()["choices"][0]["text"] == SCRIPT
            events = await client.post("/v1/completions", json={"prompt": "?", "stream": True})
            assert events.text.endswith("data: [DONE]\n\n")
            assert "message" in (await client.get("/v1/nothing")).json()["error"]

    asyncio.run(use())


@pytest.mark.posix
def test_sigterm_ends_the_command_though_a_client_has_stalled(tmp_path):
    tl.compile(lambda x: np.negative(x), tl.Spec(())).save(tmp_path / "negate.tlm")
    with serve_command(tmp_path / "negate.tlm", "--grace", "0.1") as (child, url):
        assert url.startswith("http://127.0.0.1:")
        with socket.create_connection(("127.0.0.1", httpx.URL(url).port)) as stalling:
            stalling.sendall(HALF_A_REQUEST)
            answer = httpx.post(f"{url}/v2/models/negate/infer", json=TENSOR, trust_env=False)
            assert answer.json()["outputs"][0]["data"] == [-1]
            child.send_signal(signal.SIGTERM)
            assert (child.wait(60), child.stderr.read()) == (0, "")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("owner/name", "for the hub, write hf:owner/name"),
        ("a=. a=.", "two models are named 'a'"),
        ("=.", "cannot name a model"),
        ("a=. b=. --file x.onnx", "write NAME=x.onnx"),
        (". --file x.onnx --port 0", "has no file x.onnx"),
        (". --port 0", "optimum-cli export onnx"),
        (". --port {taken}", "cannot listen on 127.0.0.1"),
        (". --timeout nan", "timeout must be more than 0"),
        (". --api-key=", "cannot be empty"),
    ],
)
def test_the_command_explains_mistakes(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", *arguments.format(taken=taken.getsockname()[1]).split()]) in (1, 2)
    assert re.search(message, capsys.readouterr().err)


def test_the_command_names_the_extra_that_it_needs(monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "timelane.serving.server")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert main(["serve", "."]) == 1
    assert "timelane[serve]" in capsys.readouterr().err


async def test_a_burst_of_connections_is_accepted_in_a_few_turns_of_the_loop(text_models):
    async with serving(text_models) as served:
        with contextlib.ExitStack() as sockets:
            for _ in range(100):
                sockets.enter_context(socket.create_connection(("127.0.0.1", served.port)))
            await turns(20)
            assert len(served.server.acceptor.connections) == 100


async def test_a_connection_past_the_limit_gets_a_503(text_models):
    async with serving(text_models, max_connections=1) as served:
        async with stalled(served):
            await until(lambda: served.service.bodies.used)
            refused = await ask(served, "/v1/embeddings", {"input": "a"})
            assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
            assert "limit of 1 connections" in refused.json()["error"]["message"]
        await until(lambda: not served.server.acceptor.connections)
        assert (await ask(served, "/v1/embeddings", {"input": "a"})).status_code == 200


async def test_idle_memory_goes_back_after_a_burst(cpu, monkeypatch):
    monkeypatch.setattr(idle_memory, "DELAY_SECONDS", 0)
    monkeypatch.setattr(idle_memory, "KEPT_BYTES", 0)
    module = tl.compile(lambda x: (x[:, None] * x).cumsum(0)[-1], tl.Spec("n"), device=cpu)
    module(np.ones(1000, "float32"))
    assert cpu.stats().idle_bytes
    async with serving({"square": module}, cpu) as served:
        tensor = TENSOR["inputs"][0] | {"shape": [1000], "data": [1] * 1000}
        assert (await ask(served, "/v2/models/square/infer", {"inputs": [tensor]})).is_success
        await until(lambda: not cpu.stats().idle_bytes)


GATED_COMMAND = """
import sys
from timelane.cli.main import main
from timelane.serving import app

def load_model(*arguments, load=app.load_model):
    input()
    return load(*arguments)

app.load_model = load_model
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.parametrize(
    "ending", ["loads", "fails", pytest.param("terminated", marks=pytest.mark.posix)]
)
def test_the_command_is_live_but_not_ready_while_it_loads(tmp_path, ending):
    tl.compile(lambda x: np.negative(x), tl.Spec(())).save(path := tmp_path / "negate.tlm")
    command = [sys.executable, "-c", GATED_COMMAND, "serve", path, "--port", "0"]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as child, contextlib.ExitStack() as stack:
        stack.callback(child.kill)
        url = f"http://127.0.0.1:{re.search(r'port ([0-9]+)', child.stderr.readline())[1]}"
        client = stack.enter_context(httpx.Client(base_url=url, timeout=100, trust_env=False))
        assert client.get("/v2/health/live").status_code == 200
        for route in ("/health", "/v2/health/ready", "/v1/models", "/v2/models/negate/ready"):
            assert client.get(route).status_code == 503
        assert client.post("/v1/embeddings", json={"input": "a"}).status_code == 503
        assert client.post("/v2/models/negate/infer", json=TENSOR).status_code == 503

        if ending == "terminated":
            child.terminate()
            assert (child.wait(60), child.stderr.read()) == (0, "")
        elif ending == "fails":
            path.write_bytes(b"damaged")
            assert re.fullmatch("timelane: error: .*negate.tlm.*\n", child.communicate("\n")[1])
            assert child.returncode == 1
        else:
            print(file=child.stdin, flush=True)
            assert any("Serving on" in line for line in child.stderr)
            assert client.get("/health").status_code == 200
            assert client.post("/v2/models/negate/infer", json=TENSOR).status_code == 200


def test_a_log_that_nobody_reads_blocks_nobody(monkeypatch):
    monkeypatch.setattr(logs, "MAX_WAITING_LINES", 10)
    reading, writing = os.pipe()
    handler = logs.BackgroundHandler(writing)
    for _ in range(1000):
        handler.handle(logging.makeLogRecord({"msg": "a" * 10_000}))
    with open(reading) as pipe, ThreadPoolExecutor(1) as thread:
        closing, written, missing = thread.submit(handler.close), 0, 0
        while written + missing < 1000:
            if found := re.search("([0-9]+) lines are missing", pipe.readline()):
                missing += int(found[1])
            else:
                written += 1
        closing.result()
    os.close(writing)
    assert written + missing == 1000 and missing > 900
