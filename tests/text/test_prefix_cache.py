"""The prefix cache, admission and prompt lookup, none of which may change a text."""

import asyncio
import threading
from functools import partial

import anyio
import numpy as np
import onnx
import pytest

import timelane as tl
from helpers.checkpoints import tiny_llama
from helpers.text_models import WORDS, text_of, tiny_generator
from helpers.waiting import at_rest
from timelane.testing import explore
from timelane.text import Generator, cache, lookup, scheduler
from timelane.text.decoder import Decoder

pytestmark = pytest.mark.anyio

LIMIT = 1 << 20


def ids(seed, count):
    return np.random.default_rng(seed).integers(0, 256, count).tolist()


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """A token's keys and values take 320 bytes."""
    config = {"max_position_embeddings": 8192, "eos_token_id": None}
    with tl.Device(lanes=2, memory_limit=LIMIT) as device:
        yield Generator(tiny_llama(tmp_path_factory.mktemp("llama"), config), device=device)


@pytest.fixture
def generator(llama):
    llama.clear_cache()
    return llama


@pytest.fixture
def calls(monkeypatch):
    """The number of tokens in each call of a decoder."""
    counts, extend = [], Decoder.extend
    monkeypatch.setattr(Decoder, "extend", lambda *a: counts.append(len(a[3])) or extend(*a))
    return counts


async def finished(generator, prompt, count=6, **options):
    options = {"temperature": 1, "seed": 0} | options
    await text_of(stream := generator.stream(prompt, count, **options))
    return stream


async def together(generator, prompts, count=6):
    streams = {}

    async def run(index):
        streams[index] = await finished(generator, prompts[index], count)

    async with anyio.create_task_group() as tasks:
        for index in range(len(prompts)):
            tasks.start_soon(run, index)
    return [streams[index]._ids.tolist() for index in range(len(prompts))]


async def alone(generator, prompt, count=6):
    generator.clear_cache()
    return (await finished(generator, prompt, count))._ids.tolist()


async def test_a_turn_reads_only_what_is_new_and_gives_the_same_bits(generator):
    history = (await finished(generator, ids(0, 200)))._ids.tolist()
    for prompt, known in [(history + ids(1, 9), 205), (history[:150], 149), (history[:9], 0)]:
        cached = await finished(generator, prompt, logprobs=3)
        fresh = await finished(generator, prompt, logprobs=3, cache_salt=str(known))
        assert (cached.cached_tokens, fresh.cached_tokens) == (known, 0)
        assert cached.logprobs == fresh.logprobs
    assert (await finished(generator, history[:150], cache_salt="149")).cached_tokens == 149


def test_quantised_weights_halve_the_cache_and_keep_its_bits(tmp_path):
    folder, held = tiny_llama(tmp_path, {"max_position_embeddings": 8192}), {}
    for weights in (None, "int8"):
        with tl.Device(lanes=2) as device:
            generator = Generator(folder, device=device, weights=weights)
            run = partial(anyio.run, partial(finished, logprobs=3), generator, ids(0, 2000))
            fresh, cached = run(), run()
            assert (cached.cached_tokens, cached.logprobs) == (1999, fresh.logprobs)
            held[weights] = device.stats().live_bytes
    assert held["int8"] < 0.6 * held[None]


async def test_a_prefix_that_is_being_read_is_read_once(generator, calls):
    prompts = [[*ids(0, 300), end] for end in range(4)]
    texts = await together(generator, prompts)
    assert sum(calls) == 300 + 4 * 6
    assert texts == [await alone(generator, prompt) for prompt in prompts]


@pytest.mark.parametrize("share", [scheduler.ADMITTED_SHARE, 99], ids=["queued", "paused"])
async def test_three_times_what_memory_holds_is_all_answered(generator, monkeypatch, calls, share):
    monkeypatch.setattr(scheduler, "ADMITTED_SHARE", share)
    prompts = [ids(seed, 900) for seed in range(11)]
    texts = await together(generator, prompts)
    assert share < 1 or sum(calls) > 11 * 905
    assert texts == [await alone(generator, prompt) for prompt in prompts]
    generator.clear_cache()
    await at_rest(device := generator.module.device)
    assert (device.stats().live_bytes, device.stats().peak_bytes <= LIMIT) == (0, True)


async def test_a_stream_that_nobody_reads_gives_way_and_goes_on(generator, monkeypatch):
    monkeypatch.setattr(scheduler, "PATIENCE_SECONDS", 0.01)
    monkeypatch.setattr(scheduler, "ADMITTED_SHARE", 0.1)
    unread = generator.stream(ids(0, 200), 30, temperature=1, seed=0)
    await anext(unread)
    await finished(generator, ids(1, 200))
    assert unread._cache._entry.instance is None
    await text_of(unread)
    assert unread._ids.tolist() == await alone(generator, ids(0, 200), 30)


@pytest.mark.parametrize("length", [3275, 4000])
def test_a_text_that_cannot_fit_alone_fails_and_spoils_nothing(generator, length):
    with pytest.raises(tl.OutOfMemory):
        anyio.run(finished, generator, ids(0, length))
    assert anyio.run(finished, generator, ids(1, 900)).completion_tokens == 6


