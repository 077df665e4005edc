"""Ray Data and Ray Serve on a cluster of two nodes, both on loopback."""

import ast
import asyncio
import contextlib
import importlib
import inspect
import os
import re
import signal
import socket
from pathlib import Path

import httpx
import numpy as np
import pytest

import timelane as tl
from helpers.text_models import MINILM, TABLE
from timelane.text import Embedder

pytestmark = [pytest.mark.ray, pytest.mark.timeout(600)]

TEXTS = [f"text {number} " + "and some more words " * (number % 7) for number in range(400)]
TOKENS = tl.Spec(("batch", "length"), "int64")
TOTAL = tl.State(np.float32(0))
ROWS = tl.Spec(("rows", "length"), "float32")


@pytest.fixture(scope="module")
def port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def ray(port):
    assert "RAY_ADDRESS" not in os.environ, (
        "these tests kill workers, so they need their own cluster"
    )
    import local_ray  # isort: split

    import ray
    from ray import serve
    from ray.cluster_utils import Cluster

    importlib.import_module("timelane.ray")
    with local_ray.node_environment():
        cluster = Cluster()
        try:
            for _ in range(2):
                cluster.add_node(num_cpus=3, **local_ray.NODE)
            with ray.init(cluster.address):
                assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"] * 2
                where = {"host": "127.0.0.1", "port": port}
                serve.start(proxy_location="HeadOnly", http_options=where)
                yield ray
                serve.shutdown()
        finally:
            cluster.shutdown()


@pytest.fixture
def serve(ray):
    yield ray.serve
    ray.serve.delete("default")


@pytest.fixture(scope="module")
def encoder():
    return tl.compile(lambda ids: tl.asarray(TABLE)[ids].mean(axis=1), TOKENS)


def ids_of(text):
    return np.array([[*text.encode()]])


def embed_alone(encoder, texts):
    return np.concatenate([encoder(ids_of(text)) for text in texts])


def vectors_of(dataset):
    rows = sorted(dataset.take_all(), key=lambda row: row["row"])
    assert [row["text"] for row in rows] == TEXTS
    return np.array([row["vector"] for row in rows], "float32")


def test_a_corpus_through_ray_data_equals_one_process(ray, minilm_path):
    from ray_embed_corpus import embed

    vectors = vectors_of(embed(TEXTS, MINILM, workers=2, cpus=2))
    np.testing.assert_array_equal(vectors, asyncio.run(Embedder(MINILM).embed(TEXTS)))


def test_a_worker_killed_midway_changes_nothing(ray, encoder, tmp_path):
    calls, claim = [], tmp_path / "killed"

    def die_once(ids):
        node = ray.get_runtime_context().get_node_id()
        (tmp_path / f"{node}.{os.getpid()}.worker").touch()
        calls.append(None)
        if len(calls) == 90:
            try:
                claim.touch(exist_ok=False)
            except FileExistsError:
                return ids
            os.kill(os.getpid(), signal.SIGKILL)
        return ids

    def model(ids):
        return {"vector": encoder(tl.host_call(die_once, ids, result=TOKENS))}

    rows = [{"row": n, "text": text, "ids": ids_of(text)[0]} for n, text in enumerate(TEXTS)]
    dataset = ray.data.from_items(rows, override_num_blocks=16)
    pool = {"num_cpus": 2, "compute": ray.data.ActorPoolStrategy(size=2)}
    vectors = vectors_of(tl.ray.map_batches(dataset, tl.compile(model, TOKENS), **pool))
    np.testing.assert_array_equal(vectors, embed_alone(encoder, TEXTS))
    assert claim.exists()
    assert len({path.name.split(".")[0] for path in tmp_path.glob("*.worker")}) == 2


def test_a_saved_module_maps_even_and_ragged_rows(ray, tmp_path):
    functions = {"twice": (lambda x: {"twice": x * 2}, ROWS), "total": (lambda x: x.sum(), ROWS)}
    tl.compile(functions).save(path := tmp_path / "module.tl")
    rows = [{"id": n, "x": np.full(max(n - 3, 2), n, "float32")} for n in range(8)]
    dataset = ray.data.from_items(rows, override_num_blocks=2)
    found = tl.ray.map_batches(dataset, path, function="twice", batch_size=4).take_all()
    assert {row["id"]: list(row["twice"]) for row in found} == {
        row["id"]: list(row["x"] * 2) for row in rows
    }


