"""Outputs that feed an instance's next call, and caches that grow in place."""

import functools
import math
import mmap
import os
import pickle

import anyio
import numpy as np
import onnx.parser
import pytest

import timelane as tl
from helpers import decoders
from helpers.kinds import PAGED
from helpers.streams import ROW, counter, decoder, history, rows
from helpers.waiting import at_rest, closed_fence, outcome
from helpers.workloads import together

pytestmark = pytest.mark.anyio

FORMS = [decoders.plain, decoders.grouped, decoders.merged]


def close_to(answer, expected):
    np.testing.assert_allclose(answer, expected, rtol=1e-4, atol=2e-4)


async def test_an_output_feeds_the_next_call_of_its_own_instance(any_device):
    module = counter(any_device)
    assert (list(module.inputs), list(module.outputs)) == (["amount", "total"], ["before"])
    assert (await module.invoke([1, 2])).tolist() == [0, 0]
    assert (await module.instance().invoke([5])).tolist() == [0]
    assert (await module.invoke({"amount": [1, 1]})).tolist() == [1, 2]
    assert (await module.invoke([1], [70])).tolist() == [70]
    assert (await module.invoke([1], None, named=True))["before"].tolist() == [71]
    with pytest.raises(tl.InputError, match="'total'"):
        await module.invoke([1, 2])
    with pytest.raises(tl.InputError, match="'amount' is missing"):
        await module.invoke({"total": [1]})
    assert module([0]).tolist() == [72]


async def test_queued_calls_each_get_what_the_one_before_leaves(any_device, small_caches):
    module, start, broken = history(any_device), closed_fence(), closed_fence()
    calls = [module.submit(rows(1), wait=start), module.submit(rows(9), wait=broken)]
    calls += [module.submit(rows(count, 10)) for count in (2, 0, 7)]
    broken.fail(KeyError())
    start.signal()
    assert isinstance(await outcome(calls.pop(1)), tl.Error)
    assert [(await call).item() for call in calls] == [1, 21, 21, 91]


async def test_a_cache_that_is_passed_is_copied_and_never_written(any_device, small_caches):
    module, past = history(any_device), rows(3, batch=2)
    for given in (past, past.astype(np.float64), any_device.queue().call(lambda: past)):
        assert (await module.invoke(rows(1, 5, 2), given)).tolist() == [8, 8]
        assert (await module.invoke(rows(9, 1, 2))).tolist() == [17, 17]
    np.testing.assert_array_equal(past, rows(3, batch=2))


async def test_a_failed_or_cancelled_step_leaves_the_cache_as_it_was(any_device, small_caches):
    def step(row, index, past):
        present = np.concatenate([past, row])
        return {"picked": present[index] + present.sum(), "present": present}

    specs = tl.Spec(("new",)), tl.Spec((), "int64"), tl.Spec(("old",))
    module = tl.compile(step, *specs, device=any_device, carry={"past": "present"})
    for count in range(1, 7):
        assert await module.invoke([1], 0) == count + 1
        with pytest.raises(tl.InputError, match="99"):
            await module.invoke([np.nan] * count, 99)
        with anyio.CancelScope() as scope:
            scope.cancel()
            await module.invoke([np.nan], 0)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", ["cpu", "opaque"])
def test_decoders_match_onnxruntime(form, kind, make_device, small_caches):
    model = form()
    module = (
        decoder(form)
        if kind == "cpu"
        else tl.compile(model, carry="auto", device=make_device(kind))
    )
    assert list(module.outputs) == ["logits"]
    for batch, lengths in ((1, [5, 1, 1, 200, 1, 3]), (2, [4, 1, 1])):
        stream, steps = module.instance(), decoders.tokens(lengths, batch=batch)
        for feed, logits in zip(
            decoders.feeds(model, steps), decoders.by_hand(model, steps), strict=True
        ):
            close_to(stream(feed), logits)


@pytest.mark.parametrize("form", FORMS)
def test_no_tensor_of_a_step_is_as_large_as_the_cache(form):
    stream, device = decoder(form).instance(), decoder(form).loaded.device
    *prompts, token = decoders.feeds(form(), decoders.tokens([400, 400, 1]))
    for feed in prompts:
        stream(feed)
    device.device_state.budget.peak = before = device.stats().live_bytes
    stream(token)
    assert device.device_state.budget.peak - before < 800 * decoders.GROUPS * decoders.WIDTH * 4 / 4


@pytest.mark.parametrize("form", FORMS[:2])
def test_a_float16_cache_stays_narrow_and_grows_in_place(form, cpu):
    stream = tl.compile(decoders.in_float16(form()), carry="auto", device=cpu)
    steps = decoders.tokens([800, 1, 1])
    for feed, logits in zip(
        decoders.feeds(form(), steps), decoders.by_hand(form(), steps), strict=True
    ):
        cpu.device_state.budget.peak = before = cpu.stats().live_bytes
        assert np.abs(stream(feed) - logits).mean() < 0.005 * np.abs(logits).mean()
    assert 0 <= before - 2 * 801 * decoders.GROUPS * decoders.WIDTH * 2 < 2 * mmap.PAGESIZE
    assert cpu.stats().peak_bytes - before < before / 4


