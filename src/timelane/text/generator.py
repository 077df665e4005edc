"""Text that continues a prompt, or answers a chat."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import llguidance
import numpy as np

from .. import CompileError, Device, InputError
from ..models.checkpoint import Width
from ..models.files import ModelFiles, Source
from .cache import Cache, PrefixCache
from .config import ModelConfig
from .decoder import Decoder
from .detokenizer import MAX_CONTEXT, Detokenizer
from .escaping import any_of
from .generation_config import GenerationConfig
from .grammar import INDENTED, Constraint, Vocabulary, json_rule
from .model import EXPORTED_AS, Precision, TextModel
from .prompts import ChatOptions, Prompt, PromptReader, is_chat
from .sampling import Sampler
from .stream import Beginning, Stream
from .tasks import TOKENIZING
from .tokenizer import Tokenizer
from .tokens import is_list
from .tools import CLOSE, OPEN, CallReader, Tool, Toolbox, ToolChoice

__all__ = ["Generator", "Prompt", "Stream"]

MAX_TOP_LOGPROBS = 20


class _Output(NamedTuple):
    """What a caller asks of a stream's text."""

    max_tokens: int
    stops: Sequence[str]
    json_schema: Mapping[str, Any] | None
    tool_choice: ToolChoice
    parallel_tool_calls: bool
    has_logprobs: bool