async def test_a_text_that_fits_alone_fits_whatever_it_forks(generator):
    """A branch has little room to grow in, and moving it takes its memory twice."""
    text = ids(0, 2900)
    expected = await alone(generator, text)
    generator.clear_cache()
    await finished(generator, text[:1400] + ids(1, 9), 1)
    assert (await finished(generator, text))._ids.tolist() == expected


async def test_the_cache_leaves_room_for_other_modules_while_streams_run(generator):
    device, running = generator.module.device, generator.stream(ids(0, 9), 99)
    await anext(running)
    for seed in range(1, 12):
        await finished(generator, ids(seed, 300))
        assert device.stats().live_bytes <= scheduler.ADMITTED_SHARE * LIMIT
    assert device.stats().live_bytes > scheduler.CACHED_SHARE * LIMIT
    await running.aclose()


async def test_the_least_recently_used_text_goes_first(generator, monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_CACHED", 2)
    seeds = [0, 1, 0, 2, 0, 1]
    found = [(await finished(generator, ids(seed, 40))).cached_tokens for seed in seeds]
    assert found == [0, 0, 39, 0, 39, 0]


def test_the_cache_gives_way_to_another_model(generator, monkeypatch):
    monkeypatch.setattr(scheduler, "CACHED_SHARE", 1)
    device = generator.module.device
    other = tl.compile(lambda x: np.sort(x + 1)[:1], tl.Spec("n"), device=device)
    for seed in range(3):
        anyio.run(finished, generator, ids(seed, 700))
    values = np.zeros(LIMIT // 16, "float32")
    with pytest.raises(tl.OutOfMemory):
        other(values)
    assert anyio.run(scheduler.evicting, device, lambda: other.invoke(values)) == 1


def test_threads_share_the_cache_and_the_queue(generator):
    prompts, texts = [ids(0, 100) + ids(seed, 800) for seed in range(1, 7)], {}

    def run(start):
        texts[start] = anyio.run(together, generator, prompts[start : start + 2])

    threads = [threading.Thread(target=run, args=(start,)) for start in (0, 2, 4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert texts[0] + texts[2] + texts[4] == [anyio.run(alone, generator, p) for p in prompts]


async def test_guesses_save_steps_and_change_no_bit(generator, monkeypatch, calls):
    # A few likely tokens make a text that often repeats itself, but not always.
    options = {"logit_bias": {1: 11, 2: 7, 3: 7}, "logprobs": 2}
    guessed = await finished(generator, ids(0, 20), 150, **options)
    steps, computed = len(calls), sum(calls)
    monkeypatch.setattr(cache, "MAX_STREAMS_TO_GUESS", 0)
    plain = await finished(generator, ids(0, 20), 150, cache_salt="other", **options)
    assert guessed.logprobs == plain.logprobs
    assert steps < len(calls) - steps == 150
    assert computed > 20 + 150, "no guess was wrong"


def test_a_guess_follows_the_longest_match():
    text = np.array([*b"xabcd1 yabcd2 bcd3 xabcd"])
    assert bytes(lookup.continuation(text).tolist()) == b"1 yabcd"
    assert not len(lookup.continuation(np.array([*b"ab1ab"])))


def test_a_model_whose_logits_depend_on_its_calls_is_not_cached(tmp_path):
    graph = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["" : 17]>
        m (int64[b, n] input_ids, float[b, p] past) => (float[b, n, {WORDS}] logits,
                                                        float[b, t] present) {{
            new = Cast<to = 1>(input_ids)
            present = Concat<axis = 1>(past, new)
            scale = ReduceMean(new)
            rows = Gather(table, input_ids)
            logits = Mul(rows, scale)
        }}""")
    table = np.eye(WORDS, dtype="float32")
    graph.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    generator = Generator(tiny_generator(tmp_path, {"model.onnx": graph}))
    assert [anyio.run(finished, generator, "a" * 99).cached_tokens for _ in "12"] == [0, 0]


def test_a_dropped_generator_frees_its_cache(tmp_path):
    with tl.Device(lanes=1) as device:
        generator = Generator(tiny_generator(tmp_path), device=device)
        anyio.run(text_of, generator.stream("0" * 99, 2))
        assert device.stats().live_bytes
        del generator
        assert device.stats().live_bytes == 0


@pytest.mark.parametrize("seeds", [8, pytest.param(300, marks=pytest.mark.models)])
def test_no_schedule_or_cancellation_changes_a_text_or_leaks(generator, monkeypatch, seeds):
    monkeypatch.setattr(scheduler, "ADMITTED_SHARE", 99)
    prompts = [ids(0, 140) + ids(seed, 20) for seed in (1, 1, 2)] + [ids(3, 140), ids(4, 140)]
    expected = [anyio.run(alone, generator, prompt, 3) for prompt in prompts]
    generator.clear_cache()

    async def chat(index):
        assert (await finished(generator, prompts[index], 3))._ids.tolist() == expected[index]

    async def chats(device):
        try:
            for result in await asyncio.gather(*map(chat, range(5)), return_exceptions=True):
                if isinstance(result, Exception):
                    raise result
        finally:
            generator.clear_cache()

    asyncio.run(explore(chats, seeds=seeds, cancel_rate=0.03, memory_limit=LIMIT // 4))