@pytest.mark.parametrize("form", FORMS)
async def test_a_stream_is_the_same_bit_for_bit_alone_and_among_others(form):
    texts = [list(decoders.feeds(form(), decoders.tokens([300 + n, 1, 1], n))) for n in range(6)]

    async def run(feeds):
        stream = decoder(form).instance()
        return [await stream.invoke(feed) for feed in feeds]

    alone = [await run(feeds) for feeds in texts]
    np.testing.assert_equal(await together(*(functools.partial(run, t) for t in texts)), alone)


def test_a_merged_decoder_starts_again_when_it_is_told_to():
    model, stream = decoders.merged(), decoder(decoders.merged).instance()
    for batch in (1, 2):
        steps = decoders.tokens([2, 1, 1], batch=batch)
        pairs = zip(decoders.feeds(model, steps), decoders.by_hand(model, steps), strict=True)
        for number, (feed, logits) in enumerate(pairs):
            close_to(stream(feed | {"use_cache_branch": [number > 0]}), logits)


def test_grouped_attention_refuses_a_mask_that_is_not_that_of_an_append():
    stream, ids = decoder(decoders.grouped).instance(), np.array([[1, 2]])
    first = stream(ids, [[1, 1]])
    with pytest.raises(tl.InputError, match="has 2 positions and the call adds 2"):
        stream(ids, [[1, 1]])
    with pytest.raises(tl.InputError, match="takes no 0 in the mask"):
        stream(ids, [[1, 1, 1, 0]])
    expected = decoders.by_hand(decoders.grouped(), [ids, ids])
    close_to([first, stream(ids, [[1] * 4])], expected)


@pytest.mark.parametrize(
    "names",
    [
        ("past_key_values_key_0", "present_key_0", "past_key_values_value_0", "present_value_0"),
        ("past_key_self_0", "present_key_self_0", "past_value_self_0", "present_value_self_0"),
        ("past_key_values_0_0", "cat_7", "past_key_values_0_1", "cat_8"),
    ],
)
def test_auto_knows_the_names_of_other_exporters(names, make_device):
    own = ("past_key", "present_key", "past_value", "present_value")
    model = decoders.plain(dict(zip(own, names, strict=True)))
    stream = tl.compile(model, carry="auto", outputs=["logits"], device=make_device("reference"))
    steps = decoders.tokens([2, 1])
    close_to([stream(ids) for ids in steps][-1], decoders.by_hand(model, steps)[-1])


@pytest.mark.parametrize(
    ("carry", "problem"),
    [
        ({"past": "logits"}, "no input 'past'"),
        ({"past_key_values.0.key": "present"}, "no output 'present'"),
        ({"past_key_values.0.key": "logits"}, "cannot have the type"),
        (dict.fromkeys(["input_ids", "past_key_values.0.key"], "present.0.key"), "only once"),
    ],
)
def test_a_wrong_pair_is_refused_with_what_the_model_has(carry, problem):
    with pytest.raises(tl.CompileError, match=rf"{problem}.*'input_ids'.*'present.0.value' \(f32"):
        tl.compile(decoders.plain(), carry=carry)


def test_what_cannot_be_carried_is_refused():
    with pytest.raises(tl.CompileError, match=r"no input named .past.*'x'"):
        tl.compile(lambda x: -x, tl.Spec(()), carry="auto")
    with pytest.raises(tl.InputError, match="carry= takes"):
        tl.compile(lambda x: -x, tl.Spec(()), carry=["x"])
    inner = decoder(decoders.plain)
    with pytest.raises(tl.CompileError, match="cannot be part of a traced function"):
        tl.compile(lambda ids: inner(ids), tl.Spec((1, 1), "int64"))


@pytest.mark.parametrize("form", FORMS)
def test_it_saves_and_pickles_with_its_cache(form, tmp_path):
    stream = decoder(form).instance()
    first, *others = decoders.feeds(form(), decoders.tokens([4, 1, 2]))
    opening = stream(first)
    stream.save(tmp_path / "fresh.tlm")
    stream.save(tmp_path / "begun.tlm", state=True)
    begun = tl.compile(tmp_path / "begun.tlm")
    copies = [pickle.loads(pickle.dumps(stream)), begun, begun.instance()]
    np.testing.assert_array_equal(tl.compile(tmp_path / "fresh.tlm")(first), opening)
    for feed in others:
        np.testing.assert_array_equal([copy(feed) for copy in copies], [stream(feed)] * 3)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.posix