class Generator(TextModel):
    """A decoder, from a folder or a repository on the hub. Blocks, unlike `load`.

    `file` chooses among its ONNX and safetensors files, and `weights` quantises the latter. An ONNX
    file must have inputs and outputs for a key-value cache.
    """

    def __init__(
        self,
        source: Source,
        file: str | None = None,
        device: Device | None = None,
        *,
        precision: Precision = "highest",
        weights: Width | None = None,
    ) -> None:
        files = ModelFiles(source, file)
        config = ModelConfig(files)
        if config.settings.take("is_encoder_decoder"):
            raise CompileError(f"{files.name} has an encoder too, but a Generator takes a decoder")
        super().__init__(files, "text-generation", precision, weights)
        self._generation = generation = GenerationConfig(files, config)
        self._tokenizer = tokenizer = Tokenizer(files, config.model_type, {}, escapes=True)
        if tokenizer.config.cleans_up_spaces and not tokenizer.is_bpe:  # transformers spares BPE.
            raise tokenizer.config.settings.refusal("clean_up_tokenization_spaces")
        self.max_length = config.lowest_limit(config.positions or tokenizer.config.max_length)

        named = tokenizer.config.named_tokens
        start_id = next(iter(generation.start_ids), tokenizer.id_of(named.get("bos_token")))
        end_id = tokenizer.id_of(named.get("eos_token"))
        self.stop_ids = frozenset(generation.stop_ids or ([] if end_id is None else [end_id]))
        self._prompts = PromptReader(files, tokenizer, self.max_length, start_id)
        self._special_tokens = re.compile(any_of(tokenizer.special_ids))

        try:
            self._compile(files, device)
        except CompileError as error:
            if self._is_export:
                task = EXPORTED_AS["text-generation"]
                error.add_note(f"A generator needs a key-value cache, as --task {task} exports.")
            raise
        self._decoder = Decoder(self.module, files.name, tokenizer.size, config.long_rope_switch)
        self._prefixes, self._vocabulary = PrefixCache(), Vocabulary(tokenizer.json)

    def stream(
        self,
        prompt: Prompt,
        max_tokens: int = 64,
        temperature: float | None = 0,
        top_p: float | None = None,
        seed: int | None = None,
        stop: str | Iterable[str] | None = (),
        *,
        top_k: int | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        presence_penalty: float = 0,
        frequency_penalty: float = 0,
        logit_bias: Mapping[int, float] | None = None,
        logprobs: int | None = None,
        json_schema: Mapping[str, Any] | None = None,
        tools: Sequence[Tool] | None = None,
        tool_choice: ToolChoice = "auto",
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
        truncate: bool = False,
    ) -> Stream:
        """The pieces of text that follow a str, a list of token ids, or a list of chat messages.

        It ends at one of the model's stop tokens, before a `stop` string, after `max_tokens`, or
        when the context is full. A prompt that leaves no room is an `InputError`; with `truncate`,
        a long one loses its start instead. A `temperature` of 0 takes the likeliest token. An
        option for sampling that is None has the value in the model's generation_config.json.

        The text follows `json_schema`, and calls of `tools`, which are in OpenAI's form, go to the
        stream's `tool_calls`. Streams share the prefixes of their texts if their `cache_salt`s are
        equal.
        """
        if not is_list(prompt) or isinstance(prompt, bytes):
            raise InputError(f"a prompt is a str or a list, but got {type(prompt).__name__}")
        if not (isinstance(max_tokens, int | np.integer) and max_tokens >= 1):
            raise InputError(f"max_tokens is an integer from 1 up, but got {max_tokens!r}")
        stops = [stop] if isinstance(stop, str) else list(stop or ())
        if not all(isinstance(each, str) and each for each in stops):
            raise InputError("each stop string must be a str that is not empty")
        if logprobs is not None and not (
            type(logprobs) is int and 0 <= logprobs <= MAX_TOP_LOGPROBS
        ):
            raise InputError(f"logprobs is from 0 to {MAX_TOP_LOGPROBS}, but got {logprobs!r}")
        if not isinstance(cache_salt, str | None):
            raise InputError(f"cache_salt is a str or None, but got {type(cache_salt).__name__}")
        chat = _chat_options(prompt, tools, tool_choice, chat_template_kwargs)
        sampling = self._generation.sampling(
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            presence_penalty=presence_penalty,
            frequency_penalty=frequency_penalty,
            logit_bias=logit_bias,
        )
        if not all(0 <= token < self._tokenizer.size for token in sampling.logit_bias):
            raise InputError(f"logit_bias takes token ids from 0 to {self._tokenizer.size - 1}")
        if not stops and json_schema is None:
            stops = self._generation.stop_strings
        has_logprobs = logprobs is not None
        output = _Output(
            int(max_tokens), stops, json_schema, tool_choice, parallel_tool_calls, has_logprobs
        )
        begin = partial(self._begin, prompt, chat, output, truncate)
        cache = Cache(self._decoder, self._prefixes, cache_salt)
        return Stream(begin, cache, Sampler(sampling, seed), logprobs or 0)

    def clear_cache(self) -> None:
        """Free the keys and values that are kept of finished streams."""
        self._prefixes.clear()

    async def _begin(
        self, prompt: Prompt, chat: ChatOptions, output: _Output, truncate: bool
    ) -> Beginning:
        max_tokens, stops, tokenizer = output.max_tokens, output.stops, self._tokenizer
        stop_ids = self.stop_ids
        # A model that was tuned to chat often keeps the stop tokens of the one it came from.
        if is_chat(prompt) and self._prompts.end_of_turn is not None:
            stop_ids |= {self._prompts.end_of_turn}
        constraint = calls = bytes_of = None
        if chat.tools or output.json_schema is not None:
            constrain = partial(self._constrain, chat.tools, output, stop_ids)
            constraint, calls = await TOKENIZING.run(constrain)
        if output.has_logprobs:
            index = await TOKENIZING.run(partial(self._vocabulary.index, stop_ids))
            bytes_of = partial(_bytes_of, index)
        room = max(self.max_length - max_tokens, self.max_length // 2, 1) if truncate else None
        ids = await self._prompts.read(prompt, room, chat)
        context = [] if is_chat(prompt) else ids[-MAX_CONTEXT:].tolist()
        found = {token for stop in stops for token in self._special_tokens.findall(stop)}
        spelled = {tokenizer.special_ids[token]: token for token in found}
        text = Detokenizer(tokenizer.decode, context, stops, spelled)
        specials = tokenizer.special_ids
        tags = {specials[tag]: tag for tag in (OPEN, CLOSE) if calls and tag in specials}
        max_tokens = min(max_tokens, self.max_length - len(ids))
        return Beginning(ids, text, stop_ids, max_tokens, constraint, calls, tags, bytes_of)

    def _constrain(
        self, tools: Sequence[Tool], output: _Output, stop_ids: frozenset[int]
    ) -> tuple[Constraint, CallReader | None]:
        schema, index = output.json_schema, self._vocabulary.index(stop_ids)
        answer = None if schema is None else json_rule(schema, "json_schema", INDENTED)
        if not tools:
            return Constraint(index, f"start: {answer}", stop_ids), None

        def token_of(tag: str) -> str | None:
            token = self._tokenizer.id_of(tag)
            return f"<[{token}]>" if token is not None and index.is_special_token(token) else None

        shown = {each["content"] for each in self._tokenizer.added_tokens if not each["special"]}
        markup = list(filter(None, map(token_of, sorted(shown - {OPEN, CLOSE}))))
        format = self._prompts.tool_format()
        toolbox = Toolbox(tools, output.tool_choice, output.parallel_tool_calls, format)
        constraint = Constraint(index, toolbox.grammar(answer, token_of, markup), stop_ids)
        return constraint, CallReader(format, has_prose=answer is None)


def _chat_options(prompt: Prompt, tools: Any, choice: ToolChoice, variables: Any) -> ChatOptions:
    if not tools and choice not in ("auto", "none"):
        raise InputError("tool_choice asks for a call, but there are no tools")
    if not isinstance(variables, Mapping | None):
        raise InputError(f"chat_template_kwargs is a dict, but got {type(variables).__name__}")
    options = ChatOptions(() if choice == "none" else tools or (), variables or {})
    if any(options) and not is_chat(prompt):
        raise InputError("tools and chat_template_kwargs need a list of messages for a prompt")
    return options


def _bytes_of(index: llguidance.LLTokenizer, token: int) -> bytes:
    """A model may have more logits than its tokenizer has tokens."""
    return index.decode_bytes([token]) if token < index.vocab_size else b""
