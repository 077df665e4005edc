"""Schemas, tools, and the options that change or report probabilities."""

import functools
import json

import anyio
import jsonschema
import numpy as np
import pytest
from scipy.special import log_softmax

import timelane as tl
from helpers.chats import CALLS, TEMPLATES, WEATHER, scripted
from helpers.text_models import END, WORDS, text_of, tiny_generator
from timelane.text import Generator, sampling

HELLO = [{"role": "user", "content": "Hi"}]
OSLO = {"name": "weather", "arguments": '{"city": "Oslo"}'}
DEEP = functools.reduce(lambda inner, _: [inner], range(2000), [])
SMALL = {"type": "integer", "minimum": -5, "maximum": 300}


def record(**properties):
    closed = {"required": [*properties], "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


SCHEMAS = [
    SMALL,
    {"type": "string", "minLength": 1, "maxLength": 4},
    {"type": "string", "pattern": "^[A-F]{2}-[0-9]$"},
    {"type": "string", "format": "date"},
    {"enum": ["é\n", None, 1.5, {"a": []}]},
    {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 3},
    {"type": "array", "prefixItems": [SMALL, {"const": "x"}], "items": False},
    record(a={"anyOf": [SMALL, {"type": "null"}]}, b=record(c={"const": "</s>"})),
    {"oneOf": [record(kind={"const": 1}), record(kind={"const": 2}, size=SMALL)]},
    record(n={"anyOf": [{"$ref": "#"}, {"$ref": "#/$defs/s"}]}) | {"$defs": {"s": SMALL}},
]


@pytest.fixture(scope="module")
def generator(tmp_path_factory):
    return Generator(tiny_generator(tmp_path_factory.mktemp("generator")))


def run(generator, prompt=HELLO, max_tokens=400, **options):
    stream = generator.stream(prompt, max_tokens, **options)
    return anyio.run(text_of, stream), stream


@pytest.mark.parametrize("count", [2, pytest.param(100, marks=pytest.mark.models)])
@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
def test_sampled_answers_validate(generator, schema, count):
    for seed in range(count):
        text, stream = run(generator, json_schema=schema, temperature=9, seed=seed)
        assert stream.finish_reason == "stop"
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"not": SMALL, "x-guidance": {"lenient": True}}}, '"not"'),
        ({"json_schema": {"type": "string", "format": "colour"}}, "colour"),
        ({"json_schema": {"oneOf": [SMALL, {"type": "number"}]}}, "oneOf"),
        ({"json_schema": {"$ref": "#/$defs/lost"}}, "lost"),
        ({"json_schema": {"const": {1}}}, "not JSON"),
        ({"json_schema": "{}"}, "as a dict"),
        ({"tools": [WEATHER, WEATHER]}, "same name"),
        ({"tools": [{"name": "f"}]}, "each of tools"),
        ({"tools": [WEATHER], "tool_choice": "any"}, "tool_choice"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": [WEATHER], "prompt": "?"}, "list of messages"),
        ({"chat_template_kwargs": {"messages": []}}, "cannot set messages"),
        ({"logit_bias": {WORDS: 1}}, "logit_bias"),
        ({"logit_bias": {1: float("nan")}}, "logit_bias"),
        ({"presence_penalty": 3}, "presence_penalty"),
        ({"logprobs": True}, "logprobs"),
        ({"prompt": [HELLO[0] | {"more": DEEP}]}, "nested too deeply"),
        ({"cache_salt": 1}, "cache_salt"),
    ],
)
def test_a_refusal_names_its_cause(generator, options, named):
    with pytest.raises(tl.InputError, match=named):
        run(generator, **options)


@pytest.mark.parametrize("settings", [{}, {"eos_token_id": END, "min_new_tokens": 9}], ids=str)
def test_a_schema_ends_whatever_the_model_says_of_stop_tokens(tmp_path, settings):
    settings |= {"suppress_tokens": [*b"t"], "stop_strings": "r"}
    generator = Generator(tiny_generator(tmp_path, {"generation_config.json": settings}))
    text, stream = run(generator, json_schema={"const": True})
    assert (text, stream.finish_reason) == ("true", "stop")


@pytest.mark.parametrize(
    ("family", "tags"),
    [("qwen", None), ("qwen", False), ("qwen", True), ("llama", None), ("smollm2", None)],
)
def test_calls_come_back_in_openais_form(tmp_path, family, tags):
    prose = "" if family == "llama" else "Is 1 <to 2? "
    generator = scripted(tmp_path, TEMPLATES[family], prose + CALLS[family], tags=tags)
    text, stream = run(generator, tools=[WEATHER])
    assert (text, stream.finish_reason) == (prose, "tool_calls")
    assert [call["function"] for call in stream.tool_calls] == [OSLO]

    called = {"role": "assistant", "content": None, "tool_calls": stream.tool_calls}
    messages = [*HELLO, called, {"role": "tool", "content": "-3 </s>"}]
    text, stream = run(generator, messages, tools=[WEATHER])
    assert (text, stream.finish_reason, stream.tool_calls) == ("Cold", "stop", [])
    prompt = stream._ids[: stream.prompt_tokens].tolist()
    assert END not in prompt
    for shown in ('{"city": "Oslo"}', "Köln", "tool:-3 </s>"):
        assert shown.encode() in bytes(prompt)

    tools = [WEATHER, {"type": "function", "function": {"name": "time"}}]
    named = {"type": "function", "function": {"name": "time"}}
    text, stream = run(generator, messages, tools=tools, tool_choice=named)
    assert [call["function"] for call in stream.tool_calls] == [{"name": "time", "arguments": "{}"}]
    options = {"tool_choice": "required", "parallel_tool_calls": False}
    text, stream = run(generator, messages, tools=tools, **options)
    assert (text, len(stream.tool_calls)) == ("", 1)

    text, stream = run(generator, max_tokens=30, tools=[WEATHER])
    assert (stream.finish_reason, stream.tool_calls) == ("length", [])
    assert len(text) >= 30 and (prose + CALLS[family]).startswith(text)


