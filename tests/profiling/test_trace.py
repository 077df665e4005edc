"""Traces, checked against the Trace Event Format and against what really ran."""

import json
from collections import defaultdict

import anyio
import numpy as np
import pytest

import timelane as tl
from helpers.waiting import closed_fence, outcome, recorded, until, watchers
from timelane.profiling import recorder

pytestmark = pytest.mark.anyio

WEIGHT = np.eye(512, dtype=np.float32)
ROWS = tl.Spec(("n", 512), "float32")
X = np.ones((8, 512), np.float32)
REQUIRED = {
    "M": {"name", "pid", "args"},
    "X": {"name", "pid", "tid", "ts", "dur"},
    "C": {"name", "pid", "ts", "args"},
    "s": {"name", "cat", "id", "pid", "tid", "ts"},
    "f": {"name", "cat", "id", "pid", "tid", "ts", "bp"},
}


def layers(x):
    return np.tanh(x @ WEIGHT) @ WEIGHT


class Loaded:
    """A trace as a viewer reads it. Whatever a viewer would drop fails an assertion."""

    def __init__(self, path):
        document = json.loads(path.read_text())
        self.dropped = document["otherData"]["dropped_events"]
        by_phase = defaultdict(list)
        for event in document["traceEvents"]:
            assert REQUIRED[event["ph"]] <= set(event)
            assert event.get("ts", 0) >= 0 and event.get("dur", 0) >= 0
            by_phase[event["ph"]].append(event)
        names = {e["tid"]: e["args"]["name"] for e in by_phase["M"] if e["name"] == "thread_name"}
        self.spans, stacks = [], defaultdict(list)
        for event in sorted(by_phase["X"], key=lambda e: (e["ts"], -e["dur"])):
            event.update(end=event["ts"] + event["dur"], track=names[event["tid"]], phases={})
            stack = stacks[event["tid"]]
            while stack and stack[-1]["end"] <= event["ts"] + 1e-6:
                stack.pop()
            assert bool(stack) == (event["cat"] == "phase"), "only phases are nested"
            if stack:
                assert event["end"] <= stack[-1]["end"]
                phases = stack[-1]["phases"]
                phases[event["name"]] = phases.get(event["name"], 0) + event["dur"]
            else:
                self.spans.append(event)
            stack.append(event)
        starts, ends = ({e["id"]: e for e in by_phase[phase]} for phase in "sf")
        assert starts.keys() == ends.keys()
        assert all(starts[key]["ts"] <= ends[key]["ts"] for key in starts)
        for end in ends.values():
            around = (e for e in by_phase["X"] if e["tid"] == end["tid"] and e["ts"] <= end["ts"])
            assert max(e["ts"] for e in around) >= starts[end["id"]]["ts"] - 0.1, "it would flip"
        self.arrows = {(self._around(starts[key]), self._around(ends[key])) for key in starts}
        counters = defaultdict(list)
        for event in by_phase["C"]:
            counters[event["name"]].append(event["args"]["live bytes"])
        # The collector may free a buffer of some other test's device at any time.
        self.memory = max(counters.values(), key=max, default=[])

    def _around(self, end):
        (span,) = (
            s for s in self.spans if s["tid"] == end["tid"] and s["ts"] <= end["ts"] < s["end"]
        )
        return span["name"]

    def of(self, category):
        return [span for span in self.spans if span["cat"] == category]


async def test_calls_dispatches_and_memory_are_traced(device, tmp_path):
    module = tl.compile(layers, ROWS, device=device)
    with tl.trace(tmp_path / "run.json") as traced:
        for _ in range(3):
            await module.invoke(X)
    loaded = Loaded(tmp_path / "run.json")
    calls = loaded.of("calls")
    assert [(c["name"], c["args"]["inputs"]) for c in calls] == [
        ("call of 'main'", "x (8, 512)")
    ] * 3
    assert __file__ in calls[0]["args"]["submitted at"]
    for span in loaded.of("lanes"):
        call = calls[int(span["args"]["calls"]) - 1]
        assert call["ts"] < span["ts"] and span["end"] < call["end"]
    assert {span["name"] for span in loaded.of("lanes")} == {d.name for d in traced.dispatches}
    assert traced.dispatches and all(d.runs == 3 and d.seconds > 0 for d in traced.dispatches)
    assert (max(loaded.memory), loaded.memory[-1]) == (device.stats().peak_bytes, 0)


async def test_calls_that_run_together_name_one_batch(make_device, tmp_path):
    module, start = tl.compile(layers, ROWS, device=make_device(lanes=1)), closed_fence()

    async def call():
        await start
        await module.invoke(X)

    with tl.trace(tmp_path / "run.json"):
        async with anyio.create_task_group() as tasks:
            for _ in range(4):
                tasks.start_soon(call)
            await until(lambda: watchers(start) == 4)
            start.signal()
    loaded = Loaded(tmp_path / "run.json")
    assert [(c["args"]["batch"], c["args"]["batch size"]) for c in loaded.of("calls")] == [
        (1, 4)
    ] * 4
    assert {span["args"]["calls"] for span in loaded.of("lanes")} == {"1, 2, 3, 4"}


