"""What the schedule gains: few submissions, little memory, and work that overlaps."""

import numpy as np
import pytest

import timelane as tl
from helpers.oracle import agree, assert_close, floats
from helpers.schedules import bytes_written, ops_named, scheduled
from timelane.runtime.calls.compiled import Compiled
from timelane.runtime.calls.instance import Instance
from timelane.runtime.loading import read_source
from timelane.scheduler.ir import dims
from timelane.scheduler.ir.commands import place_of, steps_of
from timelane.scheduler.options import Options
from timelane.testing import InjectedFailure, SimDevice

ROWS = tl.Spec(("n", 128, 128))


def virtual_time(fn, spec, x, lanes=4, **options):
    with SimDevice(lanes=lanes, cost=1.0) as device:
        module = tl.Module(
            Instance(Compiled.of(read_source(fn, [spec]), device, Options(**options)))
        )
        assert_close(module(x), fn(x))
        assert not device.problems
        return device.now


def running_maximum(xs):
    return tl.scan(lambda top, x: (np.maximum(top, x), None), tl.full((128, 128), -9, "f4"), xs)[0]


def test_a_scan_copies_the_next_chunk_while_it_computes():
    xs = floats(40, 128, 128)
    plain = virtual_time(running_maximum, ROWS, xs, disabled=frozenset(["pipeline-transfers"]))
    assert virtual_time(running_maximum, ROWS, xs) <= 0.55 * plain


@pytest.mark.parametrize("kind", ["cpu", "sync", "reference"])
@pytest.mark.parametrize("flat", [False, True])
def test_a_scan_streams_a_file_ten_times_the_memory_limit(kind, flat, make_device, tmp_path):
    limit = 1 << 19
    xs = floats(80, 128, 128)
    assert xs.nbytes == 10 * limit
    xs.tofile(tmp_path / "data")
    mapped = np.memmap(tmp_path / "data", np.float32, "r", shape=None if flat else xs.shape)

    def peaks(data):
        return tl.scan(
            lambda top, x: (np.maximum(top, x[0]), x.max()), xs[0, 0], data.reshape(-1, 128, 128)
        )

    spec = tl.Spec("n") if flat else ROWS
    assert len(ops_named(scheduled(peaks, spec), "select")) == 1
    device = make_device(kind, memory_limit=limit)
    top, each = tl.compile(peaks, spec, device=device)(mapped)
    assert_close(top, xs[:, 0].max(0))
    assert_close(each, xs.max((1, 2)))
    assert 2 * xs[0].nbytes <= device.stats().peak_bytes <= limit
    assert device.stats().live_bytes == 0


@pytest.mark.parametrize("seed", range(12))
def test_staging_buffers_never_race_or_leak(seed):
    xs = floats(seed % 6, 128, 128)
    with SimDevice(seed, failure_rate=0.1 * (seed >= 6)) as device:
        module = tl.compile(running_maximum, ROWS, device=device)
        try:
            assert_close(module(xs), xs.max(0, initial=-9))
        except InjectedFailure:
            assert seed >= 6
    assert not device.problems and device.stats().live_bytes == 0


def test_a_chunk_that_escapes_its_iteration_is_not_doubled(device):
    def differences(xs):
        return tl.scan(lambda last, x: (x, (x - last).max()), tl.full((128, 128), 0, "f4"), xs)

    assert not ops_named(scheduled(differences, ROWS), "select")
    agree(differences, [ROWS], [(floats(5, 128, 128),)], device)


def four_branches(x):
    def branch(weight):
        value = x
        for _ in range(10):
            value = np.tanh(value @ weight)
        return value

    return sum(branch(floats(8, 8, seed=seed) / 4) for seed in range(4))


def test_independent_branches_share_the_lanes():
    spec, x = tl.Spec((4, 8)), floats(4, 8)
    assert virtual_time(four_branches, spec, x) <= 0.3 * virtual_time(four_branches, spec, x, 1)


