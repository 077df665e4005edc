"""Operators that run on the onnx package's evaluator, and how they are stopped."""

import gc
import os
import pickle
import sys
import threading

import anyio
import numpy as np
import pytest

import timelane as tl
from helpers.leftovers import is_running
from helpers.onnx_models import assert_matches, normal, parse, single
from timelane.frontends.onnx_import import evaluator, workers
from timelane.frontends.onnx_import.fallback import Fallback

pytestmark = pytest.mark.filterwarnings("ignore:no native kernels")


def test_fallbacks_warn_once_and_feed_kernels(device):
    model = parse(
        """g (float[n, 2, 2] x) => (y) {
            a = Det(x)
            b = Det(x)
            total = Add(a, b)
            y = Neg(total)
        }"""
    )
    with pytest.warns(RuntimeWarning, match="kernels for Det:") as caught:
        assert_matches(model, {"x": normal(9, 2, 2)}, {"x": normal(1, 2, 2)}, device=device)
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("text", "other"),
    [
        ("(float[a, b] y) { y = ReduceSum(x, other) }", [1]),
        ("(float[a, b, c] y) { y = Reshape(x, other) }", [3, 1, -1]),
    ],
)
def test_uses_that_have_no_lowering_fall_back(text, other, cpu):
    model = parse(f"g (float[n, 3] x, int64[k] other) => {text}")
    with pytest.warns(RuntimeWarning, match="no native kernels"):
        assert_matches(model, {"x": normal(4, 3), "other": np.array(other)}, device=cpu)


def test_a_fallback_that_fails_names_its_operator(cpu):
    model, _ = single("Det", normal(2, 2), varying=(0, 1))
    with pytest.warns(RuntimeWarning), pytest.raises(tl.InputError, match="Det cannot take"):
        tl.compile(model, device=cpu)(normal(2, 3))


def test_a_fallback_is_plain_data_and_reads_no_file():
    model, _ = single("Add", normal(2), normal(2))
    copy = pickle.loads(pickle.dumps(Fallback("Add", model.SerializeToString())))
    np.testing.assert_array_equal(copy(normal(2))[0], 2 * normal(2))
    with pytest.raises(tl.CompileError, match="cannot run the Add node"):
        Fallback("Add", model.SerializeToString().replace(b"Add", b"Odd"))(normal(2))
    model.graph.initializer[0].data_location = 1
    with pytest.raises(tl.CompileError, match="external file"):
        Fallback("Add", model.SerializeToString())(normal(2))


def endless():
    """The evaluator tries every distance that n-grams may skip."""
    grams = {"ngram_counts": [0, 2], "ngram_indexes": [0, 1, 2], "pool_int64s": [0, 1, 1, 2]}
    lengths = {"min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 2**62}
    return single("TfIdfVectorizer", np.arange(4), mode="TF", **grams, **lengths)


def determinant(device):
    return tl.compile(single("Det", normal(2, 2), varying=(0, 1))[0], device=device)


class Asked:
    """Tells when a worker has been handed a node, and when that has ended."""

    def __init__(self, monkeypatch):
        self.begun, self.ended, self.pids = threading.Event(), threading.Event(), []
        ask = workers.Worker.ask

        def watched(worker, *request):
            self.pids.append(worker._process.pid)
            self.begun.set()
            try:
                return ask(worker, *request)
            finally:
                self.ended.set()

        monkeypatch.setattr(workers.Worker, "ask", watched)

    def assert_killed(self):
        assert self.ended.wait(30)
        assert not is_running(self.pids[0])


def test_a_timeout_stops_one_that_would_never_end(cpu, monkeypatch):
    other, (model, feeds) = determinant(cpu), endless()
    other(np.eye(2, dtype="f"))
    asked = Asked(monkeypatch)
    with pytest.raises(TimeoutError):
        tl.compile(model, device=cpu)(feeds, timeout=1)
    asked.assert_killed()
    assert other(2 * np.eye(2, dtype="f"), timeout=60) == 4


@pytest.mark.anyio
async def test_cancelling_stops_one_that_is_inside_numpy(cpu, monkeypatch):
    module, asked = determinant(cpu), Asked(monkeypatch)
    with anyio.fail_after(60):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(module.invoke, np.eye(3000, dtype="f"))
            assert await anyio.to_thread.run_sync(asked.begun.wait, 60)
            tasks.cancel_scope.cancel()
    asked.assert_killed()


def test_closing_the_device_stops_one(monkeypatch):
    (model, feeds), asked = endless(), Asked(monkeypatch)
    with pytest.raises(KeyError), tl.Device("reference") as device:
        pending = tl.compile(model, device=device).submit(feeds)
        assert asked.begun.wait(60)
        raise KeyError
    asked.assert_killed()
    with pytest.raises(tl.Error, match="closed"):
        pending.result()


def test_those_that_never_end_hold_up_no_other(make_device, monkeypatch):
    monkeypatch.setattr(workers, "usable_cpus", lambda: 1)
    monkeypatch.setattr(workers, "_shared", {})
    device, (model, feeds), asked = make_device("reference"), endless(), Asked(monkeypatch)
    pending = tl.compile(model, device=device).submit(feeds)
    assert asked.begun.wait(60)
    assert determinant(device)(3 * np.eye(2, dtype="f"), timeout=60) == 9
    pending.cancel()


def test_a_worker_is_reused_replaced_if_it_dies_and_ends_with_its_modules(monkeypatch):
    monkeypatch.setattr(workers, "_shared", type(workers._shared)())
    asked, x = Asked(monkeypatch), 2 * np.eye(2, dtype="f")
    with tl.Device("reference") as device:
        module = determinant(device)
        assert module(x) == module(x) == 4
        (worker,) = workers.shared_workers()._idle
        worker.kill()
        worker._process.wait()
        assert module(x) == 4
    assert asked.pids[0] == asked.pids[1] != asked.pids[2]
    del module, device
    gc.collect()
    assert not is_running(asked.pids[2])


@pytest.mark.posix
@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_child_of_a_fork_has_workers_of_its_own(cpu, monkeypatch):
    module, asked, x = determinant(cpu), Asked(monkeypatch), 2 * np.eye(2, dtype="f")
    module(x)
    if not (child := os.fork()):
        try:
            os._exit(0 if module(x, timeout=60) == 4 and asked.pids[0] != asked.pids[1] else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert module(x) == 4
    assert asked.pids[0] == asked.pids[1]


def test_with_no_interpreter_to_start_it_runs_here_and_still_stops(cpu, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/frozen/application")
    monkeypatch.setattr(workers, "_shared", {})
    begun, ended, evaluate = threading.Event(), threading.Event(), evaluator.evaluate
    assert determinant(cpu)(2 * np.eye(2, dtype="f")) == 4

    def watched(*request):
        begun.set()
        try:
            return evaluate(*request)
        finally:
            ended.set()

    monkeypatch.setattr(evaluator, "evaluate", watched)
    model, feeds = endless()
    pending = tl.compile(model, device=cpu).submit(feeds)
    assert begun.wait(60)
    pending.cancel()
    assert ended.wait(30)
