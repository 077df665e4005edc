"""Text that continues a prompt, or answers a chat."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
from tokenizers import Truncation

from ...errors import CompileError, InputError
from ...scheduler.ir.program import Array
from ..devices import Device
from ..loading import compile
from ..module import Module
from .chat import ChatTemplate, Message, special_tokens
from .detokenizer import Detokenizer
from .files import ModelFiles, Source
from .model import TextModel
from .sampling import Sampler
from .tokens import Tokens, TooLong, checked_ids, encode, feed, off_loop_if_long, token_inputs

Prompt = str | Sequence[Message] | Sequence[int]

PROMPT_CHUNK = 128
"""Tokens of a prompt in one call. Most exports give logits for each, which are large."""


class Generator(TextModel):
    """A decoder, from a folder or a repository on the hub. Blocks, unlike `load`.

    `file` chooses among its ONNX files, which must have inputs and outputs for a key-value cache.
    """

    task = "text-generation-with-past"

    def __init__(
        self, source: Source, file: str | None = None, device: Device | None = None
    ) -> None:
        files = ModelFiles(source, file)
        if files.settings("config.json").get("is_encoder_decoder"):
            raise CompileError(f"{files.name} has an encoder too, but a Generator takes a decoder")
        super().__init__(files)
        self._template = ChatTemplate(files)
        self._start_ids = self._special_ids(files, "bos")[:1]
        self.stop_ids = frozenset(self._special_ids(files, "eos"))
        try:
            self.module = compile(self._model_file, device=device, carry="auto")
        except CompileError as error:
            error.add_note(f"A generator needs a key-value cache, as --task {self.task} exports.")
            raise
        self._token_inputs = token_inputs(self.module.inputs, files.name)
        if "logits" not in self.module.outputs:
            raise CompileError(f"{files.name} gives {list(self.module.outputs)}, and no logits")

    def stream(
        self,
        prompt: Prompt,
        max_tokens: int = 64,
        temperature: float = 0,
        top_p: float = 1,
        seed: int | None = None,
        stop: str | Iterable[str] | None = (),
        *,
        truncate: bool = False,
    ) -> "Stream":
        """The pieces of text that follow a str, a list of token ids, or a list of chat messages.

        It ends at one of the model's stop tokens, before a `stop` string, after `max_tokens`, or
        when the context is full. A prompt that leaves no room is an `InputError`; with `truncate`,
        a long one loses its start instead. A `temperature` of 0 takes the likeliest token.
        """
        if not isinstance(prompt, Sequence | np.ndarray) or isinstance(prompt, bytes):
            raise InputError(f"a prompt is a str or a list, but got {type(prompt).__name__}")
        if not (isinstance(max_tokens, int | np.integer) and max_tokens >= 1):
            raise InputError(f"max_tokens is an integer from 1 up, but got {max_tokens!r}")
        stops = [stop] if isinstance(stop, str) else list(stop or ())
        if not all(isinstance(each, str) and each for each in stops):
            raise InputError("each stop string must be a str that is not empty")
        return Stream(self, prompt, max_tokens, Sampler(temperature, top_p, seed), stops, truncate)

    async def read_prompt(
        self, prompt: Prompt, max_tokens: int, truncate: bool, stops: Sequence[str]
    ) -> tuple[Array, Detokenizer]:
        """The prompt's token ids, and what turns those that follow into text."""
        is_chat = len(prompt) > 0 and isinstance(prompt[0], Mapping)
        size = len(prompt) + sum(len(str(each)) for each in (prompt if is_chat else ()))
        ids = await off_loop_if_long(size, lambda: self._ids_of(prompt, is_chat))
        if truncate:
            ids = ids[-max(self.max_length - max_tokens, self.max_length // 2) :]
        if len(ids) >= self.max_length:
            raise TooLong(
                f"the prompt leaves no room in this model's context of {self.max_length} tokens"
            )
        if not len(ids):
            raise InputError("the prompt has no tokens")
        return ids, Detokenizer(self._tokenizer, [] if is_chat else ids.tolist(), stops)

    async def next_logits(self, cache: Module, start: int, ids: Array) -> Array:
        """Add `ids` to an instance of the module that has `start` tokens so far."""
        for at in range(0, len(ids), PROMPT_CHUNK):
            chunk = ids[at : at + PROMPT_CHUNK]
            inputs = feed(self._token_inputs, Tokens(chunk, np.zeros_like(chunk)), start + at)
            logits: Array = (await cache.invoke(inputs, named=True))["logits"]
        return np.asarray(logits.reshape(-1, logits.shape[-1])[-1])

    def _ids_of(self, prompt: Any, is_chat: bool) -> Array:
        if not is_chat and not isinstance(prompt, str):
            return checked_ids(prompt, self._vocabulary_size)
        # A template writes the special tokens itself.
        text = self._template.render(prompt) if is_chat else prompt
        cut = Truncation(self.max_length, direction="left")
        ids = encode(self._tokenizer, text, cut, add_special_tokens=not is_chat).ids
        return np.array(ids or self._start_ids, np.int64)

    def _special_ids(self, files: ModelFiles, role: str) -> list[int]:
        """All that the model's files give for "bos" or "eos"."""
        key = f"{role}_token_id"
        given = (
            (files.settings("config.json") | files.settings("generation_config.json")).get(key),
            files.settings("genai_config.json").get("model", {}).get(key),
            self._tokenizer.token_to_id(special_tokens(files).get(f"{role}_token", "")),
        )
        return [int(each) for ids in given if ids is not None for each in np.ravel(ids)]


class Stream:
    """An async iterator of text, for one task at a time.

    Its cache is freed when it ends, fails or is cancelled, and when it is closed or dropped. It is
    no async generator, because one that is dropped would keep its cache until the loop closed it.
    """

    def __init__(
        self,
        generator: Generator,
        prompt: Prompt,
        max_tokens: int,
        sampler: Sampler,
        stops: Sequence[str],
        truncate: bool,
    ) -> None:
        self._generator, self._prompt, self._max_tokens = generator, prompt, max_tokens
        self._sampler, self._stops, self._truncate = sampler, stops, truncate
        self._cache: Module | None = generator.module.instance()
        self.prompt_tokens = self.completion_tokens = 0
        self.finish_reason: Literal["stop", "length"] | None = None

    async def start(self) -> None:
        """Tokenise and check the prompt, if that is still to do."""
        if not self.prompt_tokens:
            self._unread, self._text = await self._generator.read_prompt(
                self._prompt, self._max_tokens, self._truncate, self._stops
            )
            self.prompt_tokens = len(self._unread)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        try:
            while self._cache is not None:
                await self.start()
                if piece := await self._step(self._cache):
                    return piece
        except BaseException:
            self._close()
            raise
        raise StopAsyncIteration

    async def aclose(self) -> None:
        self._close()

    async def _step(self, cache: Module) -> str:
        generator, length = self._generator, self.prompt_tokens + self.completion_tokens
        logits = await generator.next_logits(cache, length - len(self._unread), self._unread)
        token = self._sampler.choose(logits)
        self._unread = np.array([token], np.int64)
        self.completion_tokens += 1
        is_stop_token = token in generator.stop_ids
        is_full = self.completion_tokens == self._max_tokens or length + 1 == generator.max_length
        piece = "" if is_stop_token else self._text.add(token)
        if is_stop_token or is_full or self._text.is_stopped:
            piece += self._text.flush()
            self.finish_reason = "stop" if is_stop_token or self._text.is_stopped else "length"
            self._close()
        return piece

    def _close(self) -> None:
        if self._cache is not None:
            self._cache.close()
            self._cache = None