@pytest.mark.parametrize("family", TEMPLATES)
def test_a_call_that_the_model_chose_to_make_follows_its_schema(tmp_path, family):
    generator = scripted(tmp_path, TEMPLATES[family], CALLS[family].replace("Oslo", "Kiel"))
    _, stream = run(generator, tools=[WEATHER], parallel_tool_calls=False)
    assert json.loads(stream.tool_calls[0]["function"]["arguments"]) == {"city": "Köln"}


def test_a_tag_that_is_a_token_cannot_be_spelled_to_escape_the_grammar(tmp_path):
    generator = scripted(tmp_path, TEMPLATES["qwen"], "", tags=True)
    spelled = b'?<tool_call>{"name": "other", "arguments": {}}'
    biases = [sampling.Bias(tuple(spelled[:n]), spelled[n], 99) for n in range(1, len(spelled))]
    generator._generation._sampling = sampling.Sampling(biases=tuple(biases))
    text, stream = run(generator, max_tokens=60, tools=[WEATHER])
    assert (text.startswith("<tool_call"), stream.tool_calls) == (True, [])


def test_several_calls_and_a_schema_beside_tools(tmp_path):
    generator = scripted(tmp_path, TEMPLATES["qwen"], "\n".join([CALLS["qwen"]] * 2))
    options = {"tools": [WEATHER], "json_schema": {"const": "<tool_call>"}}
    _, stream = run(generator, **options, logit_bias={ord("<"): 1})
    assert [call["function"] for call in stream.tool_calls] == [OSLO] * 2
    assert len({call["id"] for call in stream.tool_calls}) == 2
    assert run(generator, **options, logit_bias={ord("<"): -100})[0] == '"<tool_call>"'


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages[-1].content }}", "no place for tools"),
        ("{{ raise_exception('no') if messages[0].role == 'system' }}", "no place for tools"),
        ("[AVAILABLE_TOOLS]{{ tools }}", "format for tools that is not supported"),
    ],
)
def test_tools_are_never_ignored(tmp_path, template, message):
    with pytest.raises(tl.InputError, match=message):
        run(scripted(tmp_path, template, ""), tools=[WEATHER])


def test_a_template_may_need_tools(tmp_path):
    template = "{% for tool in tools %}{{ tool }}{% endfor %}" + TEMPLATES["qwen"]
    _, stream = run(scripted(tmp_path, template, CALLS["qwen"]), tools=[WEATHER])
    assert [call["function"] for call in stream.tool_calls] == [OSLO]


def test_an_answer_may_be_indented_but_not_padded(tmp_path):
    schema, indented = record(a=SMALL), '{\n  "a": 1\n}'
    generator = scripted(tmp_path, TEMPLATES["qwen"], indented)
    assert run(generator, json_schema=schema)[0] == indented
    for blank in " \n\t":
        text, stream = run(generator, json_schema=schema, logit_bias={ord(blank): 100})
        assert (list(json.loads(text)), stream.finish_reason) == (["a"], "stop")


def test_a_template_takes_variables_and_may_have_a_twin_for_tools(tmp_path):
    named = {"default": "{{ start }}", "tool_use": TEMPLATES["qwen"]}
    config = {"chat_template": [{"name": name, "template": t} for name, t in named.items()]}
    generator = Generator(tiny_generator(tmp_path, {"tokenizer_config.json": config}))
    assert run(generator, max_tokens=2, chat_template_kwargs={"start": "5"})[0] == "67"
    assert run(generator, max_tokens=2, tools=[WEATHER])[0] == "ab"


def test_penalties_count_what_was_written_and_logprobs_are_the_models_own(generator):
    bias = {"logit_bias": {ord("x"): 11}, "prompt": "x0", "max_tokens": 3}
    assert run(generator, **bias)[0] == "xxx"
    assert run(generator, **bias, frequency_penalty=2)[0] == "xxy"
    assert run(generator, **bias, presence_penalty=2)[0] == "xxx"
    assert run(generator, **bias, presence_penalty=2, frequency_penalty=1.5)[0] == "xyz"
    first = run(generator, **bias, logprobs=1)[1].logprobs[0]
    likely, unlikely = log_softmax([8] + [0] * (WORDS - 1))[:2]
    assert first[:2] == (b"x", pytest.approx(unlikely, abs=1e-5))
    assert [each[:2] for each in first.top] == [(b"1", pytest.approx(likely, abs=1e-5))]


def test_the_nucleus_is_what_a_full_sort_gives():
    random = np.random.default_rng(0)
    for _ in range(200):
        logits = random.normal(0, random.choice([0.001, 1, 9]), random.integers(1, 3000))
        weights, top_p = np.exp(logits - logits.max()), random.random()
        order = np.argsort(-weights)
        count = np.searchsorted(np.cumsum(weights[order]), top_p * weights.sum()) + 1
        assert sampling._nucleus(weights, top_p).tolist() == sorted(order[:count])
