import json
import os
from pathlib import Path

import anyio
import numpy as np
import pytest
from tokenizers import Tokenizer

import timelane as tl
from support.text_models import ANSWERS, SCRIPT, tiny_generator
from support.waiting import at_rest, until
from timelane.runtime.text.detokenizer import Detokenizer
from timelane.runtime.text.sampling import Sampler
from timelane.text import Generator, Reranker

pytestmark = pytest.mark.anyio

HELLO = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def device():
    with tl.Device(lanes=2) as device:
        yield device


@pytest.fixture(scope="module")
def generator(tmp_path_factory, device):
    return Generator(tiny_generator(tmp_path_factory.mktemp("generator")), device=device)


async def text_of(stream):
    return "".join([piece async for piece in stream])


async def test_pieces_are_whole_characters(generator):
    stream = generator.stream("?")
    assert [piece async for piece in stream] == list(SCRIPT)
    counts = stream.prompt_tokens, stream.completion_tokens
    assert (counts, stream.finish_reason) == ((1, len(SCRIPT.encode()) + 1), "stop")
    cut = generator.stream("?", max_tokens=7)
    assert (await text_of(cut), cut.finish_reason) == ("ab é", "length")
    assert await text_of(generator.stream("")) == f"?{SCRIPT}"
    assert await text_of(generator.stream([*b"7" * 300, *b"0"], 3)) == "123"


@pytest.mark.parametrize(
    ("stop", "expected", "reason"),
    [
        ("345", "12", "stop"),
        (["5", "34"], "12", "stop"),
        (["2346", "45"], "123", "stop"),
        ("1", "", "stop"),
        ("78", "123456", "stop"),
        ("789", "12345678", "length"),
        ("24", "12345678", "length"),
    ],
)
async def test_stop_strings_span_tokens(generator, stop, expected, reason):
    stream = generator.stream("0", max_tokens=8, stop=stop)
    assert (await text_of(stream), stream.finish_reason) == (expected, reason)


SPACE_A, B = 256, 257


@pytest.mark.parametrize(
    ("prompt", "tokens", "pieces"),
    [
        ([], [SPACE_A, B], ["a", "b"]),
        ([B], [SPACE_A, B], [" a", "b"]),
        ([*"駅駅駅".encode()], [*"駅é".encode(), SPACE_A], ["駅", "é", " a"]),
        ([*"b\ufffd".encode()], [B], ["b"]),
        ([], [*"駅".encode(), 0xE9, SPACE_A, B, 0xE9], ["駅", "\ufffd a", "b"]),
    ],
)
def test_a_sentencepiece_vocabulary_with_byte_fallback(prompt, tokens, pieces):
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁a": SPACE_A, "b": B}
    model = {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True}
    spec = {"version": "1.0", "model": model, "decoder": {"type": "Sequence", "decoders": decoders}}
    text = Detokenizer(Tokenizer.from_str(json.dumps(spec)).compile(), prompt, ())
    assert list(filter(None, [*map(text.add, tokens), text.flush()])) == pieces


async def test_a_seed_gives_the_same_text_alone_and_among_others(generator):
    texts = {}

    async def write(seed):
        texts[seed] = await text_of(generator.stream("0", 30, temperature=1.2, seed=seed))

    async with anyio.create_task_group() as tasks:
        for seed in range(-2, 6):
            tasks.start_soon(write, seed)
    together = dict(texts)
    await write(3)
    assert texts == together and len(set(texts.values())) > 6


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [
        (1, 1, [0.1, 0.5, 0, 0.3, 0.1]),
        (1, 0.7, [0, 0.625, 0, 0.375, 0]),
        (0.5, 1, np.array([1, 25, 0, 9, 1]) / 36),
        (1, 1e-9, [0, 1, 0, 0, 0]),
        (1e-320, 1, [0, 1, 0, 0, 0]),
    ],
)
def test_tokens_are_drawn_as_often_as_they_should_be(temperature, top_p, expected):
    logits = np.array([np.log(0.1), np.log(0.5), -np.inf, np.log(0.3), np.log(0.1)], "float32")
    sampler = Sampler(temperature, top_p, seed=0)
    counts = np.bincount([sampler.choose(logits) for _ in range(2000)], minlength=5)
    np.testing.assert_allclose(counts / 2000, expected, atol=0.03)
    assert list(counts > 0) == [share > 0 for share in expected]