def add_to_total(x):
    TOTAL.set(TOTAL.get() + x.sum())
    return x + TOTAL.get()


@pytest.mark.parametrize(
    ("function", "column", "message"),
    [
        (np.sum, "x", "one row for each"),
        (np.exp, "y", r"needs the columns \['x'\]"),
        (lambda x: {"x": x}, "x", r"overwrite the columns \['x'\]"),
        (add_to_total, "x", "keeps state from call to call"),
    ],
)
def test_a_module_that_does_not_fit_the_columns_is_refused(ray, function, column, message):
    module = tl.compile(lambda x: function(x), ROWS)
    dataset = ray.data.from_items([{column: np.ones(2, "float32")}])
    # With no CPU, as the workers of a dataset that has failed stay until it is collected.
    with pytest.raises(Exception, match=message):
        tl.ray.map_batches(dataset, module, num_cpus=0).take_all()


def test_a_device_is_sized_to_what_ray_gave(ray):
    task = ray.remote(lambda: tl.ray.replica_device().stats())
    for cpus, lanes in ((0, 1), (0.5, 1), (3, 3)):
        stats = ray.get(task.options(num_cpus=cpus, memory=64 << 20).remote())
        assert (stats.lanes, stats.memory_limit) == (lanes, 32 << 20)
    with pytest.raises(tl.InputError, match="inside a Ray actor"):
        tl.ray.replica_device()
    with pytest.raises(tl.InputError, match="expected a module"):
        tl.ray.deployment(5)


def test_serve_answers_concurrent_requests_and_replaces_a_killed_replica(ray, serve, encoder):
    def model(ids):
        process = tl.host_call(os.getpid, result=tl.Spec((), "int64"))
        return {"vectors": encoder(ids), "process": process}

    options = {"num_replicas": 2, "ray_actor_options": {"num_cpus": 2}, "health_check_period_s": 1}
    handle = serve.run(tl.ray.deployment(tl.compile(model, TOKENS), **options))
    assert handle.stats.remote().result().lanes == 2
    expected = embed_alone(encoder, TEXTS[:100])

    def ask_all():
        responses = [handle.remote(ids_of(text)) for text in TEXTS[:100]]
        answers = [response.result() for response in responses]
        np.testing.assert_array_equal(np.concatenate([a["vectors"] for a in answers]), expected)
        return {int(answer["process"]) for answer in answers}

    while len(first := ask_all()) < 2:
        pass
    os.kill(killed := min(first), signal.SIGKILL)
    processes = set()
    while not processes - first:
        with contextlib.suppress(ray.exceptions.RayActorError):
            processes = ask_all()
    assert killed not in processes | ask_all()


def test_serve_speaks_json(serve, port):
    serve.run(tl.ray.deployment(lambda: tl.compile(lambda x: {"y": 1 / x}, ROWS)))
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=100, trust_env=False) as client:
        assert client.post("/", json={"x": [[2, 0, -0.0]]}).text == '{"y":[[0.5,1e999,-1e999]]}'
        assert client.post("/", content='{"x": [[NaN]]}').json() == {"y": [[None]]}
        for body in ({"x": [2]}, {"x": [[1], [1, 2]]}, {"x": "text"}, {"x": None}, {"z": [[1]]}):
            assert client.post("/", json=body).status_code == 422
        for content in (b"", b"[1]", b"\xff", b"[" * 100_000):
            assert client.post("/", content=content).status_code == 400
        assert client.post("/", content=b'{"\\ud800": 1}').status_code == 422


def test_the_blocks_of_the_manual_run(ray):
    page = Path(__file__).parents[2] / "docs" / "ray.md"
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    assert blocks
    names = {"__name__": "__main__"}
    for block in blocks:
        outcome = eval(compile(block, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
        if inspect.iscoroutine(outcome):
            asyncio.run(outcome)
