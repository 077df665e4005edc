"""The Ray examples as scripts. Each starts a cluster of its own, on loopback."""

import signal
import socket
import subprocess

import httpx
import numpy as np
import pytest

from helpers.examples import command, run_example

pytestmark = [pytest.mark.ray, pytest.mark.timeout(600), pytest.mark.usefixtures("minilm_path")]

TEXTS = ["The bread was stale", "Rates rose again", "My loaf was dry and old"]


@pytest.fixture(autouse=True)
def no_other_cluster(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)


def assert_meaningful(vectors):
    bread, rates, loaf = np.array(vectors)
    assert bread @ loaf > 0.5 > 0.3 > bread @ rates


def test_embedding_a_corpus(tmp_path):
    from pyarrow import parquet

    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    run_example("ray_embed_corpus.py", tmp_path / "texts.txt", tmp_path / "out")
    rows = sorted(parquet.read_table(tmp_path / "out").to_pylist(), key=lambda row: row["row"])
    assert [row["text"] for row in rows] == TEXTS
    assert_meaningful([row["vector"] for row in rows])


def test_the_service():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    start = command("ray_service.py", "--port", port)
    with subprocess.Popen(start, stdout=subprocess.PIPE, text=True) as child:
        try:
            assert any("Serving on" in line for line in child.stdout)
            url = f"http://127.0.0.1:{port}"
            with httpx.Client(base_url=url, timeout=100, trust_env=False) as client:
                data = client.post("/v1/embeddings", json={"input": TEXTS}).json()["data"]
                assert_meaningful([each["embedding"] for each in data])
                assert client.post("/v1/embeddings", json={"input": []}).status_code == 400
        finally:
            child.send_signal(signal.SIGTERM)
            child.communicate()
    assert child.returncode == 0