def test_favouring_memory_finishes_one_branch_before_the_next(make_device):
    peaks = {}
    for favour in ("concurrency", "memory"):
        device, x = make_device("reference"), floats(256, 8)
        module = tl.compile(four_branches, x, device=device, favour=favour)
        assert_close(module(x), four_branches(x))
        peaks[favour] = device.stats().peak_bytes
    assert peaks["memory"] < 0.75 * peaks["concurrency"]


@pytest.mark.parametrize("disabled", [[], ["offload"]], ids=["lanes", "vm"])
def test_the_memory_of_a_loop_does_not_grow_with_its_steps(disabled, make_device):
    def relax(x, k):
        def step(carry):
            return carry[0] - 1, np.cumsum(np.sort(carry[1])) / 4096

        return tl.while_loop(lambda carry: carry[0] > 0, step, (k, x))[1]

    source = read_source(relax, [tl.Spec(4096), np.int64(0)])
    device = make_device("cpu")
    module, peaks = (
        tl.Module(Instance(Compiled.of(source, device, Options(disabled=frozenset(disabled))))),
        [],
    )
    for trips in (3, 100):
        module(floats(4096), trips)
        peaks.append(device.stats().peak_bytes)
    assert peaks[0] == peaks[1]


@pytest.mark.parametrize("shape", [(1 << 24,), ("n",), (4096, 4096), ("n", "m")])
def test_an_elementwise_chain_and_its_sum_are_one_shared_pass_over_memory(shape):
    def chain(x):
        return (np.tanh(np.exp(-abs(x * 2 + 1)) * x - 3) / (x * x + 1)).sum()

    program = scheduled(chain, tl.Spec(shape), until="flow")
    sizes = {"n": 1 << 24} if len(shape) == 1 else {"n": 4096, "m": 4096}
    assert sum(bytes_written(program, **sizes)) < (4 << 24) / 1000
    (x,) = program.functions["main"].body.arguments
    (first,) = [op for op in ops_named(program, "dispatch") if x in op.operands]
    kernel = program.functions[first.attrs["entry"]]
    known = {dims.as_symbol(name): sizes["n"] for name in kernel.attrs["sizes"]}
    assert dims.evaluate(dims.product(kernel.attrs["workgroups"]), known) >= 64


@pytest.fixture(scope="module")
def encoder(minilm_path):
    return scheduled(minilm_path)


@pytest.mark.models
def test_minilm_is_one_submission_and_one_wait(encoder):
    assert len(ops_named(encoder, "queue.execute")) == len(ops_named(encoder, "fence.await")) == 1


@pytest.mark.models
@pytest.mark.parametrize(("batch", "length"), [(1, 1), (1, 12), (8, 64), (32, 128), (2, 512)])
def test_the_slab_of_minilm_is_near_the_most_that_is_live_at_once(encoder, batch, length):
    sizes = {dims.Symbol("batch_size"): batch, dims.Symbol("sequence_length"): length}
    for define in ops_named(encoder, "define"):
        sizes[define.binds[0]] = dims.evaluate(define.attrs["value"], sizes)
    (commands,) = encoder.of_kind("commands")
    slab = commands.body.arguments[-1]
    # Going backwards, a place is live from its last reading until the write that began it.
    live, most = {}, 0
    for wave in reversed(steps_of(commands.body)):
        begun = []
        for dispatch in wave:
            kernel = encoder.functions[dispatch.attrs["entry"]]
            for operand, access in zip(dispatch.operands, kernel.attrs["access"], strict=True):
                base, offset = place_of(operand)
                if base is slab:
                    live[offset] = dims.evaluate(operand.tensor.nbytes, sizes)
                    begun += [offset] * (access != "read")
        most = max(most, sum(live.values()))
        for offset in begun:
            live.pop(offset, None)
    assert most <= dims.evaluate(slab.tensor.nbytes, sizes) <= 1.2 * most
