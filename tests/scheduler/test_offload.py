"""Branches and loops inside command buffers: which go there, and that they mean the same there."""

import numpy as np
import pytest

import timelane as tl
from helpers.onnx_models import assert_matches, parse
from helpers.oracle import agree, floats
from helpers.schedules import ops_named, scheduled
from timelane.runtime.calls.replay import Replay
from timelane.scheduler.passes.flow.offload import MAX_COPIED_STATE

MATRIX, NUMBER = tl.Spec(("n", "m")), tl.Spec((), "int64")
CALLS = [(floats(n, m), np.int64(k)) for n, m, k in [(1, 1, 0), (4, 3, 1), (5, 70, 2), (2, 3, 5)]]
KINDS = [
    "cpu",
    "sim",
    *(pytest.param(kind, marks=pytest.mark.models) for kind in ("sync", "opaque")),
]


def repeat(times, body, carry):
    return tl.while_loop(lambda c: c[0] > 0, lambda c: (c[0] - 1, body(c[1])), (times, carry))[1]


def rotates_its_carries(x, k):
    return repeat(k, lambda c: (c[1], c[2], c[0] + 1), (x, x * 2, -x))


def reads_its_carry_backwards(x, k):
    return repeat(k, lambda c: c[::-1, ::-1] + x, x)


def carries_its_condition(x, k):
    def step(carry):
        return carry[1] > 1, carry[1] - 1, carry[2] * 2

    return tl.while_loop(lambda carry: carry[0], step, (k > 0, k, x))


def writes_in_place_in_one_arm(x, k):
    def mark(whole, row):
        whole[0] += row
        return whole

    def step(whole, row):
        return tl.cond(row[0] > 0, mark, lambda whole, row: whole, whole, row), whole[0, 0]

    return tl.scan(step, x, x)


def swaps_in_one_arm(x, k):
    return tl.cond(k > 1, lambda a, b: (a, b), lambda a, b: (b, a), x + 1, x * 2)


def scans_two_arrays_in_opposite_directions(x, k):
    return tl.scan(lambda c, rows: (c * rows[0] + rows[1], c), x[0], (x, x[::-1]))


def nests_three_deep(x, k):
    def inner(c, row):
        halved = repeat(k, lambda v: tl.cond(v[0] > 0, lambda: v / 2 - 1, lambda: v + row), c)
        return halved, halved.max()

    return repeat(k % 3, lambda v: tl.scan(inner, v, x)[0], x[0])


def branches_on_sizes(x, k):
    return tl.cond((x.shape[0] > 3) & (x.shape[1] != 3), lambda: x + x[3], lambda: -x)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "fn",
    [
        rotates_its_carries,
        reads_its_carry_backwards,
        carries_its_condition,
        writes_in_place_in_one_arm,
        swaps_in_one_arm,
        scans_two_arrays_in_opposite_directions,
        nests_three_deep,
        branches_on_sizes,
    ],
)
def test_it_is_one_submission_and_agrees_with_numpy(fn, kind, make_device):
    device = make_device(kind)
    module = agree(fn, [MATRIX, NUMBER], CALLS, device)
    entry = module.loaded.entry(None)
    assert all(isinstance(entry.bind(call)[1].plan, Replay) for call in CALLS)
    assert device.stats().live_bytes == 0
    assert not getattr(device, "problems", None)


@pytest.mark.parametrize(
    "body",
    [
        lambda v, k: tl.host_call(np.negative, v, result=tl.Spec(v.shape)),
        lambda v, k: v + v[v > 0].sum(),
        lambda v, k: np.concatenate([v, v]),
    ],
    ids=["a host call", "a size from data", "a carry that grows"],
)
def test_the_vm_keeps_a_loop_that_needs_the_host_but_not_the_loops_in_it(body, device):
    def fn(x, k):
        return repeat(k, lambda v: body(repeat(k, np.tanh, v), k), x)

    assert len(ops_named(scheduled(fn, MATRIX, NUMBER), "while")) == 1
    agree(fn, [MATRIX, NUMBER], CALLS, device)


