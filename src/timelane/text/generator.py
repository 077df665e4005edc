"""Text that continues a prompt, or answers a chat."""

import re
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from typing import Literal, NamedTuple, Self

import numpy as np

from .. import CompileError, Device, InputError
from ..models.checkpoint import Width
from ..models.files import ModelFiles, Source
from .config import ModelConfig
from .decoder import Cache, Decoder
from .detokenizer import MAX_CONTEXT, Detokenizer
from .escaping import any_of
from .generation_config import GenerationConfig
from .model import EXPORTED_AS, Precision, TextModel
from .prompts import Prompt, PromptReader, is_chat
from .sampling import Sampler
from .tasks import ARITHMETIC
from .tokenizer import Tokenizer
from .tokens import Array, is_list

__all__ = ["Generator", "Prompt", "Stream"]


class Beginning(NamedTuple):
    """What a stream starts from."""

    ids: Array
    text: Detokenizer
    stop_ids: frozenset[int]
    max_tokens: int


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
        truncate: bool = False,
    ) -> "Stream":
        """The pieces of text that follow a str, a list of token ids, or a list of chat messages.

        It ends at one of the model's stop tokens, before a `stop` string, after `max_tokens`, or
        when the context is full. A prompt that leaves no room is an `InputError`; with `truncate`,
        a long one loses its start instead. A `temperature` of 0 takes the likeliest token. An
        option for sampling that is None has the value in the model's generation_config.json.
        """
        if not is_list(prompt) or isinstance(prompt, bytes):
            raise InputError(f"a prompt is a str or a list, but got {type(prompt).__name__}")
        if not (isinstance(max_tokens, int | np.integer) and max_tokens >= 1):
            raise InputError(f"max_tokens is an integer from 1 up, but got {max_tokens!r}")
        stops = [stop] if isinstance(stop, str) else list(stop or ())
        if not all(isinstance(each, str) and each for each in stops):
            raise InputError("each stop string must be a str that is not empty")
        sampling = self._generation.sampling(
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
        )
        stops = stops or self._generation.stop_strings
        begin = partial(self._begin, prompt, int(max_tokens), stops, truncate)
        return Stream(begin, Cache(self._decoder), Sampler(sampling, seed))

    async def _begin(
        self, prompt: Prompt, max_tokens: int, stops: Sequence[str], truncate: bool
    ) -> Beginning:
        room = max(self.max_length - max_tokens, self.max_length // 2, 1) if truncate else None
        ids, tokenizer = await self._prompts.read(prompt, room), self._tokenizer
        context, stop_ids = ids[-MAX_CONTEXT:].tolist(), self.stop_ids
        if is_chat(prompt):
            context = []
            # A model that was tuned to chat often keeps the stop tokens of the one it came from.
            if self._prompts.end_of_turn is not None:
                stop_ids |= {self._prompts.end_of_turn}
        found = {token for stop in stops for token in self._special_tokens.findall(stop)}
        spelled = {tokenizer.special_ids[token]: token for token in found}
        text = Detokenizer(tokenizer.decode, context, stops, spelled)
        return Beginning(ids, text, stop_ids, min(max_tokens, self.max_length - len(ids)))


class Stream:
    """An async iterator of text, for one task at a time.

    Its cache is freed when it ends, fails or is cancelled, and when it is closed or dropped. It is
    no async generator, because one that is dropped would keep its cache until the loop closed it.
    """

    def __init__(
        self, begin: Callable[[], Awaitable[Beginning]], cache: Cache, sampler: Sampler
    ) -> None:
        self._begin, self._sampler = begin, sampler
        self._cache: Cache | None = cache
        self.prompt_tokens = self.completion_tokens = 0
        self.first_token_at: float | None = None
        """By `time.perf_counter`."""
        self.finish_reason: Literal["stop", "length"] | None = None

    async def start(self) -> None:
        """Tokenise and check the prompt, if that is still to do."""
        if not self.prompt_tokens:
            self._ids, self._text, self._stop_ids, self._max_tokens = await self._begin()
            self.prompt_tokens = len(self._ids)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        try:
            while (cache := self._cache) is not None:
                await self.start()
                if piece := await self._step(cache):
                    return piece
        except BaseException:
            self._close()
            raise
        raise StopAsyncIteration

    async def aclose(self) -> None:
        self._close()

    async def _step(self, cache: Cache) -> str:
        sampler, ids = self._sampler, self._ids
        logits = await cache.logits_after(ids)
        choose = partial(sampler.choose, logits, ids, self.completion_tokens, self._stop_ids)
        token = await ARITHMETIC.run(choose, sampler.is_slow(logits, ids))
        self._ids = np.append(ids, token)
        self.completion_tokens += 1
        self.first_token_at = self.first_token_at or time.perf_counter()
        is_stop_token = token in self._stop_ids
        piece = "" if is_stop_token else self._text.add(token)
        if is_stop_token or self._text.is_stopped or self.completion_tokens >= self._max_tokens:
            piece += self._text.flush()
            self.finish_reason = "stop" if is_stop_token or self._text.is_stopped else "length"
            self._close()
        return piece

    def _close(self) -> None:
        if self._cache is not None:
            self._cache.close()
            self._cache = None
