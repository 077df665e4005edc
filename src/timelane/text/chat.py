"""Chat templates, with the settings and names that transformers gives them."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.meta
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from .. import CompileError, InputError
from ..models.files import ModelFiles
from .tokenizer_config import TokenizerConfig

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


class ChatTemplate:
    """A template comes with a download, so it runs in Jinja's sandbox."""

    def __init__(self, files: ModelFiles, source: str, tokens: Mapping[str, str]) -> None:
        """`tokens` are the special tokens by their role, such as "eos_token"."""
        self.source = source
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        sandbox.filters["tojson"] = _to_json
        names = {
            "raise_exception": _refuse,
            "strftime_now": lambda format: datetime.now().strftime(format),
            "add_generation_prompt": False,
            "tools": None,
            "documents": None,
            **tokens,
        }
        try:
            variables = jinja2.meta.find_undeclared_variables(sandbox.parse(source))
            self._template = sandbox.from_string(source, names)
        except jinja2.TemplateError as error:
            raise CompileError(f"cannot read the chat template of {files.name}: {error}") from error
        self.takes_tools = "tools" in variables
        self.own_names = frozenset({"messages", *names}) - {"documents"}
        """The variables that are not a caller's to set."""

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        try:
            return self._template.render({**variables, "messages": messages})
        except Exception as error:  # A template is a program, and may raise anything.
            raise InputError(
                f"the model's chat template refused the messages: {error!s:.500}"
            ) from error


def read_template(
    files: ModelFiles, config: TokenizerConfig, name: str = "default"
) -> ChatTemplate | None:
    """A model may have other templates by `name`, such as "tool_use"."""
    is_default = name == "default"
    own_file = "chat_template.jinja" if is_default else f"additional_chat_templates/{name}.jinja"
    source = files.text(own_file)
    listed = source or config.chat_template or files.json("chat_template.json").get("chat_template")
    if isinstance(listed, list):
        named = (each for each in listed if isinstance(each, dict))
        source = {each.get("name"): each.get("template") for each in named}.get(name)
    elif is_default:
        source = listed
    if source and not isinstance(source, str):
        raise CompileError(f"cannot read the chat template of {files.name}: it is not text")
    return ChatTemplate(files, source, config.named_tokens) if source else None
