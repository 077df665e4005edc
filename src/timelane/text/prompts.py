"""From the prompts that callers give a generator to the model's tokens."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .. import InputError
from ..models.files import ModelFiles
from .chat import ChatTemplate, Message, read_template
from .escaping import Escaper, looks_like_markup
from .tasks import CHARACTERS_ON_LOOP, TEMPLATING, TOKENIZING
from .tokenizer import Tokenizer, most_characters
from .tokens import Array, TooLong, cut
from .tools import Format, Tool, format_of, instructions, with_calls_as_text, with_parsed_calls

Prompt = str | Sequence[Message] | Sequence[int]


class ChatOptions(NamedTuple):
    """What a template is given beside the messages."""

    tools: Sequence[Tool]
    variables: Mapping[str, Any]


def is_chat(prompt: Prompt) -> bool:
    return len(prompt) > 0 and isinstance(prompt[0], Mapping)


class PromptReader:
    """`start_id` is the token that begins a text, if the model has one."""

    def __init__(
        self, files: ModelFiles, tokenizer: Tokenizer, max_length: int, start_id: int | None
    ) -> None:
        self._tokenizer, self._max_length, self._start_id = tokenizer, max_length, start_id
        self._layout = tokenizer.layout(1)
        self._template = read_template(files, tokenizer.config)
        self._tool_template = read_template(files, tokenizer.config, "tool_use") or self._template
        source = "".join(each.source for each in {self._template, self._tool_template} if each)

        def is_control(token: str) -> bool:
            if tokenizer.config.control_tokens is not None:
                return token in tokenizer.config.control_tokens
            return looks_like_markup(token) and token in source

        tokens = tokenizer.added_tokens if source else []
        self._escape = Escaper([t for t in tokens if t["special"] or is_control(t["content"])])
        # The model writes tokens such as <think> in its answers, and templates look for them there.
        self._escape_answer = Escaper([token for token in tokens if token["special"]])

        end = tokenizer.config.named_tokens.get("eos_token")
        ends_turns = end is not None and (end in source or "eos_token" in source)
        self.end_of_turn = tokenizer.id_of(end) if ends_turns else None

    def tool_format(self) -> Format:
        template = _required(self._tool_template)
        return format_of(template.source) if template.takes_tools else "listed"

    async def read(self, prompt: Prompt, room: int | None, options: ChatOptions) -> Array:
        """A prompt loses its start to fit `room`. With no `room`, a long one is refused."""
        limit, truncate = room or self._max_length - 1, room is not None
        if is_chat(prompt):
            render = partial(self._render, prompt, truncate, options)
            try:
                text = await TEMPLATING.run(render, is_slow=any(options) or not _is_short(prompt))
            except RecursionError:
                raise InputError("a message or a tool is nested too deeply") from None
            size, work = len(text), partial(self._of_chat, text)
        else:
            reader = self._of_text if isinstance(prompt, str) else self._of_ids
            size, work = len(prompt), partial(reader, prompt)
        ids = await TOKENIZING.run(partial(work, limit, truncate), size > CHARACTERS_ON_LOOP)
        if not len(ids) and (self._start_id is None or not isinstance(prompt, str)):
            raise InputError("the prompt has no tokens")
        return ids if len(ids) else np.array([self._start_id], np.int64)

    def _of_text(self, text: Any, limit: int, truncate: bool) -> Array:
        whole = self._tokenizer.encode(text, limit, "left" if truncate else None)
        if not (truncate or self._layout.fits([whole], limit)):
            raise self._too_long()
        return self._layout.join([whole], limit, "left").ids[-limit:]

    def _of_chat(self, text: str, limit: int, truncate: bool) -> Array:
        """A template writes the special tokens itself."""
        whole = self._tokenizer.encode(text, limit, "left" if truncate else None, is_escaped=True)
        ids = whole.ids[-limit:]
        if whole.length > limit:
            if not truncate:
                raise self._too_long()
            start = self._tokenizer.config.named_tokens.get("bos_token")
            if len(ids) > 1 and start and text.startswith(start):
                ids[0] = self._tokenizer.id_of(start)
        return ids

    def _of_ids(self, given: Any, limit: int, truncate: bool) -> Array:
        if len(given) > limit and not truncate:
            raise self._too_long()
        return self._layout.fit_ids(given, limit, "left", self._tokenizer.size)

    def _too_long(self) -> TooLong:
        return TooLong(
            f"the prompt leaves no room in this model's context of {self._max_length} tokens"
        )

    def _render(self, given: Any, truncate: bool, options: ChatOptions) -> str:
        """The prompt after which the assistant's next message follows."""
        template = _required(self._tool_template if options.tools else self._template)
        if taken := template.own_names.intersection(options.variables):
            raise InputError(f"chat_template_kwargs cannot set {min(taken)}")
        messages: Sequence[Message] = [_checked(each, index) for index, each in enumerate(given)]
        if "tool_calls" not in template.source:
            messages = [with_calls_as_text(each) for each in messages]
        if options.tools and not template.takes_tools:
            messages = _with_system_text(messages, instructions(options.tools))
        # Joining and copying megabytes of text would hold the GIL, and no more than this is read.
        if _characters(messages) > (most := most_characters(self._max_length)):
            if not truncate:
                raise self._too_long()
            messages = _last_characters(messages, most)
        escaped = [
            _escaped(each, self._escape_answer if each["role"] == "assistant" else self._escape)
            for each in messages
        ]
        variables = {"add_generation_prompt": True, **_escaped(options.variables, self._escape)}
        if options.tools:
            variables["tools"] = _escaped(options.tools, self._escape)
            return _with_tools(template, escaped, variables)
        return template.render(escaped, variables)


