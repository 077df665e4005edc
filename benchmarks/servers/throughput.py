"""python -m benchmarks.servers.throughput [--peers ENVIRONMENT] [--rounds N]

MiniLM embeddings over HTTP with 64 clients, beside FastAPI with a batcher, LitServe and Infinity.
The last two need an environment of their own, which `make bench-server` makes.
"""

import argparse
import asyncio
import base64
import contextlib
import json
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import uvloop

from ..speed.contest import OURS, Result, close_to, closed_loop, hold
from ..speed.encoders import download, fused
from ..speed.machine import CORES
from ..speed.peers import WORK
from .client import TIMELANE, Server, embedding_request, queries
from .fastapi_batcher import SETTINGS

CLIENTS, REQUESTS = 64, 768
TOLERANCES = {"highest": 1e-4, "high": 5e-4}
"""For each element of a vector of length 1."""


def start_servers(peers, precision):
    """Each server, and the route of each of its set-ups. All peers get the optimised model."""
    model = fused(download("onnx/model.onnx"))
    yield Server([*TIMELANE, "--precision", precision]), {OURS: "/v1/embeddings"}
    batchers = {f"FastAPI, {n} x batches of {size}": f"/{n}/{size}" for n, size in SETTINGS}
    yield Server([sys.executable, "-m", "benchmarks.servers.fastapi_batcher"]), batchers
    if peers is None:
        return
    script = Path(__file__).with_name("litserve_api.py")
    litserve = [peers / "bin/python", script, model, download("tokenizer.json"), CORES]
    yield Server(litserve), {"LitServe": "/v1/embeddings"}

    # With optimum 2, Infinity finds a model only in its working folder.
    (folder := WORK / "infinity").mkdir(exist_ok=True)
    shutil.copyfile(model, folder / "model.onnx")
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(download(name), folder / name)
    infinity = [
        peers.absolute() / "bin/infinity_emb",
        "v2",
        "--model-id",
        ".",
        "--engine",
        "optimum",
    ]
    infinity += ["--onnx-disable-optimize", "--batch-size", 8, "--no-model-warmup"]
    infinity += ["--pooling-method", "mean"]
    infinity += ["--served-model-name", "minilm", "--host", "127.0.0.1", "--log-level", "warning"]
    yield Server(infinity, folder), {"Infinity": "/embeddings"}


def contender(server, path, texts):
    """A server is stopped between its turns, since some poll while they are idle."""
    requests = [embedding_request(text, path) for text in texts]

    async def turn():
        server.send_signal(signal.SIGCONT)
        await asyncio.gather(*map(server.send, requests[:CLIENTS]))
        outcome = await closed_loop(server.send, requests, CLIENTS)()
        server.close()
        server.send_signal(signal.SIGSTOP)
        outcome.answers = [vector_of(*answer) for answer in outcome.answers]
        return outcome

    return turn


def vector_of(status, body):
    assert status == 200, body
    return np.frombuffer(base64.b64decode(json.loads(body)["data"][0]["embedding"]), "float32")


async def race(peers, precision, rounds):
    texts, contenders = queries(REQUESTS), {}
    with contextlib.ExitStack() as servers:
        started = [
            (servers.enter_context(s), routes) for s, routes in start_servers(peers, precision)
        ]
        for server, routes in started:
            await server.ready()
            server.close()
            server.send_signal(signal.SIGSTOP)
            contenders |= {name: contender(server, path, texts) for name, path in routes.items()}
        result = Result(f"MiniLM over HTTP, {CLIENTS} clients", 1.5, "requests", REQUESTS, {})
        await hold(result, contenders, close_to(TOLERANCES[precision]), rounds, warm=True)
    for name in result.turns:
        rate, p99 = REQUESTS / result.median(name), 1000 * result.median(name, "latency")
        print(f"{name}: {rate:.0f} requests a second ±{result.spread(name):.0%}, p99 {p99:.0f} ms")
    print(f"{result.ratio:.2f}x the throughput of {result.best_peer}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[2])
    parser.add_argument("--peers", type=Path, help="a virtual environment with those two")
    parser.add_argument("--precision", choices=TOLERANCES, default="highest", help="Timelane's")
    parser.add_argument("--rounds", type=int, default=7, help="turns for each finalist")
    options = parser.parse_args()
    uvloop.run(race(options.peers, options.precision, max(options.rounds, 2)))


if __name__ == "__main__":
    main()