def test_sizes_that_do_not_fit_an_arm_fail_only_the_calls_that_take_it(device):
    def fn(x, k):
        return tl.cond(k > 0, lambda: np.sort(x.reshape(-1, 7), 0)[2:].sum(), lambda: x.max())

    module = tl.compile(fn, MATRIX, NUMBER, device=device)
    assert not ops_named(scheduled(fn, MATRIX, NUMBER), "if")
    assert module(np.ones((2, 3), "f4"), 0) == 1
    with pytest.raises(tl.InputError, match=r"test_offload\.py.*reshape"):
        module(np.ones((2, 3), "f4"), 1)
    assert module(np.ones((3, 7), "f4"), 1) == 7


def test_an_arm_that_the_sizes_rule_out_takes_no_memory(make_device):
    def fn(x):
        return tl.cond(x.shape[0] < 100, lambda: np.sort(x[:, None] * x)[:, 0], lambda: x + 1)

    device = make_device("cpu", memory_limit=1 << 20)
    agree(fn, [tl.Spec("n")], [(floats(9),), (floats(50_000),)], device)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("width", [2, MAX_COPIED_STATE // 8], ids=["copied", "logged"])
def test_writes_to_state_in_and_around_a_loop_roll_back(width, kind, make_device):
    table, count = tl.State(np.zeros((4, width), np.int64)), tl.State(np.zeros(3, np.int64))

    def add(state, at):
        held = state.get()
        held[at] += 1
        state.set(held)

    def step(carry, row):
        tl.cond(row != 0, lambda: add(table, (row, 0)), lambda: None)
        return carry, None

    def fn(rows, last):
        add(count, 0)
        tl.scan(step, 0, rows)
        add(count, table.get()[0, 0] + 1)
        return table.get()[:, 0], count.get() + count.get()[last] * 0

    specs = tl.Spec("n", "int64"), NUMBER
    assert len(ops_named(scheduled(fn, *specs), "for")) == (width > 2)
    module = tl.compile(fn, *specs, device=make_device(kind))
    module(np.array([0, 1]), 0)
    for rows, last in (([2, 2, 9, 3], 0), ([2, 3], 9)):
        with pytest.raises(tl.InputError, match="index 9"):
            module(np.array(rows), last)
    assert [each.tolist() for each in module(np.array([3]), 0)] == [[0, 1, 0, 1], [2, 2, 0]]


COUNTED_LOOP = """g (float[n, m] x, int64 limit) => (float[m] last, float[k, m] rows) {{
    zero = Constant <value = int64 {{0}}> ()
    yes = Constant <value = bool {{1}}> ()
    shape = Shape(x)
    length = Gather(shape, zero)
    first = Gather(x, zero)
    last, rows = Loop({limit}, yes, first) <body =
        b (int64 i, bool on, float[m] h) => (bool go, float[m] next, float[m] row) {{
            go = Identity({flag})
            item = Gather(x, i)
            row = Add(item, h)
            next = Tanh(row)
        }}>
}}"""


@pytest.mark.parametrize("flag", ["on", "yes"])
@pytest.mark.parametrize("limit", ["length", "limit"])
def test_an_onnx_loop_that_only_counts_stacks_its_rows_on_the_lanes(limit, flag, device):
    model = parse(COUNTED_LOOP.format(limit=limit, flag=flag))
    assert not ops_named(scheduled(model), "for", "while")
    calls = ({"x": floats(n, 3), "limit": np.array(k)} for n, k in [(1, 1), (6, 4)])
    assert_matches(model, *calls, device=device)


@pytest.mark.parametrize(
    ("first", "append", "ending"),
    [
        ("SequenceEmpty()", "SequenceInsert", "ConcatFromSequence<axis=1, new_axis=1>"),
        ("Identity(x)", "Concat<axis=1>", "Identity"),
    ],
    ids=["a sequence", "a tensor"],
)
def test_an_onnx_loop_that_only_appends_runs_on_the_lanes(first, append, ending, device):
    model = parse(
        f"""g (float[n, m] x) => (last, all) {{
            count = Size(x)
            start = {first}
            last, grown = Loop(count, , x, start) <body =
                b (int64 i, bool on, h, earlier) => (bool go, next, longer) {{
                    go = Identity(on)
                    next = Tanh(h)
                    longer = {append}(earlier, next)
                }}>
            all = {ending}(grown)
        }}"""
    )
    assert not ops_named(scheduled(model), "for", "while")
    calls = ({"x": floats(n, 3)} for n in (1, 4))
    assert_matches(model, *calls, device=device)
