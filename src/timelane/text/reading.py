"""From the texts that callers give an embedder or a reranker to the model's tokens."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import takewhile
from typing import Any, TypeVar

import numpy as np

from .. import CompileError, InputError
from .chat import read_template
from .config import ModelConfig
from .files import ModelFiles
from .recipe import Recipe
from .tasks import CHARACTERS_ON_LOOP, TOKENIZING
from .tokenizer import Tokenizer
from .tokens import BARE, Excerpt, Layout, Tokens, TooLong, is_list

T = TypeVar("T")
Text = str | Sequence[int]

CHARACTERS_IN_A_TURN = 2**16
"""A long list goes to a thread in parts, so that it can be cancelled and others get a turn."""
_CHARACTERS_FOR_A_TEXT = 32
"""What even an empty text costs."""


class TextReader:
    """`roles` has a name for each text that the model reads at once, as its template knows them."""

    def __init__(
        self, files: ModelFiles, config: ModelConfig, recipe: Recipe, roles: Sequence[str]
    ) -> None:
        self._tokenizer = tokenizer = Tokenizer(
            files, config.model_type, recipe.tokenizer_overrides, lower_case=recipe.lower_case
        )
        self._roles, self._prompt = roles, recipe.prompt
        self.max_length = config.lowest_limit(
            recipe.max_length or tokenizer.config.max_length,
            None if recipe.max_length and config.can_pass_positions else config.positions,
            config.long_rope_switch,  # An export may have only the angles for shorter texts.
        )

        self._layout, self._variables = tokenizer.layout(len(roles)), recipe.template_variables
        formats = recipe.message_formats
        self._template = read_template(files, tokenizer.config) if any(formats) else None
        usable = [each for each in formats if each is None or self._template_shows_texts(each)]
        if not usable:
            raise CompileError(
                f"{files.name} takes its texts as messages, but has no chat template with a place "
                f"for the roles {list(roles)}"
            )
        self._format = usable[0]
        self._template_end = self._end_of_template() if self._format else []
        if self.max_length <= self._layout.added:
            raise CompileError(f"a limit of {self.max_length} tokens leaves {files.name} no room")

    def prompt_length(self) -> int:
        """The tokens that pooling leaves out, if it leaves out the prompt."""
        if not self._prompt or self._format:
            return 0
        alone = self._tokenizer.layout(1).join(
            [self._encode(self._prompt, True)], self.max_length, "right"
        )
        is_closed = len(alone.ids) > 0 and int(alone.ids[-1]) in self._tokenizer.special_tokens
        return len(alone.ids) - is_closed

    async def read(self, texts: Sequence[Text], truncate: bool, unpooled: int) -> list[Tokens]:
        """`unpooled` becomes the `prompt_length` of each text that gets a prompt."""

        def tokens_of(text: Text, index: int) -> Tokens:
            if not isinstance(text, str):
                return self._of_ids(text, index, truncate)
            if self._format:
                return self._of_messages([text], index, truncate)
            parts = [self._encode(self._prompt + text, truncate)]
            return self._joined(self._layout, parts, index, truncate, unpooled)

        return await _each(tokens_of, texts, len(self._prompt))

    async def read_pairs(
        self, query: str, documents: Sequence[str], truncate: bool, unpooled: int
    ) -> list[Tokens]:
        if self._format:
            return await _each(
                lambda text, index: self._of_messages([query, text], index, truncate),
                documents,
                len(query),
            )
        (first,) = await _each(lambda text, _: self._encode(self._prompt + text, truncate), [query])

        def tokens_of(document: str, index: int) -> Tokens:
            parts = [first, self._encode(document, truncate)]
            return self._joined(self._layout, parts, index, truncate, unpooled)

        return await _each(tokens_of, documents)

    def _encode(self, text: str, truncate: bool) -> Excerpt:
        side = self._tokenizer.side if truncate else None
        return self._tokenizer.encode(text, self.max_length, side)

    def _joined(
        self, layout: Layout, parts: Sequence[Excerpt], index: int, truncate: bool, unpooled: int
    ) -> Tokens:
        if not (truncate or layout.fits(parts, self.max_length)):
            raise self._too_long(index)
        ids, type_ids, _ = layout.join(parts, self.max_length, self._tokenizer.side)
        return _not_empty(Tokens(ids, type_ids, unpooled), index)

    def _of_ids(self, given: Any, index: int, truncate: bool) -> Tokens:
        tokenizer = self._tokenizer
        ids = self._layout.fit_ids(given, self.max_length, tokenizer.side, tokenizer.size)
        if len(given) > self.max_length and not truncate:
            raise self._too_long(index)
        return _not_empty(Tokens(ids, np.zeros_like(ids)), index)

    def _too_long(self, index: int) -> TooLong:
        what = f"text {index}" if len(self._roles) == 1 else f"document {index}, with the query,"
        return TooLong(
            f"{what} is over this model's limit of {self.max_length} tokens. "
            "Split it, or set truncate to have it cut"
        )

    def _of_messages(self, texts: Sequence[str], index: int, truncate: bool) -> Tokens:
        whole = self._encode(self._render(texts, self._format), truncate)
        tokens = self._joined(BARE, [whole], index, truncate, 0)
        # The model is read at the template's last tokens, so a cut must leave those.
        if whole.length > self.max_length and (end := self._template_end[-len(tokens.ids) :]):
            tokens.ids[-len(end) :] = end
        return tokens

    def _render(self, texts: Sequence[str], format: str | None) -> str:
        assert self._template is not None
        turns = [("system", self._prompt)] if self._prompt else []
        turns += zip(self._roles, texts, strict=True)
        is_flat = format == "flat"
        messages = [
            {"role": role, "content": text if is_flat else [{"type": "text", "text": text}]}
            for role, text in turns
        ]
        return self._template.render(messages, self._variables)

    def _template_shows_texts(self, format: str) -> bool:
        samples = [f"the {role}'s own text" for role in self._roles]
        try:
            shown = self._render(samples, format) if self._template else ""
        except InputError:
            return False
        return all(sample in shown for sample in samples)

    def _end_of_template(self) -> list[int]:
        """The tokens that follow the last text, whatever that is."""
        renderings = [
            self._render([text] * len(self._roles), self._format) for text in ("0", "1 2 3 4")
        ]
        encode = partial(self._tokenizer.encode, limit=self.max_length, side="left")
        backwards = zip(*(encode(text).ids[::-1].tolist() for text in renderings), strict=False)
        return [one for one, _ in takewhile(lambda pair: pair[0] == pair[1], backwards)][::-1]


def _not_empty(tokens: Tokens, index: int) -> Tokens:
    if not len(tokens.ids):
        raise InputError(f"text {index} has no tokens")
    return tokens


async def _each(work: Callable[[Any, int], T], texts: Sequence[Any], more: int = 0) -> list[T]:
    """`work` on each text and its index. It reads `more` characters besides each text."""
    results: list[T] = []
    for indexes, size in _turns(texts, more + _CHARACTERS_FOR_A_TEXT):
        turn: Callable[[], list[T]] = partial(
            list, map(work, texts[indexes.start : indexes.stop], indexes)
        )
        results += await TOKENIZING.run(turn, is_slow=size > CHARACTERS_ON_LOOP)
    return results


def _turns(texts: Sequence[Any], more: int) -> Iterator[tuple[range, int]]:
    start = size = 0
    for end, text in enumerate(texts, 1):
        size += more + (len(text) if is_list(text) else 0)
        if size >= CHARACTERS_IN_A_TURN or end == len(texts):
            yield range(start, end), size
            start, size = end, 0