def _with_tools(
    template: ChatTemplate, messages: Sequence[Message], variables: Mapping[str, Any]
) -> str:
    """Unless the template takes them, the tools are in the first message."""
    try:
        plain = template.render(
            messages if template.takes_tools else messages[1:], {**variables, "tools": None}
        )
    except InputError:  # It may need tools, as Hermes's does.
        plain = None
    try:
        text = template.render(messages, variables)
    except InputError as error:
        if template.takes_tools or plain is None:
            raise
        raise InputError(f"this model's chat template has no place for tools: {error}") from error
    if text == plain:
        raise InputError("this model's chat template has no place for tools")
    return text


def _required(template: ChatTemplate | None) -> ChatTemplate:
    if template is None:
        raise InputError("this model has no chat template, so it takes only a plain prompt")
    return template


def _checked(message: Any, index: int) -> Message:
    if isinstance(message, Mapping):
        checked = with_parsed_calls(message) if message.get("tool_calls") else message
        if all(isinstance(checked.get(key), str) for key in ("role", "content")):
            return checked
    raise InputError(f"message {index} must have a role and a content, each a str")


def _with_system_text(messages: Sequence[Message], text: str) -> list[Message]:
    first, *rest = messages
    if first["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [{**first, "content": f"{first['content']}\n\n{text}"}, *rest]


def _escaped(value: Any, escape: Escaper) -> Any:
    if isinstance(value, str):
        return escape(value)
    if isinstance(value, Mapping):
        return {_escaped(key, escape): _escaped(item, escape) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_escaped(item, escape) for item in value]
    return value


def _characters(messages: Sequence[Message]) -> int:
    return sum(len(value) for each in messages for value in each.values() if isinstance(value, str))


def _last_characters(messages: Sequence[Message], count: int) -> Sequence[Message]:
    """All of the messages, with `count` characters left in their texts."""
    kept = [dict(message) for message in messages]
    for message in reversed(kept):
        for key in sorted(message.keys() - {"role"}, key=lambda key: key != "content"):
            if isinstance(message[key], str):
                message[key] = cut(message[key], count, "left")
                count -= len(message[key])
    return kept


def _is_short(messages: Sequence[Any]) -> bool:
    if len(messages) > 4 or not all(isinstance(message, Mapping) for message in messages):
        return False
    is_flat = all(isinstance(value, str) for message in messages for value in message.values())
    return is_flat and _characters(messages) <= CHARACTERS_ON_LOOP
