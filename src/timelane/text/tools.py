"""Tool calls: the formats that models write them in, a grammar for each, and reading them back."""

import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from .. import InputError
from .chat import Message
from .grammar import ONE_LINE, json_rule

Tool = Mapping[str, Any]
ToolChoice = str | Mapping[str, Any]
Format = Literal["tagged", "listed", "bare"]
"""Qwen puts each call between tags, SmolLM2 a list of them, and Llama 3 writes one with no tags."""

OPEN, CLOSE = "<tool_call>", "</tool_call>"
MAX_TOOLS = 128
_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_BARE_STARTS = ('{"name"', '{"type": "function", "name"')
_ANY_TEXT = r"/(?s:.*)/"


def format_of(template: str) -> Format:
    """The format that a template which takes `tools` teaches its model."""
    if OPEN in template and "<function=" not in template and "<arg_key>" not in template:
        return "listed" if f"{OPEN}[" in template else "tagged"
    if OPEN not in template and '"parameters"' in template and "ipython" in template:
        return "bare"
    raise InputError(
        "this model's chat template has a format for tools that is not supported. "
        "Those of Qwen, Llama 3 and SmolLM2 are"
    )


def instructions(tools: Sequence[Tool]) -> str:
    """For a model such as SmolLM2, which is told of its tools in the system message."""
    return (
        f"You have access to these tools:\n<tools>{json.dumps(tools, ensure_ascii=False)}</tools>"
        "\n\nTo call one or more of them, answer in exactly this format:\n"
        f'{OPEN}[{{"name": "tool_name", "arguments": {{"argument": "value"}}}}]{CLOSE}'
    )


def with_parsed_calls(message: Message) -> Message:
    """OpenAI's form has a call's arguments as JSON text, and templates take them as a dict."""
    if not isinstance(given := message["tool_calls"], list | tuple):
        raise InputError("tool_calls must be a list")
    calls = []
    for call in given:
        match call:
            case {"function": {"name": str(name), "arguments": arguments}}:
                try:
                    if isinstance(arguments, str):
                        arguments = json.loads(arguments or "{}")
                except (ValueError, RecursionError):
                    raise InputError(f"the arguments of {name:.128} are not JSON") from None
                calls.append({**call, "function": {"name": name, "arguments": arguments}})
            case _:
                raise InputError("each tool call must have a function with a name and arguments")
    return {**message, "content": message.get("content") or "", "tool_calls": calls}


def with_calls_as_text(message: Message) -> Message:
    """For a template that shows only the `content` of a message."""
    if not message.get("tool_calls"):
        return message
    calls = json.dumps([call["function"] for call in message["tool_calls"]], ensure_ascii=False)
    return {"role": message["role"], "content": f"{message['content']}{OPEN}{calls}{CLOSE}"}


