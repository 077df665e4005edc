"""Calls that are small enough to run on the caller's thread, from a plan for their shapes."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import timelane as tl
from helpers.oracle import agree, assert_close, floats
from timelane.runtime.calls.planner import MAX_PLANS

ROWS = tl.Spec(("n", 8), "float32")
WEIGHT = floats(8, 8)


def two_layers(x):
    return np.tanh(x @ WEIGHT) @ WEIGHT


def test_a_plan_serves_other_arrays_and_leaves_old_results_alone(cpu):
    module = tl.compile(two_layers, ROWS, device=cpu)
    inputs = [floats(3, 8, seed=seed) for seed in range(4)]
    for x, result in zip(inputs, list(map(module, inputs)), strict=True):
        assert_close(result, two_layers(x))
    plans = {module.loaded.entry(None).bind([x])[1].plan for x in inputs}
    assert [plan.is_small for plan in plans] == [True]


def test_a_plan_is_not_used_for_another_layout_or_dtype(cpu):
    x = floats(8, 8)
    calls = [(x,), (x.T,), (x[::-1],), (x[:0],)]
    module = agree(two_layers, [ROWS], calls, cpu)
    for converted in (x.astype(">f4"), x.astype("float64")):
        assert_close(module(converted), two_layers(x))
    with pytest.raises(tl.InputError, match="int32"):
        module(x.astype("int32"))


@pytest.mark.parametrize(
    "fn",
    [lambda x: x, lambda x: (x + 1,) * 2, lambda x: (x.reshape(-1), x * 2), lambda x: (x, WEIGHT)],
)
def test_results_that_are_inputs_constants_or_each_other_are_separate_arrays(cpu, fn):
    x = floats(2, 8)
    results = agree(fn, [ROWS], [(x,), (x,)], cpu)(x)
    arrays = [x, WEIGHT, *(results if isinstance(results, tuple) else [results])]
    assert not any(np.shares_memory(a, b) for n, a in enumerate(arrays) for b in arrays[:n])


def test_a_bad_index_spoils_only_its_own_call(cpu):
    module = tl.compile(lambda ids: tl.asarray(WEIGHT)[ids], tl.Spec((1,), "int64"), device=cpu)
    for _ in range(2):
        assert_close(module(np.array([7])), WEIGHT[[7]])
        with pytest.raises(tl.InputError, match="index 8 is out of range"):
            module(np.array([8]))


def test_plans_are_bounded_and_shared_by_threads(cpu):
    module = tl.compile(two_layers, ROWS, device=cpu)
    inputs = [floats(n % (MAX_PLANS + 20), 8, seed=n) for n in range(1500)]
    with ThreadPoolExecutor(4) as threads:
        for x, result in zip(inputs, threads.map(module, inputs), strict=True):
            assert_close(result, two_layers(x))
    entry = module.loaded.entry(None)
    assert entry.binding.cache_info().currsize == MAX_PLANS and len(entry._usable) <= MAX_PLANS + 4


def test_work_too_large_to_count_is_refused(cpu):
    module = tl.compile(lambda x: tl.full((x.shape[0],) * 4, x[0, 0]).sum(), ROWS, device=cpu)
    with pytest.raises(tl.OutOfMemory):
        module(np.zeros((100_000, 8), "float32"))
