"""What all text models share, and what those share that read a whole text in one call."""

from collections.abc import Callable, Sequence, Sized
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import anyio.to_thread
import numpy as np
from tokenizers import Truncation

from ...errors import InputError
from ...scheduler.ir.program import Array
from ..devices import Device
from ..loading import compile
from ..module import Module
from .files import ModelFiles, Source
from .tasks import concurrently
from .tokens import (
    Tokens,
    TooLong,
    checked_ids,
    encode,
    feed,
    is_cache_input,
    load_tokenizer,
    model_length,
    off_loop_if_long,
    token_inputs,
)

CALLS_AT_ONCE = 64
"""For one list of texts. That fills the batches, and a long list takes no more memory."""


class Pair(NamedTuple):
    query: str
    document: str


Text = str | Pair | Sequence[int]


class TextModel:
    """A module and its tokenizer. It is tied to no event loop, and is safe from any thread."""

    task: ClassVar[str]
    """optimum's name for what the model does."""
    module: Module

    def __init__(self, files: ModelFiles) -> None:
        self._model_file = files.model(self.task)
        self._tokenizer = load_tokenizer(files)
        self._vocabulary_size = self._tokenizer.get_vocab_size()
        self.max_length = model_length(files)

    @classmethod
    async def load(
        cls, source: Source, file: str | None = None, device: Device | None = None, **options: Any
    ) -> Self:
        """Make one on another thread, so that the event loop goes on."""
        make: Callable[..., Self] = cls
        work = partial(make, source, file, device, **options)
        return await anyio.to_thread.run_sync(work, abandon_on_cancel=True)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._model_file}>"


class Encoder(TextModel):
    """Each text is a call of its own, so none is padded, and calls that are ready batch."""

    def __init__(self, files: ModelFiles, device: Device | None) -> None:
        super().__init__(files)
        self.module = compile(self._model_file, device=device)
        self._token_inputs = token_inputs(self.module.inputs, files.name)
        # An embedding model that is built on a decoder may be exported with inputs for a cache.
        self._empty_cache = {
            name: np.zeros([1, *(n if isinstance(n, int) else 0 for n in s.shape[1:])], s.dtype)
            for name, s in self.module.inputs.items()
            if is_cache_input(name)
        }

    async def _tokenize(self, texts: Sequence[Text], truncate: bool) -> list[Tokens]:
        parts = (part for text in texts for part in (text if isinstance(text, Pair) else [text]))
        size = sum(len(part) + 1 for part in parts if isinstance(part, Sized))
        return await off_loop_if_long(
            size, lambda: [self._tokens_of(text, n, truncate) for n, text in enumerate(texts)]
        )

    def _tokens_of(self, text: Text, index: int, truncate: bool) -> Tokens:
        kept = self.max_length if truncate else self.max_length + 1
        if isinstance(text, str | Pair):
            encoding = encode(self._tokenizer, text, Truncation(kept))
            tokens = Tokens(np.array(encoding.ids, np.int64), np.array(encoding.type_ids, np.int64))
        else:
            ids = checked_ids(text, self._vocabulary_size)[:kept]
            tokens = Tokens(ids, np.zeros_like(ids))
        if len(tokens.ids) > self.max_length:
            raise TooLong(f"text {index} is over this model's limit of {self.max_length} tokens")
        if not len(tokens.ids):
            raise InputError(f"text {index} has no tokens")
        return tokens

    def _inputs_of(self, tokens: Tokens) -> dict[str, Any]:
        return feed(self._token_inputs, tokens) | self._empty_cache

    async def _run(
        self, texts: Sequence[Tokens], output: str, finish: Callable[[Array], Array]
    ) -> Array:
        """A float32 row for each text: what `finish` makes of its output."""

        async def call(tokens: Tokens) -> Array:
            outputs = await self.module.invoke(self._inputs_of(tokens), named=True)
            return finish(outputs[output][0].astype(np.float32, copy=False))

        return np.array(await concurrently(call, texts, CALLS_AT_ONCE), np.float32)