class Toolbox:
    """The tools of one stream, and which of them it may or must call."""

    def __init__(self, tools: Any, choice: Any, is_parallel: bool, format: Format) -> None:
        if not isinstance(tools, list | tuple) or not 0 < len(tools) <= MAX_TOOLS:
            raise InputError(f"tools is a list of 1 to {MAX_TOOLS} tools")
        self.format, self._rules = format, dict(map(_name_and_rule, tools))
        if len(self._rules) < len(tools):
            raise InputError("two tools have the same name")
        self._is_optional, self._is_parallel = choice == "auto", is_parallel
        match choice:
            case "auto" | "required":
                pass
            case {"type": "function", "function": {"name": str(name)}} if name in self._rules:
                self._rules, self._is_parallel = {name: self._rules[name]}, False
            case _:
                raise InputError(
                    'tool_choice is "auto", "none", "required", or one of the tools as '
                    '{"type": "function", "function": {"name": ...}}'
                )

    def grammar(
        self, answer: str | None, token_of: Callable[[str], str | None], markup: Sequence[str]
    ) -> str:
        """In Lark. `answer` is the rule for a reply that is no call, or None for any text.

        `token_of` gives the rule for a tag that is a token of its own. `markup` has the rules for
        the other such tokens that a text may hold, such as <think>.
        """
        is_bare = self.format == "bare"
        key, starts = ("parameters", _BARE_STARTS) if is_bare else ("arguments", _BARE_STARTS[:1])
        # A head is one lexeme, so that the lexer can tell it from text that begins alike.
        calls = [
            f'({_any_literal([f"""{start}: "{name}", "{key}": """ for start in starts])})'
            f' arguments_{number} "}}"'
            for number, name in enumerate(self._rules)
        ]
        lines = [f"arguments_{number}: {rule}" for number, rule in enumerate(self._rules.values())]
        lines.append(f"call: {' | '.join(calls)}")
        if is_bare:
            lines += self._bare_rules(answer, token_of("<|python_tag|>"))
        else:
            lines += self._tagged_rules(answer, token_of(OPEN), token_of(CLOSE), markup)
        return "\n".join(lines)

    def _bare_rules(self, answer: str | None, tag: str | None) -> list[str]:
        call = f"{tag}? call" if tag else "call"
        if not self._is_optional:
            return [f"start: {call}"]
        if answer is not None:
            raise InputError(
                "this model's tool calls cannot be told from JSON answers, so with a schema, "
                'tool_choice cannot be "auto"'
            )
        return [
            f"start: {call} | TEXT",
            f"TEXT: {_ANY_TEXT} & ~(({_any_literal(_BARE_STARTS)}) {_ANY_TEXT})",
        ]

    def _tagged_rules(
        self, answer: str | None, opening: str | None, closing: str | None, markup: Sequence[str]
    ) -> list[str]:
        open_tag, close_tag = opening or f'"{OPEN}"', closing or f'"{CLOSE}"'
        if self.format == "listed":
            more = '(", " call)*' if self._is_parallel else ""
            lines = [f'calls: "\\n"? "[" call {more} "]" "\\n"? {close_tag}']
        else:
            more = f'("\\n" {open_tag} one)*' if self._is_parallel else ""
            lines = [f'one: "\\n" call "\\n" {close_tag}', f"calls: one {more}"]
        if not self._is_optional:
            return [*lines, f"start: {open_tag} calls"]
        if answer is not None:
            return [*lines, f"start: {open_tag} calls | answer", f"answer: {answer}"]
        # A tag that is a token must not be spelled out, or what follows it would be unconstrained.
        but = f' & ~({_ANY_TEXT} "{OPEN}" {_ANY_TEXT})' if opening else ""
        lines.append(f"TEXT: {_ANY_TEXT}{but}")
        lines.append(f"before: (TEXT ({' | '.join(markup)}))*" if markup else "before:")
        if opening:
            return [*lines, f"start: before TEXT ({opening} calls)?"]
        return [*lines, "start: before (TEXT | head calls)", f"head[lazy]: TEXT {open_tag}"]


def _any_literal(texts: Sequence[str]) -> str:
    return " | ".join(map(json.dumps, texts))


def _name_and_rule(tool: Any) -> tuple[str, str]:
    match tool:
        case {"type": "function", "function": {"name": str(name), **rest}} if _NAME.fullmatch(name):
            schema = rest.get("parameters") or _NO_PARAMETERS
            if isinstance(schema, Mapping):
                schema = {"type": "object", **schema}
            return name, json_rule(schema, f"parameters of the tool {name}", ONE_LINE)
    raise InputError(
        'each of tools must be {"type": "function", "function": {"name": ...}}, '
        "with a name of up to 128 letters, digits and _-.:/"
    )


class CallReader:
    """Splits a text that follows a `Toolbox`'s grammar into what is shown, and its `calls`.

    If it `has_prose`, calls may come after other text. Otherwise they only begin a text.
    """

    def __init__(self, format: Format, has_prose: bool) -> None:
        self._starts = _BARE_STARTS if format == "bare" else (OPEN,)
        self._has_prose = has_prose and format != "bare"
        self._held, self._is_calling, self._is_answer = "", False, False
        self.calls: list[dict[str, Any]] = []

    def add(self, piece: str) -> str:
        text = self._held + piece
        if self._is_answer:
            return text
        shown = 0 if self._is_calling else self._shown_length(text)
        self._is_calling = text.startswith(self._starts, shown)
        self._is_answer = shown > 0 and not self._has_prose
        self._held = text[shown:]
        return text[:shown]

    def flush(self) -> str:
        """What is held back and is no whole call, as when the text was cut short."""
        text, end = self._held, 0
        while self._is_calling and (start := text.find("{", end)) >= 0:
            try:
                call, after = json.JSONDecoder().raw_decode(text, start)
                name = call["name"]
                # The model's own text keeps every digit of a number.
                arguments = re.split('"(?:arguments|parameters)": ', text[start : after - 1])
                written = text[start + len(arguments[0]) : after - 1].split(": ", 1)[1]
            except (ValueError, KeyError, IndexError, RecursionError):
                return text[end:]
            function, end = {"name": name, "arguments": written}, after
            identity = f"call_{secrets.token_hex(12)}"
            self.calls.append({"id": identity, "type": "function", "function": function})
        return "" if self.calls else text

    def _shown_length(self, text: str) -> int:
        for at in range(len(text) if self._has_prose else 1):
            if any(start.startswith(text[at : at + len(start)]) for start in self._starts):
                return at
        return len(text)
