"""Branches, loops, state, host calls and calls between modules, against the same code untraced."""

import threading
from collections import namedtuple

import anyio
import numpy as np
import pytest

import timelane as tl
from helpers.oracle import agree, assert_close, floats
from helpers.schedules import bytes_written, ops_named, scheduled

VECTOR, NUMBER = tl.Spec("n"), tl.Spec((), "int64")
Pair = namedtuple("Pair", "low high")


def branches(x, k):
    return tl.cond(k > 1, lambda v: v * 2, lambda v: v - k.astype(v.dtype), x)


def branches_of_unlike_lengths(x, k):
    return tl.cond(k % 2 == 0, lambda: x[1:], lambda: np.concatenate([x, x])) + 1


def branches_on_a_size(x, k):
    return tl.cond(x.shape[0] > 2, lambda: x[2] * x, lambda: -x)


def branches_that_write_their_arguments(x, k):
    def mark(v):
        v[:1] = 7
        return v

    a = x + 1
    return tl.cond(k > 1, mark, lambda v: v, a), a


def nests(x, k):
    start = {"pair": Pair(x, x * 2), "left": k}
    end = tl.while_loop(
        lambda c: c["left"] > 0,
        lambda c: {"left": c["left"] - 1, "pair": Pair(c["pair"].high, c["pair"].low + 1)},
        start,
    )
    return (*end["pair"], end["left"])


def python_numbers_as_carries(x, k):
    steps, total = tl.while_loop(
        lambda c: c[0] < k, lambda c: (c[0] + 1, c[1] + x.sum()), (0, x.sum())
    )
    return total * steps


def fills_an_array_in_a_loop(x, k):
    def step(carry):
        at, out = carry
        out[at] = (x * at).sum()
        return at + 1, out

    return tl.while_loop(lambda c: c[0] < k, step, (0, tl.full(5, -1, np.float32)))[1]


def slices_by_a_counter(x, k):
    def step(carry):
        return carry[0] + 1, carry[1] + x[: carry[0]].sum()

    return tl.while_loop(lambda c: c[0] < k, step, (0, np.float32(0)))[1]


def scans_with_a_carry_that_the_host_reads(x, k):
    return tl.scan(lambda at, v: (at + 1, tl.asarray(x)[:at].sum()), k, x)


def scans(x, k):
    last, (sums, rows) = tl.scan(lambda c, v: (c + v[0], (c, c * x + v[1])), np.float32(1), (x, -x))
    return last, sums, rows


def scans_for_the_carry_alone(x, k):
    return tl.scan(lambda c, v: (np.maximum(c, v), None), np.float32(-9), x)[0]


def loops_in_loops(x, k):
    def halve(carry, v):
        steps, _ = tl.while_loop(lambda c: c[1] > 0.1, lambda c: (c[0] + 1, c[1] / 2), (k, abs(v)))
        return tl.cond(steps % 2 == 0, lambda: carry + steps, lambda: carry), steps

    return tl.scan(halve, k, x)


def host_calls(x, k):
    spec = {"sorted": tl.Spec(x.shape), "count": NUMBER}
    made = tl.host_call(
        lambda v, by: {"count": len(v), "sorted": np.sort(v) * by}, x + 1, 2, result=spec
    )
    return made["sorted"] + 1, made["count"] + k


CALLS = [(floats(n), np.int64(k)) for n, k in [(0, 2), (1, 0), (4, 1), (7, 4)]]


@pytest.mark.parametrize("kind", ["cpu", "sync", "reference", "sim"])
@pytest.mark.parametrize(
    "fn",
    [
        branches,
        branches_of_unlike_lengths,
        branches_on_a_size,
        branches_that_write_their_arguments,
        nests,
        python_numbers_as_carries,
        fills_an_array_in_a_loop,
        slices_by_a_counter,
        scans_with_a_carry_that_the_host_reads,
        scans,
        scans_for_the_carry_alone,
        loops_in_loops,
        host_calls,
    ],
)
def test_a_function_is_its_own_oracle(fn, kind, make_device):
    device = make_device(kind)
    agree(fn, [VECTOR, NUMBER], CALLS, device)
    assert device.stats().live_bytes == 0
    assert not getattr(device, "problems", None)


@pytest.mark.parametrize(
    ("fn", "problem"),
    [
        (lambda x: tl.cond(x > 0, lambda: x, lambda: x), "one element.*np.any"),
        (lambda x: tl.cond(x[0] > 0, lambda: x, lambda: (x, x)), "if_false must be array"),
        (lambda x: tl.cond(x[0] > 0, lambda: x, lambda: x[0]), "like arrays"),
        (lambda x: tl.while_loop(np.any, lambda c: c > 0, x), "keep its dtype.*astype"),
        (lambda x: tl.while_loop(np.any, lambda c: c[None], x), r"must have shape \("),
        (lambda x: tl.scan(lambda c, v: (c[1:], v), x, x), r"must have shape \(4,\)"),
        (lambda x: tl.scan(lambda c, v: c, 0, x), "return a pair"),
        (lambda x: tl.scan(lambda c, v: (c, x[x > v]), 0, x), "same shape at every step"),
        (lambda x: tl.cond(x[0] > 0, lambda: x.fill(0), lambda: None), "pass the array in"),
        (lambda x: tl.host_call(len, x, result=tl.Spec("m")), "not that of any input"),
        (lambda x: tl.State(0).set(x[0]), "astype"),
    ],
)
def test_misuse_is_refused_with_the_users_line(fn, problem):
    with pytest.raises(
        tl.CompileError, match=f"test_control.py:{fn.__code__.co_firstlineno}: .*{problem}"
    ):
        tl.compile(fn, tl.Spec(4))


