import json
from pathlib import Path

import anyio
import numpy as np
import pytest
from gpt2 import GPT2, REPOSITORY, compile_gpt2, load_gpt2
from scipy.special import logsumexp

import timelane as tl
from helpers.examples import run_example
from helpers.models import download
from helpers.text_models import SCRIPT, tiny_generator

# What PyTorch gives for each prefix of one text; the file's "source" says exactly which model.
EXPECTED = json.loads(Path(__file__).with_name("distilgpt2_logits.json").read_text())

pytestmark = pytest.mark.timeout(300)


@pytest.fixture(scope="module")
def weights_path():
    return download(REPOSITORY, "model.safetensors")


@pytest.fixture(scope="module")
def model(weights_path):
    with tl.Device(lanes=2) as device:
        yield load_gpt2(device)


@pytest.mark.parametrize("pieces", [[1] * 15, [4, 1, 1, 7, 2], [15]], ids=str)
def test_logits_match_pytorch_however_the_text_is_fed(model, pieces):
    stream, ends = model.instance(), np.cumsum(pieces)
    for piece, end in zip(np.split(np.array(EXPECTED["tokens"]), ends[:-1]), ends, strict=True):
        logits = stream(piece)
        expected = EXPECTED["logits"][end - 1]
        np.testing.assert_allclose(logits[EXPECTED["columns"]], expected, rtol=0, atol=5e-4)
        assert logsumexp(logits) == pytest.approx(EXPECTED["logsumexp"][end - 1], abs=5e-4)
        assert logits.argmax() == EXPECTED["best"][end - 1]


@pytest.mark.anyio
async def test_streams_in_company_write_what_they_write_alone(model):
    prompts, texts = [EXPECTED["tokens"][:length] for length in (4, 1, 9, 15)], {}

    async def write(number):
        stream, tokens = model.instance(), []
        for _ in range(12):
            tokens.append(int((await stream.invoke(tokens[-1:] or prompts[number])).argmax()))
        texts[number] = tokens

    async with anyio.create_task_group() as tasks:
        for number in range(len(prompts)):
            tasks.start_soon(write, number)
    assert texts[0] == EXPECTED["greedy_after_four"]
    together = texts[2]
    await write(2)
    assert texts[2] == together


def test_a_call_past_the_context_is_refused_and_changes_nothing(model):
    stream, tokens = model.instance(), np.array(EXPECTED["tokens"])
    stream(tokens[:14])
    for refused in (np.zeros(1011, "int64"), np.array([50257]), tokens[:0]):
        with pytest.raises(tl.InputError):
            stream(refused)
    assert stream(tokens[14:]).argmax() == EXPECTED["best"][-1]


def small_weights(width, positions):
    shapes = {"wte.weight": (20, width), "wpe.weight": (positions, width)}
    for name in ("ln_f", "h.0.ln_1", "h.0.ln_2"):
        shapes |= {f"{name}.weight": (width,), f"{name}.bias": (width,)}
    for name, rows, columns in (
        ("attn.c_attn", width, 3 * width),
        ("attn.c_proj", width, width),
        ("mlp.c_fc", width, width),
        ("mlp.c_proj", width, width),
    ):
        shapes |= {f"h.0.{name}.weight": (rows, columns), f"h.0.{name}.bias": (columns,)}
    random = np.random.default_rng(0)
    return {name: random.standard_normal(shape, "float32") / 8 for name, shape in shapes.items()}


def test_a_token_copies_none_of_the_cache(cpu):
    """A copy would need memory. All that may grow is the scores: a few numbers a position."""
    width, context = 256, 512
    plain, past = GPT2(small_weights(width, context), 1), [np.zeros((1, 0, width), "float32")] * 2
    stream = compile_gpt2(plain, cpu)
    for position in range(context):
        logits = stream(token := np.array([position % 20]))
        expected, *past = plain(token, *past).values()
        np.testing.assert_allclose(logits, expected, atol=1e-4)
    stats = cpu.stats()
    assert stats.live_bytes == sum(each.nbytes for each in past)
    assert stats.peak_bytes - stats.live_bytes < context * width * 4 // 32


@pytest.mark.models
def test_the_numpy_model_continues_a_prompt(weights_path):
    assert (
        "The streets of the city are filled" in run_example("gpt2.py", "The streets of the").stdout
    )


def test_the_script_answers_each_question(tmp_path):
    shown = run_example("generate_text.py", tiny_generator(tmp_path), "[b]é", "0").stdout
    assert "[b]é" in shown and SCRIPT in shown and "123456" in shown
    assert "76 tokens in 2 streams" in shown