async def test_calls_that_run_inline_are_traced_even_if_their_module_is_gone(cpu, tmp_path):
    with tl.trace(tmp_path / "run.json") as traced:
        module = tl.compile(lambda x: x + 1, ROWS, device=cpu)
        await module.invoke({"x": X})
        module(X)
        await module.submit(X)
        await module.close()
    loaded = Loaded(tmp_path / "run.json")
    assert [call["args"]["inputs"] for call in loaded.of("calls")] == ["x (8, 512)"] * 3
    assert [span["args"]["calls"] for span in loaded.of("lanes")] == ["1", "2", "3"]
    ((name, location, runs, _),) = traced.dispatches
    assert "add" in name and "test_trace.py" in location and runs == 3


async def test_arrows_lead_from_each_signal_to_what_waited(cpu, tmp_path):
    queue, go, between = cpu.queue(), closed_fence("go"), closed_fence()
    with tl.trace(tmp_path / "run.json"):
        last = queue.call(int, wait=queue.execute(recorded(("dispatch", id)), wait=between))
        queue.call(str, wait=go, signal=between)
        go.signal()
        await queue.call(float, wait=last)
    assert Loaded(tmp_path / "run.json").arrows == {
        ("signal semaphore 'go' >= 1 (now 1)", "call str"),
        ("call str", "execute"),
        ("execute", "call int"),
        ("call int", "call float"),
    }


async def test_a_calls_time_is_split_into_its_phases(make_device, tmp_path):
    device, go = make_device(memory_limit=1 << 20), closed_fence()
    module, queue = tl.compile(layers, ROWS, device=device), device.queue()
    held, _ = queue.alloca((1 << 20) - X.nbytes)
    with tl.trace(tmp_path / "run.json"):
        pending = module.submit(X, wait=go)
        go.signal()
        queue.dealloca(held)
        await pending
    call = Loaded(tmp_path / "run.json").of("calls")[0]
    assert set(call["phases"]) == {"waiting on a fence", "waiting for memory", "queued", "running"}
    assert sum(call["phases"].values()) == pytest.approx(call["dur"], abs=0.2)


async def test_failed_and_unfinished_work_is_marked_and_an_exception_keeps_the_trace(cpu, tmp_path):
    queue, go = cpu.queue(), closed_fence()
    earlier = queue.call(int, wait=go)
    with pytest.raises(KeyError), tl.trace(tmp_path / "run.json"):
        go.signal()
        await outcome(queue.call(int, "x", wait=earlier))
        queue.call(int, wait=closed_fence())
        raise KeyError
    failed, unfinished = (c["args"]["error"] for c in Loaded(tmp_path / "run.json").of("calls"))
    assert failed.startswith("ValueError: invalid literal") and "unfinished" in unfinished


def test_a_full_trace_drops_later_events_and_says_so(cpu, tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_EVENTS", 10)
    with tl.trace(tmp_path / "run.json"):
        for _ in range(25):
            cpu.queue().execute()
    loaded = Loaded(tmp_path / "run.json")
    assert (len(loaded.of("calls")), loaded.dropped) == (10, 15)


def test_a_trace_that_cannot_start_leaves_nothing_behind(cpu, tmp_path):
    with pytest.raises(FileNotFoundError), tl.trace(tmp_path / "missing" / "run.json"):
        pytest.fail("the block must not run")
    with (
        tl.trace(tmp_path / "empty.json"),
        pytest.raises(tl.InputError, match="already"),
        tl.trace(None),
    ):
        pytest.fail("the block must not run")
    assert not Loaded(tmp_path / "empty.json").spans and not cpu.device_state.observers


def test_a_trace_shows_the_stages_of_a_pipeline(tmp_path):
    stages = tl.flat_map(range), tl.stage(lambda n: 1 / n, workers=2), tl.batch(2)
    with (
        tl.trace(tmp_path / "run.json") as trace,
        tl.pipeline([2, 3], *stages, on_error="return") as results,
    ):
        list(results)
    stats = results.stats()
    assert trace.pipelines == [stats]
    spans = defaultdict(list)
    for span in Loaded(tmp_path / "run.json").spans:
        spans[span["name"]].append(span["args"])
    (totals,) = spans.pop(f"bottleneck: {stats.bottleneck}")
    assert totals["<lambda>"].startswith("5 items, 2 errors, ")
    counts = {name: len(each) for name, each in spans.items()}
    assert counts == {"source": 2, "flat_map(range)": 2, "<lambda>": 5, "batch": 2}
    assert sum("ZeroDivisionError" in args.get("error", "") for args in spans["<lambda>"]) == 2