def test_a_value_cannot_leave_its_branch_by_a_side_door():
    def leaks(x):
        kept = []
        tl.cond(x[0] > 0, lambda: kept.append(x + 1), lambda: None)
        return kept[0]

    with pytest.raises(tl.CompileError, match="outside the function, branch or loop"):
        tl.compile(leaks, tl.Spec(4))


def test_only_the_branch_that_is_taken_can_fail(device):
    module = tl.compile(
        lambda x, k: tl.cond(k < 50, lambda: x[k], lambda: x[0]), VECTOR, NUMBER, device=device
    )
    assert module(np.arange(3, dtype=np.float32), 99) == 0
    with pytest.raises(tl.InputError, match="index 7 is out of range"):
        module(floats(3), 7)


def counter():
    total = tl.State(np.zeros(3, np.float32))

    def add(x):
        total.set(total.get() + x)

    return {"add": (add, tl.Spec(3)), "read": (total.get, [])}


def test_functions_share_state_and_each_instance_starts_afresh(device):
    module = tl.compile(counter(), device=device)
    other = module.instance()
    for _ in range(2):
        module(np.ones(3, np.float32), function="add")
    seen = module(function="read")
    seen[:] = 9
    assert module(function="read").tolist() == [2, 2, 2]
    assert other(function="read").tolist() == module.instance()(function="read").tolist() == [0] * 3


def attention_with_a_cache(write):
    cache, length = tl.State(np.zeros((2, 3, 500, 8), np.float32)), tl.State(0)

    def step(x):
        keys, at = cache.get(), length.get()
        for layer in range(2):
            exec(write, {"keys": keys, "layer": layer, "at": at, "x": x})
            past = keys[layer, :, : at + 1]
            x = np.tanh(x[:, None] @ past.mT @ past)[:, 0]
        cache.set(keys)
        length.set(at + 1)
        return x

    return step


WRITES = [
    "keys[layer, :, at] = x",
    "keys[layer][:, at] = x",
    "keys[layer][2][at] = x[0]; keys[layer][1][at : at + 1][:, 2:] = 1",
    "keys[layer, :, at : at + 1] = x[:, None]",
    "keys[layer, 1:, at, ::2] += x[1:, :4]",
]


@pytest.mark.parametrize("write", WRITES)
def test_updating_a_slice_of_state_costs_only_that_slice(write, device):
    program = scheduled(attention_with_a_cache(write), tl.Spec((3, 8)), until="flow")
    assert max(bytes_written(program, value=4, deficit=0)) <= 3 * 8 * 8
    calls = [(floats(3, 8, seed=seed) / 4,) for seed in range(3)]
    agree(attention_with_a_cache(write), [tl.Spec((3, 8))], calls, device)


def test_a_call_that_fails_leaves_the_state_as_it_was(device):
    table = tl.State(np.zeros((4, 2), np.int64))

    def step(rows):
        def write(carry, row):
            held = table.get()
            held[row] += 1
            table.set(held)
            return carry, None

        tl.scan(write, 0, rows)
        return table.get()[:, 0]

    module = tl.compile(step, tl.Spec("n", "int64"), device=device)
    assert module(np.array([0, 1])).tolist() == [1, 1, 0, 0]
    with pytest.raises(tl.InputError, match="index 9"):
        module(np.array([2, 2, 1, 9, 3]))
    assert module(np.array([3])).tolist() == [1, 1, 0, 1]


@pytest.mark.parametrize("kind", ["cpu", "sim"])
def test_undoing_a_long_loop_takes_no_more_memory_than_the_state(kind, make_device):
    table, other = tl.State(np.zeros((4, 512), np.int64)), tl.State(np.zeros(3, np.int64))

    def write(carry, row):
        for state, at in ((table, row), (other, slice(1))):
            held = state.get()
            held[at] += 1
            state.set(held)
        return carry, None

    def step(rows):
        tl.scan(write, 0, rows)
        return table.get()[:, 0], other.get()

    device = make_device(kind, memory_limit=1 << 18)
    module, rows = tl.compile(step, tl.Spec("n", "int64"), device=device), np.arange(200) % 4
    assert module(rows)[0].tolist() == [50] * 4
    with pytest.raises(tl.InputError, match="index 9"):
        module(np.append(rows, 9))
    assert [each.tolist() for each in module(rows[:1])] == [[51, 50, 50, 50], [201, 0, 0]]