def test_a_forked_child_appends_to_its_own_copy(cpu):
    module = history(cpu)
    module(rows(2))
    if (child := os.fork()) == 0:
        os._exit(int(module(rows(1, 40)).item()))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 42
    assert module(rows(1)).item() == 3


@pytest.mark.parametrize("any_kind", PAGED)
async def test_a_cache_counts_by_its_length_until_its_stream_is_gone(any_device):
    module, page = history(any_device), mmap.PAGESIZE

    def pages(count):
        return math.ceil(count * ROW / page) * page

    closed, dropped = module.instance(), module.instance()
    for count in range(1, 4):
        await closed.invoke(rows(1))
        await dropped.invoke(rows(2))
        await at_rest(any_device)
        assert any_device.stats().live_bytes == pages(count) + pages(2 * count)
    await closed.close()
    assert any_device.stats().live_bytes == pages(6)
    del dropped
    assert any_device.stats().live_bytes == 0


@pytest.mark.parametrize("any_kind", PAGED)
async def test_a_stream_that_runs_out_of_room_fails_alone(any_kind, make_device):
    device = make_device(any_kind, memory_limit=100 * ROW)
    module = history(device)
    streams = [module.instance() for _ in range(8)]

    async def fill(stream):
        held = 0
        while not isinstance(result := await outcome(stream.invoke(rows(4))), tl.OutOfMemory):
            held += 4
            assert result == held
        assert "streams carry" in str(result)
        return held

    held = await together(*(functools.partial(fill, stream) for stream in streams))
    assert 90 <= sum(held) <= 100 and device.stats().peak_bytes <= 100 * ROW
    await streams[np.argmax(held[1:]) + 1].close()
    assert await streams[0].invoke(rows(4)) == held[0] + 4


def _in_a_branch(x, past):
    return tl.cond(x.sum() > 0, lambda: np.concatenate([past * 0.5, x]), lambda: past)


def _in_a_loop(x, past):
    def grow(pair):
        return pair[0] + 1, np.concatenate([pair[1], x])

    return tl.while_loop(lambda pair: pair[0] < 2, grow, (0, past))[1]


GROWTH = {
    "in a branch": _in_a_branch,
    "in a loop": _in_a_loop,
    "as a set": lambda x, past: np.unique(np.concatenate([x, past])),
    "by a count from the data": lambda x, past: np.concatenate([past, x[x > 0]]),
    "at the front": lambda x, past: np.concatenate([x, past]),
    "twice": lambda x, past: np.concatenate([np.concatenate([past, x]), x * 2]),
}


@pytest.mark.parametrize("grow", GROWTH.values(), ids=GROWTH)
def test_what_grows_in_any_way_starts_empty(grow, cpu):
    def step(x, past):
        present = grow(x, past)
        return {"all": present * 1, "present": present}

    stream = tl.compile(step, tl.Spec("n"), tl.Spec("p"), carry={"past": "present"}, device=cpu)
    past = np.zeros(0, np.float32)
    for x in map(np.float32, ([1, -2, 3], [-5], [4, 4])):
        past = grow(x, past)
        assert stream(x).tolist() == past.tolist()


def test_two_inputs_may_be_fed_by_one_value(cpu):
    def step(x, keys, values):
        both = np.concatenate([keys, x])
        return {"old": np.stack([keys.sum(), values.sum()]), "k": both, "v": both}

    specs = tl.Spec("n"), tl.Spec("p"), tl.Spec("q")
    stream = tl.compile(step, *specs, carry={"keys": "k", "values": "v"}, device=cpu)
    assert [stream([x]).tolist() for x in (1, 2, 4)] == [[0, 0], [1, 1], [3, 3]]


BROADCAST = {
    "directly": "next = Add(state, x)",
    "in a branch": """next = If(flag) <
        then_branch = one () => (float[] y) { y = Add(state, x) },
        else_branch = other () => (float[] z) { z = Sub(state, x) }>""",
    "in a loop": """once = Constant<value_int = 1>()
        next = Loop(once, flag, state) <body = step (int64 i, bool go, float[] s)
            => (bool on, float[] t) { on = Identity(go)  t = Add(s, x) }>""",
}


@pytest.mark.parametrize("body", BROADCAST.values(), ids=BROADCAST)
def test_an_unnamed_batch_that_only_broadcasts_starts_as_the_batch(body, cpu):
    model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["" : 18]>
        cell (float[?, 2] x, float[?, 2] state, bool flag) => (float[] seen, float[] next) {{
            {body}
            seen = Neg(next)
        }}""")
    stream, x = tl.compile(model, carry={"state": "next"}, device=cpu), np.ones((3, 2))
    assert [stream(x, True).tolist() for _ in range(2)] == [(-x).tolist(), (-2 * x).tolist()]
