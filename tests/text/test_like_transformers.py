"""Decoders that transformers saves with random settings write its text, or are refused."""

import shutil
from random import Random

import anyio
import numpy as np
import pytest

transformers = pytest.importorskip("transformers")
torch = pytest.importorskip("torch")

import timelane as tl  # noqa: E402
from helpers import library_models as saved  # noqa: E402
from helpers.library_models import PIECES, SPELLED, edit, random_text, seeds  # noqa: E402
from helpers.text_models import text_of  # noqa: E402
from timelane.text import Generator  # noqa: E402
from timelane.text.sampling import Sampler  # noqa: E402

UNSUPPORTED = {
    "num_beams": 3,
    "guidance_scale": 1.5,
    "forced_eos_token_id": 2,
    "exponential_decay_length_penalty": [2, 1.5],
    "encoder_repetition_penalty": 1.3,
    "watermarking_config": {"bias": 2.0},
    "token_healing": True,
    "max_time": 1.0,
}


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    return tmp_path_factory.mktemp("exports")


def random_settings(random, likely):
    """`likely` are tokens that the model writes, in order, so that settings on them have effect."""
    at = random.randrange(len(likely) - 1)
    choices = {
        "repetition_penalty": random.choice([0.6, 1.2, 3.0]),
        "no_repeat_ngram_size": random.randint(1, 3),
        "suppress_tokens": random.sample(likely, 2),
        "begin_suppress_tokens": likely[:1],
        "bad_words_ids": [likely[at : at + 2], [random.choice(likely)], [2]],
        "sequence_bias": [[[likely[at], 7], 9.0], [[random.choice(likely)], -2.0]],
        "eos_token_id": [2, *random.sample(likely, 2)],
        "min_length": random.randint(1, 20),
        "min_new_tokens": random.randint(1, 6),
        "temperature": random.choice([0.3, 1.5]),
        "top_k": random.choice([1, 5, 999]),
        "top_p": random.choice([0.1, 0.9]),
        "min_p": random.choice([0.02, 0.5]),
        "max_new_tokens": 3,
        "renormalize_logits": True,
    }
    return {"do_sample": True} | {name: v for name, v in choices.items() if random.random() < 0.3}


def random_chat(random, pieces):
    roles = ["system"] * random.randint(0, 1) + ["user", "assistant"] * random.randint(0, 1)
    return [{"role": role, "content": random_text(random, 2, pieces)} for role in [*roles, "user"]]


def save(random, seed, folder, exports):
    family = "phi3" if seed >= saved.QUICK_SEEDS and seed % 3 == 0 else "llama"
    tokenizer = saved.random_tokenizer(random, family)
    tokenizer.chat_template = random.choice(saved.TEMPLATES)
    shutil.copy(
        saved.save_model(folder, family, "generator", tokenizer, exports), folder / "model.onnx"
    )
    if random.random() < 0.5:
        saved.edit_tokenizer_config(random, folder)


def ids_of(tokenizer, prompt):
    if isinstance(prompt, str):
        return tokenizer(prompt)["input_ids"] or [0]
    return tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]


def generate(model, ids, count, **options):
    inputs = {
        "input_ids": torch.tensor([ids]),
        "attention_mask": torch.ones(1, len(ids), dtype=int),
    }
    count = min(count, saved.POSITIONS - len(ids))
    return model.generate(**inputs, max_new_tokens=count, return_dict_in_generate=True, **options)


def check_greedy(generator, model, tokenizer, prompt):
    ids, stream = ids_of(tokenizer, prompt), generator.stream(prompt, 12)
    if len(ids) >= saved.POSITIONS:
        with pytest.raises(tl.InputError, match="no room"):
            anyio.run(text_of, stream)
        return
    stops = np.ravel(model.generation_config.eos_token_id).tolist()
    new = generate(model, ids, 12, do_sample=False).sequences[0, len(ids) :].tolist()
    text = anyio.run(text_of, stream)
    assert stream._ids.tolist() == ids + new, prompt
    assert stream.finish_reason == ("stop" if new[-1] in stops else "length")

    before, shown = ids if isinstance(prompt, str) else [], new[: -1 if new[-1] in stops else None]
    start, whole = (
        tokenizer.decode(each, skip_special_tokens=True) for each in (before, before + shown)
    )
    if "\ufffd" not in whole:  # One stray byte makes the library give up a whole run of good ones.
        assert start + text == whole


def check_sampling(generator, model, ids):
    """A file with no top_k has none here, where transformers would use 50."""
    top_k = model.generation_config.top_k or 0
    result = generate(model, ids, 6, top_k=top_k, output_logits=True, output_scores=True)
    sampler = Sampler(generator._generation.sampling(), seed=0)
    for written, (logits, scores) in enumerate(zip(result.logits, result.scores, strict=True)):
        so_far = result.sequences[0, : len(ids) + written].numpy()
        tokens, weights = sampler.candidates(logits[0].numpy(), so_far, written, generator.stop_ids)
        ours = np.bincount(tokens, weights / weights.sum(), saved.VOCABULARY)
        np.testing.assert_allclose(ours, scores[0].softmax(-1), atol=1e-5)


@pytest.mark.parametrize("seed", seeds(300))
def test_a_generator(seed, tmp_path, exports):
    random = Random(seed)
    torch.manual_seed(seed)
    save(random, seed, tmp_path, exports)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    first = ids_of(tokenizer, "the bread was")
    likely = generate(model, first, 8, min_new_tokens=8).sequences[0, len(first) :].tolist()
    file = tmp_path / "generation_config.json"
    if random.random() < 0.15:  # As before there was such a file.
        file.unlink()
        file = tmp_path / "config.json"
    edit(file, **random_settings(random, likely))
    if file.name != "config.json" and random.random() < 0.1:
        name = random.choice(list(UNSUPPORTED))
        edit(file, **{name: UNSUPPORTED[name]})
        with pytest.raises(tl.CompileError, match=name):
            Generator(tmp_path)
        return

    generator = Generator(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    prompts = ["the bread was", *(random_text(random, 10) for _ in range(3))]
    for prompt in [*prompts, random_chat(random, PIECES), random_chat(random, saved.WORDS)]:
        check_greedy(generator, model, tokenizer, prompt)
    check_sampling(generator, model, first)


@pytest.mark.parametrize("seed", seeds(100))
def test_only_the_template_writes_control_tokens(seed, tmp_path, exports):
    random = Random(seed)
    save(random, seed, tmp_path, exports)
    edit(tmp_path / "config.json", max_position_embeddings=1000)
    generator, tokenizer = Generator(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    controls = [*tokenizer.all_special_ids]
    if "<think>" in tokenizer.chat_template:
        controls.append(tokenizer.convert_tokens_to_ids("<think>"))
    for _ in range(10):
        content = random_text(random, 6, [*SPELLED, "a", "<", "s>"])
        messages = [{"role": "user", "content": content}]
        stream = generator.stream(messages)
        anyio.run(stream.start)
        ours, blank = stream._ids.tolist(), ids_of(tokenizer, [{"role": "user", "content": ""}])
        assert [n for n in ours if n in controls] == [n for n in blank if n in controls]
        # Some tokenizers add a space after each special token.
        rendered = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False
        )
        assert tokenizer.decode(ours).replace(" ", "") == rendered.replace(" ", "")
