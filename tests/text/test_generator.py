import json
import os
import threading
from pathlib import Path

import anyio
import numpy as np
import onnx
import pytest

import timelane as tl
from helpers.text_models import (
    ANSWERS,
    END,
    SCRIPT,
    START,
    WORDS,
    byte_tokenizer,
    text_of,
    tiny_generator,
)
from helpers.waiting import at_rest, until
from timelane.text import Generator, Reranker, decoder, sampling
from timelane.text.detokenizer import Detokenizer
from timelane.text.sampling import Sampler, Sampling
from timelane.text.tokenizer import from_json

pytestmark = pytest.mark.anyio

HELLO = [{"role": "user", "content": "Hi"}]
WRAPPING = byte_tokenizer(wraps=True)


@pytest.fixture(scope="module")
def device():
    with tl.Device(lanes=2) as device:
        yield device


@pytest.fixture(scope="module")
def generator(tmp_path_factory, device):
    return Generator(tiny_generator(tmp_path_factory.mktemp("generator")), device=device)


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


SPACE_A, B, SPACE = 256, 257, 258


@pytest.mark.parametrize(
    ("prompt", "tokens", "pieces"),
    [
        ([], [SPACE_A, B], ["a", "b"]),
        ([B], [SPACE_A, B], [" a", "b"]),
        ([SPACE], [SPACE_A], [" a"]),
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
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    vocabulary |= {"▁a": SPACE_A, "b": B, "▁": SPACE}
    model = {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True}
    spec = {"version": "1.0", "model": model, "decoder": {"type": "Sequence", "decoders": decoders}}
    text = Detokenizer(from_json(json.dumps(spec)).decode, prompt, (), {})
    assert list(filter(None, [*map(text.add, tokens), text.flush()])) == pieces


async def test_a_run_of_replacement_characters_is_not_held_for_ever(generator):
    text = Detokenizer(generator._tokenizer.decode, [], (), {})
    written = b"\xff" * 20 + "\ufffd".encode() * 20
    shown = "".join(map(text.add, written))
    assert len(shown) > 36
    assert shown + "".join(map(text.add, "駅".encode())) == "\ufffd" * 40 + "駅"


def configured(folder, settings, **files):
    files["generation_config.json"] = {"eos_token_id": END} | settings
    return Generator(tiny_generator(folder, files))


@pytest.mark.parametrize(
    ("stop", "expected"), [("<s>", "12"), ("2<s>?", "1"), ("<s>x", "12?ab"), ("2?", "1")]
)
async def test_a_stop_string_may_spell_a_special_token(tmp_path, stop, expected):
    generator = configured(tmp_path, {"sequence_bias": [[[ord("2"), START], 9.0]]})
    assert await text_of(generator.stream("0", 6, stop=stop)) == expected


@pytest.mark.parametrize(
    ("settings", "options", "expected"),
    [
        ({"do_sample": True, "temperature": 99}, {}, "1234"),
        ({"do_sample": True, "top_k": 1}, {"temperature": 99}, "1234"),
        ({"do_sample": True, "temperature": 99, "top_p": 0.001}, {"temperature": None}, "1234"),
        ({"do_sample": False, "temperature": 99}, {"temperature": None}, "1234"),
        ({"min_p": 0.99}, {"temperature": 99}, "1234"),
        ({"typical_p": 0.5, "max_new_tokens": 1, "num_beams": 1}, {}, "1234"),
        ({"suppress_tokens": [ord("3")]}, {}, "12\0\0"),
        ({"bad_words_ids": [[*b"23"], [*b"01"], [*b"92"]]}, {}, "\0\0\0\0"),
        ({"repetition_penalty": 2, "sequence_bias": [[[ord("x")], 5.0]]}, {"prompt": "20"}, "1xyz"),
        ({"stop_strings": "3"}, {}, "12"),
        ({"eos_token_id": ord("2")}, {}, "1"),
        ({"eos_token_id": ord("2"), "min_new_tokens": 2}, {}, "1\0\0\0"),
    ],
)
def test_it_follows_generation_config(tmp_path, settings, options, expected):
    stream = configured(tmp_path, settings).stream(**{"prompt": "0", "max_tokens": 4} | options)
    assert anyio.run(text_of, stream) == expected


def test_the_settings_of_a_genai_export(tmp_path):
    search = {"do_sample": False, "top_k": 1, "no_repeat_ngram_size": 1, "max_length": 9}
    config = {"model": {"context_length": 9, "eos_token_id": [ord("3")]}, "search": search}
    files = {"generation_config.json": None, "genai_config.json": config}
    generator = Generator(tiny_generator(tmp_path, files))
    assert generator.max_length == 9
    assert anyio.run(text_of, generator.stream("0")) == "12"
    assert anyio.run(text_of, generator.stream("20", 2)) == "1\0"
    assert anyio.run(text_of, generator.stream("0", temperature=99, seed=0)) != "12"


def test_a_caller_overrides_generation_config(tmp_path):
    generator = configured(tmp_path, {"temperature": 99, "top_k": 1})
    own, free = (generator.stream("0", 9, None, seed=0, top_k=k) for k in (None, 0))
    assert anyio.run(text_of, own) == "123456789" != anyio.run(text_of, free)


@pytest.mark.parametrize(
    "settings",
    [{"num_beams": 4}, {"new_idea": 1}, {"top_p": 7}, {"top_k": "5"}, {"bad_words_ids": [[]]}],
    ids=str,
)
def test_a_setting_that_is_not_applied_is_refused_by_name(tmp_path, settings):
    with pytest.raises(tl.CompileError, match=rf"generation_config\.json.* {next(iter(settings))}"):
        configured(tmp_path, settings)


def test_a_setting_for_sampling_is_refused_when_it_would_act(tmp_path):
    with pytest.raises(tl.InputError, match="typical_p"):
        configured(tmp_path, {"typical_p": 0.5}).stream("0", temperature=1)


def test_a_chat_also_stops_at_the_token_that_ends_a_turn(tmp_path):
    template = {"chat_template": "{{ messages[0].content + eos_token }}?", "eos_token": "</s>"}
    generator = configured(tmp_path, {"eos_token_id": 1}, **{"tokenizer_config.json": template})
    streams = generator.stream(HELLO), generator.stream("?")
    assert [anyio.run(text_of, stream).rstrip("\0") for stream in streams] == [SCRIPT] * 2
    assert [stream.finish_reason for stream in streams] == ["stop", "length"]


async def test_sampling_from_a_large_vocabulary_is_on_a_thread(generator, monkeypatch):
    threads, choose = [], Sampler.choose
    monkeypatch.setattr(sampling, "LOGITS_ON_LOOP", WORDS - 1)
    monkeypatch.setattr(
        Sampler, "choose", lambda *a: threads.append(threading.get_ident()) or choose(*a)
    )
    await text_of(generator.stream("0", 1))
    await text_of(generator.stream("0", 1, temperature=1, top_p=0.9))
    assert threads[0] == threading.get_ident() != threads[1]


async def test_prompts_take_turns_to_hold_their_logits(generator, monkeypatch):
    running, most, invoke = [], [], tl.Module.invoke

    async def counted(*arguments, **options):
        running.append(None)
        most.append(len(running))
        try:
            await anyio.wait_all_tasks_blocked()
            return await invoke(*arguments, **options)
        finally:
            running.pop()

    monkeypatch.setattr(tl.Module, "invoke", counted)
    monkeypatch.setattr(decoder, "LOGITS_BYTES", 2 * decoder.PROMPT_CHUNK * WORDS * 4)
    generator.clear_cache()
    streams = [generator.stream(str(n) * 2 * decoder.PROMPT_CHUNK, 1) for n in range(5)]
    async with anyio.create_task_group() as tasks:
        for stream in streams:
            tasks.start_soon(text_of, stream)
    assert (len(most), max(most)) == (10, 2)


def long_rope_generator(folder, switch):
    """A key is 1 if it was made for a text of up to `switch` tokens. After such a key the model
    writes "s", and otherwise "l". Its config has the switch at 200.
    """
    graph = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["" : 17]>
        m (int64[b, n] input_ids, int64[b, t] attention_mask, float[b, p] past_key)
            => (float[b, n, {WORDS}] logits, float[b, t] present_key)
            <int64[1] switch = {{{switch}}}> {{
            length = Shape<start = 1>(attention_mask)
            is_short = LessOrEqual(length, switch)
            shape = Shape(input_ids)
            mark = Cast<to = 1>(is_short)
            keys = Expand(mark, shape)
            present_key = Concat<axis = 1>(past_key, keys)
            highest = ReduceMax<axes = [1]>(present_key)
            row = Cast<to = 7>(highest)
            rows = Expand(row, shape)
            logits = Gather(table, rows)
        }}""")
    table = np.eye(WORDS, dtype="float32")[[*b"ls"]]
    graph.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 200}
    config = {"max_position_embeddings": 999, "rope_parameters": rope}
    return Generator(tiny_generator(folder, {"model.onnx": graph, "config.json": config}))


async def test_past_the_switch_of_long_rope_every_key_is_made_again(tmp_path):
    generator = long_rope_generator(tmp_path / "switching", 200)
    assert await text_of(generator.stream("0" * 199, 4)) == "ssll"
    assert await text_of(generator.stream("0" * 500, 2)) == "ll"

    frozen = long_rope_generator(tmp_path / "frozen", 999)
    assert await text_of(frozen.stream("0" * 199, 2)) == "ss"
    with pytest.raises(tl.InputError, match="right for only 200 tokens"):
        await text_of(frozen.stream("0" * 199, 3))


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
    sampler = Sampler(Sampling(temperature=temperature, top_p=top_p), seed=0)
    drawn = [sampler.choose(logits, np.zeros(1, int), 0, ()) for _ in range(2000)]
    counts = np.bincount(drawn, minlength=5)
    np.testing.assert_allclose(counts / 2000, expected, atol=0.03)
    assert list(counts > 0) == [share > 0 for share in expected]


async def test_every_way_of_leaving_frees_the_cache(generator, device):
    generator.clear_cache()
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
    generator.clear_cache()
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


async def prompt_ids(stream):
    await stream.start()
    return stream._ids.tolist()


async def test_a_prompt_that_is_cut_keeps_its_first_special_token(tmp_path):
    files = {"config.json": {"text_config": {"n_positions": 8}}}
    generator = Generator(tiny_generator(tmp_path, files | {"tokenizer.json": WRAPPING}))
    for prompt, end in [
        ("0123456789", [*b"6789", END]),
        ([START, *b"0123456789"], [*b"56789"]),
        ([{"role": "user", "content": "0123456789"}], [*b"6789?"]),
        ([*HELLO, {"role": "user", "content": "0123456789" * 10**5}], [*b"6789?"]),
    ]:
        assert await prompt_ids(generator.stream(prompt, 2, truncate=True)) == [START, *end]


async def chat_with(folder, template, messages=HELLO):
    generator = Generator(tiny_generator(folder, {"chat_template.jinja": template}))
    spelled = {START: b"<s>", END: b"</s>"}
    ids = await prompt_ids(generator.stream(messages))
    return b"".join(spelled.get(token) or bytes([token]) for token in ids).decode()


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
        *({"top_p": 1.5}, {"top_k": -1}, {"min_p": 2}, {"repetition_penalty": 0}),
        *({"seed": "a"}, {"stop": [""]}, {"stop": [1]}),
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
    reranker = Reranker(exported("optimum"))
    scores = anyio.run(
        lambda: reranker.score(ANSWERS["query"], ANSWERS["documents"], truncate=True)
    )
    np.testing.assert_allclose(scores, ANSWERS["scores"], atol=1e-4)
