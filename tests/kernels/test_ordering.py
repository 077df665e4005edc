"""Sorts, the first few of a sort, and running totals, up to lengths that take several phases."""

import collections

import numpy as np
import pytest

import timelane as tl
from helpers.kinds import with_cpu_passes
from helpers.onnx_models import assert_matches, single
from helpers.oracle import agree
from helpers.workloads import workgroups

LENGTHS = (0, 1, 2, 31, 33, 1000, 16384, 16385, 70_001)


def values(dtype, *shape):
    """With many ties, and the ends of the dtype's range."""
    random, dtype = np.random.default_rng(shape), np.dtype(dtype)
    if dtype.kind == "f":
        odd = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0]
    else:
        odd = [False, True] if dtype.kind == "b" else [np.iinfo(dtype).min, np.iinfo(dtype).max]
    pool = np.concatenate([np.array(odd * 9, dtype), random.integers(-999, 999, 500).astype(dtype)])
    return random.choice(pool, shape)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int8", "uint64", "bool"])
def test_sorts_are_stable_and_put_nan_last(cpu, dtype):
    calls = [(values(dtype, 2, length),) for length in LENGTHS]
    agree(
        lambda x: (np.sort(x), np.argsort(x, kind="stable")), [tl.Spec((2, "n"), dtype)], calls, cpu
    )


@pytest.mark.parametrize("spread", [3, 2**40, 2**63 - 1])
def test_an_argsort_of_64_bits_tells_near_keys_apart_among_far_ones(cpu, spread):
    near = np.random.default_rng(0).integers(-9, 9, 40_000)
    near[::997], near[1::997] = spread, -spread
    calls = [(near[:length], near[:length].view("float64")) for length in LENGTHS]
    specs = [tl.Spec("n", "int64"), tl.Spec("n", "float64")]
    agree(lambda *both: [np.argsort(x, kind="stable") for x in both], specs, calls, cpu)


@pytest.mark.parametrize("share", [0, 0.001, 0.5, 1])
def test_booleans_are_partitioned(cpu, share):
    def orders(x):
        down, along = (np.argsort(x, axis, kind="stable") for axis in (0, 1))
        return down, along, np.argsort(~x, kind="stable")[:, :70], np.flatnonzero(x)

    shapes = (0, 3), (1, 1), (3, 63), (65, 129), (2, 32_768), (2, 100_001), (33_000, 2)
    calls = [(np.random.default_rng(0).random(shape) < share,) for shape in shapes]
    module = agree(orders, [tl.Spec(("m", "n"), bool)], calls, cpu)
    assert '"sort"' not in module.ir("flow")


def test_a_short_axis_that_is_not_the_last(cpu):
    x = values("int32", 3, 5, 7)
    agree(lambda x: (np.sort(x, 0), np.argsort(x, 1, kind="stable")), [x], [(x,)], cpu)


@pytest.mark.parametrize("count", [3, 20_000])
@with_cpu_passes
def test_only_the_ends_that_are_used_are_sorted(device, count):
    def ends(x):
        return np.argsort(x, kind="stable")[-count:], np.sort(x)[:count]

    calls = [(values("float32", length),) for length in LENGTHS]
    calls.append((np.arange(40_000, dtype="float32"),))
    assert agree(ends, [tl.Spec("n")], calls, device).ir("flow").count("keep =") == 2


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k(cpu, largest):
    x = np.nan_to_num(values("float32", 3, 40_000))
    model, feeds = single("TopK", x, np.array([50]), outputs=2, varying=(0, 1), largest=largest)
    assert_matches(model, feeds, device=cpu, tolerance=0)
    assert "keep = 50" in tl.compile(model, device=cpu).ir("flow")


@pytest.mark.parametrize("dtype", ["float32", "int8", "bool"])
@pytest.mark.parametrize("length", ["n", 96, 16_400 * 5])
def test_argmax_finds_the_first_wherever_it_lies(cpu, dtype, length):
    calls = []
    for size in (1, 31, 32, 65, 300_001) if length == "n" else [length]:
        places = np.array([0, 31, 32, 16_383, 16_384, -33, -2, -1]) % size
        x = (np.arange(size) >= places[:, None]).astype(dtype)
        calls += [(x,), (np.where(x, values(dtype, *x.shape), x),)]

    def positions(x):
        return x.argmax(1), x[:, ::-1].argmin(1), x[-2].argmax(), x + x.argmax(1, keepdims=True)

    agree(positions, [tl.Spec(("m", length), dtype)], calls, cpu)


def test_running_totals(cpu):
    shapes = (0, 3), (1, 1), (5, 70), (2500, 19), (2, 200_000)
    calls = [(values("int32", *shape),) for shape in shapes]
    spec = tl.Spec(("m", "n"), "int32")
    agree(lambda x: (np.cumsum(x, 0), np.cumsum(x, 1), np.cumprod(x | 1, 0)), [spec], calls, cpu)
    agree(lambda x: (np.maximum.accumulate(x), np.minimum.accumulate(x, 1)), [spec], calls, cpu)


@pytest.mark.parametrize(
    "fn",
    [
        np.median,
        np.cumsum,
        np.var,
        lambda x: x @ x,
        lambda x: x.reshape(-1, 4).T @ x.reshape(-1, 4),
    ],
    ids=["median", "cumsum", "var", "dot", "matmul"],
)
def test_a_long_line_is_many_workgroups(cpu, fn):
    """Lanes look for cancellation and urgent work only between workgroups."""
    module = tl.compile(fn, tl.Spec("n"), device=cpu)
    with workgroups() as ran:
        module(np.ones(1 << 20, np.float32))
    assert max(collections.Counter(each.dispatch for each in ran).values()) >= 16
