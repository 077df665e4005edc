"""A short use of each extra. `make check-fresh` runs these with the newest of every package."""

import anyio
import pytest

import timelane as tl
from timelane.testing import explore

MINILM = "Xenova/all-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def double():
    return tl.compile(lambda x: x * 2, tl.Spec("n"))


def test_hub(minilm_path):
    assert "input_ids" in tl.compile(f"hf:{MINILM}/onnx/model.onnx").inputs


@pytest.mark.anyio
async def test_text(minilm_path):
    from timelane.text import Embedder

    embedder = await Embedder.load(MINILM)
    bread, loaf, rates = await embedder.embed(["Stale bread", "An old, dry loaf", "Rates rose"])
    assert bread @ loaf > bread @ rates + 0.2


def test_gpu(make_device):
    module = tl.compile(lambda x: x * 2, tl.Spec("n"), device=make_device("gpu"))
    assert module([1.0, 2.0]).tolist() == [2, 4]


def test_metrics(double):
    from prometheus_client import CollectorRegistry

    from timelane.metrics import Collector

    (registry := CollectorRegistry()).register(Collector())
    double([1.0])
    assert registry.get_sample_value("timelane_call_seconds_count", {"function": "main"}) == 1


@pytest.mark.anyio
async def test_explore_on_each_loop(double):
    orders = set()

    async def test(device):
        order = []

        async def note(name, wait):
            await wait()
            order.append(name)

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(note, "call", lambda: double.invoke([1.0]))
            tasks.start_soon(note, "thread", lambda: anyio.to_thread.run_sync(int))
        orders.add(tuple(order))

    await explore(test, seeds=20)
    assert orders == {("call", "thread"), ("thread", "call")}


@pytest.mark.ray
def test_ray_takes_our_options_without_a_cluster(double):
    from ray import serve

    import timelane.ray

    application = timelane.ray.deployment(double, num_replicas=2)
    assert isinstance(application, serve.Application)
    assert isinstance(timelane.ray.deployment("model.onnx", precision="low"), serve.Application)
    for source, level in ((double, "high"), ("model.onnx", "half")):
        with pytest.raises(tl.InputError, match="precision="):
            timelane.ray.deployment(source, precision=level)
    with pytest.raises(tl.InputError, match="inside a Ray actor"):
        timelane.ray.replica_device()
