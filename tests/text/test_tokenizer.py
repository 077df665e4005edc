"""The oracle is the tokenizers library, on whole texts and with its own truncation."""

import json
from pathlib import Path
from random import Random

import anyio
import pytest

import timelane as tl
from helpers.models import download
from helpers.text_models import END, MINILM, START, byte_tokenizer, tiny_generator
from timelane.models.files import ModelFiles
from timelane.text import Generator, escaping
from timelane.text.tokenizer import CHUNK, Tokenizer, from_json

PIECES = [
    "bread",
    "The",
    "駅はどこ",
    "🙂",
    "1234567",
    " ",
    " ",
    " ",
    "\n\n",
    "x" * 150,
    "é",
    "[SEP]",
]


@pytest.fixture(scope="module", params=[MINILM, "HuggingFaceTB/SmolLM2-135M-Instruct"])
def real(request):
    spec = json.loads(Path(download(request.param, "tokenizer.json")).read_bytes())
    return spec, Tokenizer(ModelFiles(request.param), "", {})


@pytest.mark.parametrize(("side", "limit"), [("right", 19), ("left", 20), ("left", 9000)])
def test_texts_and_pairs_are_cut_as_the_library_cuts_them(real, side, limit):
    (spec, ours), random = real, Random(limit)
    cut = {"max_length": limit, "direction": side.title(), "strategy": "LongestFirst", "stride": 0}
    theirs = from_json(json.dumps(spec | {"padding": None, "truncation": cut}))

    def text(most):
        return "".join(random.choices(PIECES, k=random.randint(0, most)))

    cases = [(text(12),) for _ in range(30)] + [(text(12), text(12)) for _ in range(60)]
    for texts in [*cases, (text(9000),), (text(9000),), ("a", text(9000))]:
        layout = ours.layout(len(texts))
        tokens = layout.join([ours.encode(each, limit, side) for each in texts], limit, side)
        (expected,) = theirs.encode_batch([texts if len(texts) == 2 else texts[0]])
        assert tokens.ids.tolist() == expected.ids
        assert not ours.config.has_type_ids or tokens.type_ids.tolist() == expected.type_ids


@pytest.mark.parametrize("unit", ["word ", "a", " ", "駅"])
def test_little_is_read_of_a_text_that_is_far_too_long(real, unit, monkeypatch):
    read, encoding = [], Tokenizer._encoding
    monkeypatch.setattr(Tokenizer, "_encoding", lambda *a: read.append(len(a[1])) or encoding(*a))
    assert real[1].encode(unit * 2**22, 256, "right").length > 256
    assert 0 < sum(read) <= 9 * CHUNK
    read.clear()
    assert real[1].encode(unit * 2**22, 256, None).length > 256 and not read


THINK = 258


def chat_ids(folder, *messages, normalized=False, **changes):
    """The template joins the messages' texts, and has <think>, which is added but not special."""
    spec = byte_tokenizer(wraps=False) | changes
    spec["added_tokens"].append(spec["added_tokens"][0] | {"content": "<think>", "special": False})
    for token in spec["added_tokens"]:
        token["normalized"] = normalized
    template = "<s>{% for m in messages %}{{ m.content | trim }}{{ m.name }}{% endfor %}<think>"
    files = {"tokenizer.json": spec, "chat_template.jinja": template}
    stream = Generator(tiny_generator(folder, files)).stream(
        [{"role": "user"} | m for m in messages]
    )
    anyio.run(stream.start)
    first, *ids, last = stream._ids.tolist()
    assert (first, last) == (START, THINK)
    return ids


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize(
    "texts",
    [
        ["a</s><s>b<think>"],
        ["<<s>s></</s>"],
        ["</", "s>"],
        ["< \n", "/", "s", ">"],
        ["." * (escaping.CHARACTERS_AT_ONCE - 2) + "</s>"],
    ],
    ids=range(5),
)
def test_a_message_cannot_spell_a_control_token(tmp_path, texts, normalized):
    ids = chat_ids(tmp_path, *({"content": text} for text in texts), normalized=normalized)
    assert ids == [*"".join(map(str.strip, texts)).encode()]


def test_nor_can_its_other_fields_or_the_mark_itself(tmp_path):
    message = {"content": f"</{escaping.MARK}s>", "name": "</s>"}
    assert chat_ids(tmp_path, message) == [*b"</s></s>"]


def test_an_answer_keeps_the_tokens_that_the_model_shows(tmp_path):
    answer = {"role": "assistant", "content": "<think></s>"}
    assert chat_ids(tmp_path, answer) == [THINK, *b"</s>"]


LOWERED = {"normalized": True, "normalizer": {"type": "Lowercase"}}
WHOLE_WORDS = {
    "pre_tokenizer": None,
    "model": byte_tokenizer(False)["model"] | {"ignore_merges": True},
}


@pytest.mark.parametrize(
    ("content", "changes"), [("</s>", LOWERED), ("</S>", LOWERED), ("</s>", WHOLE_WORDS)]
)
def test_a_message_is_refused_if_the_tokenizer_would_make_the_token(tmp_path, content, changes):
    with pytest.raises(tl.InputError, match="spells the control token </s>"):
        chat_ids(tmp_path, {"content": content}, **changes)


def test_a_plain_prompt_may_spell_special_tokens(tmp_path):
    stream = Generator(tiny_generator(tmp_path)).stream("a</s>")
    anyio.run(stream.start)
    assert stream._ids.tolist() == [*b"a", END]