async def test_every_way_of_leaving_frees_the_cache(generator, device):
    async for _ in generator.stream("0", 10**7):
        assert device.stats().live_bytes
        break
    assert device.stats().live_bytes == 0

    closed, ended, cancelled = (generator.stream("0", count) for count in (10**7, 3, 10**7))
    await anext(closed)
    await closed.aclose()
    await text_of(ended)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(text_of, cancelled)
        await until(lambda: cancelled.completion_tokens)
        tasks.cancel_scope.cancel()
    await at_rest(device)
    assert device.stats().live_bytes == 0
    assert await text_of(closed) == await text_of(cancelled) == ""


async def test_the_context_is_a_limit(tmp_path):
    generator = await Generator.load(tiny_generator(tmp_path, {"config.json": {"n_positions": 8}}))
    full = generator.stream("00000")
    assert (await text_of(full), full.finish_reason) == ("123", "length")
    with pytest.raises(tl.InputError, match="context of 8 tokens"):
        await text_of(generator.stream("0" * 8))
    assert await text_of(generator.stream("0" * 5000 + "5", 2, truncate=True)) == "67"


async def chat_with(folder, template, messages=HELLO):
    generator = Generator(tiny_generator(folder, {"chat_template.jinja": template}))
    ids, _ = await generator.read_prompt(messages, 1, False, ())
    return generator._tokenizer.decode(ids, skip_special_tokens=False)


def test_a_template_has_what_transformers_gives_it(tmp_path):
    template = (
        "{{ bos_token }}\n  {% for m in messages %}\n{% generation %}{{ m | tojson }}"
        "{% endgeneration %}{% break %}{% endfor %}{{ strftime_now('%%') }}{{ tools is none }}"
    )
    prompt = anyio.run(chat_with, tmp_path, template, [{"role": "user", "content": "<é>"}] * 2)
    assert prompt == '<s>\n{"role": "user", "content": "<é>"}%True'
    assert anyio.run(chat_with, tmp_path / "in config", None) == "<s>user:Hi?"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ raise_exception.__globals__.json }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{% if %}", "cannot read the chat template"),
    ],
)
def test_a_template_may_refuse_and_cannot_leave_the_sandbox(tmp_path, template, message):
    with pytest.raises(tl.Error, match=message):
        anyio.run(chat_with, tmp_path, template)


@pytest.mark.parametrize(
    "options",
    [
        *(
            {"prompt": each}
            for each in (None, b"a", [], ["a"], [{"role": "user"}], [999], "\ud800")
        ),
        *({"max_tokens": each} for each in (0, 1.5, None)),
        *({"temperature": each} for each in (-1, float("nan"), "1")),
        *({"top_p": 1.5}, {"seed": "a"}, {"stop": [""]}, {"stop": [1]}),
    ],
    ids=ascii,
)
def test_bad_arguments_are_refused(generator, options):
    with pytest.raises(tl.InputError):
        anyio.run(text_of, generator.stream(**{"prompt": "?", **options}))


def exported(name):
    if "TIMELANE_TEST_EXPORTS" not in os.environ:
        pytest.skip("`make test-models` exports this model")
    return Path(os.environ["TIMELANE_TEST_EXPORTS"], name)


@pytest.mark.models
@pytest.mark.parametrize("name", ["smollm2", "smollm2_optimum"])
def test_what_exporters_write_chats_as_in_transformers(name):
    generator = Generator(exported(name))
    for chat in ANSWERS["chats"]:
        stream = generator.stream(chat["messages"], ANSWERS["max_tokens"])
        assert anyio.run(text_of, stream) == chat["text"]


@pytest.mark.models
def test_what_optimum_writes_scores_as_the_cross_encoder():
    scores = anyio.run(Reranker(exported("optimum")).score, ANSWERS["query"], ANSWERS["documents"])
    np.testing.assert_allclose(scores, ANSWERS["scores"], atol=1e-4)