@pytest.mark.anyio
async def test_the_host_reads_no_input_before_the_fence_that_the_call_waits_for(cpu):
    module = tl.compile(lambda x, k: x[:k], VECTOR, NUMBER, device=cpu)
    length, filled = np.zeros((), np.int64), tl.Semaphore().at(1)

    async def call():
        assert len(await module.invoke(floats(5), length, wait=filled)) == 3

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(call)
        await anyio.wait_all_tasks_blocked()
        length[...] = 3
        filled.signal()


def test_a_module_in_a_traced_function_is_inlined(device):
    weight = floats(6, 5)
    inner = tl.compile(lambda x: {"hidden": np.tanh(x @ weight)}, tl.Spec(("n", 6)), device=device)

    def pooled(x):
        return inner(x).mean(0) + inner(x[::2] * 2).max(0)

    assert not ops_named(scheduled(pooled, tl.Spec(("m", 6))), "call")
    agree(pooled, [tl.Spec(("m", 6))], [(floats(5, 6),)], device)


def test_a_function_with_control_flow_stays_a_call_where_it_is_used_twice(device):
    inner = tl.compile(branches_of_unlike_lengths, VECTOR, NUMBER, device=device)

    def twice(x, k):
        return inner(inner(x, k), k + 1)

    assert len(ops_named(scheduled(twice, VECTOR, NUMBER), "call")) == 2
    agree(twice, [VECTOR, NUMBER], CALLS, device)


def test_an_inlined_module_brings_its_state(device):
    inner = tl.compile(counter(), device=device)

    def step(x):
        tl.scan(lambda carry, row: (carry, inner(row, function="add")), 0, x)
        return inner(function="read")

    outer, rows = tl.compile(step, tl.Spec(("n", 3)), device=device), floats(4, 3)
    assert_close(outer(rows), rows.sum(0))
    assert_close(outer(rows), rows.sum(0) * 2)
    assert not inner(function="read").any()


def test_independent_host_calls_overlap(cpu):
    both = threading.Barrier(2)

    def meet(x):
        both.wait(60)
        return x

    def fn(x):
        return tl.host_call(meet, x + 1, result=VECTOR) + tl.host_call(meet, x * 2, result=VECTOR)

    assert tl.compile(fn, VECTOR, device=cpu)(np.ones(2, np.float32)).tolist() == [4, 4]


def test_a_host_call_raises_its_own_error_or_says_what_it_should_have_returned(cpu):
    def run(fn):
        tl.compile(lambda x: tl.host_call(fn, x, result=VECTOR), VECTOR, device=cpu)(floats(3))

    with pytest.raises(ZeroDivisionError):
        run(lambda x: 1 // 0)
    with pytest.raises(tl.InputError, match=r"must return float32 of shape \(3,\)"):
        run(lambda x: x[1:])


@pytest.mark.anyio
async def test_a_host_call_may_be_async(cpu):
    async def fetch(x):
        await anyio.lowlevel.checkpoint()
        return x * 2

    module = tl.compile(lambda x: tl.host_call(fetch, x, result=VECTOR) + 1, VECTOR, device=cpu)
    assert (await module.invoke(np.ones(2, np.float32))).tolist() == [3, 3]


def test_untraced_a_host_call_gets_copies_and_may_be_async():
    async def spoil(x):
        x += 1
        return x

    def fn(x):
        return tl.host_call(spoil, x, result=VECTOR) + x

    async def on_a_loop():
        fn(np.ones(1))

    assert fn(np.ones(1)) == 3
    with pytest.raises(tl.InputError, match="to_thread"):
        anyio.run(on_a_loop)


def count_down(k):
    return tl.while_loop(lambda c: c[0] > 0, lambda c: (c[0] - 1, c[1] + c[0]), (k, k * 0))[1]


@pytest.mark.anyio
async def test_a_thousand_loops_interleave_on_one_thread(cpu):
    module = tl.compile(count_down, NUMBER, device=cpu)
    trips = [*(20 + number % 20 for number in range(998)), 2]
    finished = []

    async def call(count):
        assert await module.invoke(count) == count * (count + 1) // 2
        finished.append(count)

    async with anyio.create_task_group() as endless:
        endless.start_soon(call, 2**62)
        await anyio.lowlevel.checkpoint()
        async with anyio.create_task_group() as tasks:
            for count in trips:
                tasks.start_soon(call, count)
        endless.cancel_scope.cancel()
    assert sorted(finished) == sorted(trips)
    await module.close()
    assert cpu.stats().live_bytes == 0


@pytest.mark.anyio
async def test_a_loop_that_never_ends_can_be_timed_out(cpu):
    module = tl.compile(
        lambda k: tl.while_loop(lambda c: c > 0, lambda c: c, k), NUMBER, device=cpu
    )
    with pytest.raises(TimeoutError):
        await module.invoke(1, timeout=0.05)
    assert await module.invoke(0) == 0
