"""Chat templates, with the settings and names that transformers gives them."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ...errors import CompileError, InputError
from .files import ModelFiles

Message = Mapping[str, Any]


class _GenerationTag(Extension):
    """It marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own declaration)

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def special_tokens(files: ModelFiles) -> dict[str, str]:
    """By their role, such as "eos_token"."""
    tokens = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        for role, token in files.settings(name).items():
            content = token.get("content") if isinstance(token, dict) else token
            if role.endswith("_token") and isinstance(content, str):
                tokens[role] = content
    return tokens


class ChatTemplate:
    """A template comes with a download, so it runs in Jinja's sandbox."""

    def __init__(self, files: ModelFiles) -> None:
        source = (
            files.text("chat_template.jinja")
            or files.settings("tokenizer_config.json").get("chat_template")
            or files.settings("chat_template.json").get("chat_template")
        )
        if isinstance(source, list):
            source = {each["name"]: each["template"] for each in source}.get("default")
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        sandbox.filters["tojson"] = _to_json
        names = {
            "raise_exception": _refuse,
            "strftime_now": lambda format: datetime.now().strftime(format),
            "tools": None,
            "documents": None,
            **special_tokens(files),
        }
        try:
            self._template = sandbox.from_string(source, names) if source else None
        except jinja2.TemplateError as error:
            raise CompileError(f"cannot read the chat template of {files.name}: {error}") from error

    def render(self, messages: Sequence[Message]) -> str:
        """The prompt after which the assistant's next message follows."""
        if self._template is None:
            raise InputError("this model has no chat template, so it takes only a plain prompt")
        for index, message in enumerate(messages):
            if not isinstance(message, Mapping) or not all(
                isinstance(message.get(key), str) for key in ("role", "content")
            ):
                raise InputError(f"message {index} must have a role and a content, each a str")
        try:
            return self._template.render(messages=messages, add_generation_prompt=True)
        except Exception as error:  # A template is a program, and may raise anything.
            raise InputError(f"the model's chat template refused the messages: {error}") from error
