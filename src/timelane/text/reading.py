"""From the texts that callers give an embedder or a reranker to the model's tokens."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import takewhile
from typing import Any, TypeVar

import numpy as np

from .. import CompileError, InputError
from ..models.files import ModelFiles
from .config import ModelConfig
from .recipe import Recipe
from .tasks import CHARACTERS_ON_LOOP, TOKENIZING
from .tokenizer import Tokenizer
from .tokens import BARE, Excerpt, Layout, Side, Tokens, TooLong, Truncate, is_list

T = TypeVar("T")
Text = str | Sequence[int]

CHARACTERS_IN_A_TURN = 2**16
"""A long list goes to a thread in parts, so that it can be cancelled and others get a turn."""
_CHARACTERS_FOR_A_TEXT = 32
"""What even an empty text costs."""


class TextReader:
    """`roles` has a name for each text that the model reads at once, as its template knows them.

    `is_export` is for an ONNX file.
    """

    def __init__(
        self,
        files: ModelFiles,
        config: ModelConfig,
        recipe: Recipe,
        roles: Sequence[str],
        is_export: bool,
    ) -> None:
        self._tokenizer = tokenizer = Tokenizer(
            files, config.model_type, recipe.tokenizer_overrides, lower_case=recipe.lower_case
        )
        self._roles, self._prompt = roles, recipe.prompt
        self.max_length = config.lowest_limit(
            recipe.max_length or tokenizer.config.max_length,
            None if recipe.max_length and config.can_pass_positions else config.positions,
            config.long_rope_switch if is_export else None,  # It may lack the other angles.
        )

        self._layouts: dict[int, Layout] = {}
        self._layout, self._variables = self._layout_for(len(roles)), recipe.template_variables
        formats = recipe.message_formats
        self._template = None
        if any(formats):
            from .chat import read_template  # Few encoders need Jinja, which is slow to import.

            self._template = read_template(files, tokenizer.config)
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

    def prompt_length(self, prompt: str) -> int:
        """The tokens that pooling leaves out, if it leaves out the prompt."""
        if not prompt or self._format:
            return 0
        alone = self._layout_for(1).join([self._encode(prompt, True)], self.max_length, "right")
        is_closed = len(alone.ids) > 0 and int(alone.ids[-1]) in self._tokenizer.special_tokens
        return len(alone.ids) - is_closed

    async def read(
        self, texts: Sequence[Text], truncate: Truncate, prompt: str, unpooled: int
    ) -> list[Tokens]:
        """`unpooled` becomes the `prompt_length` of each text that gets a prompt."""

        def tokens_of(text: Text, index: int) -> Tokens:
            if not isinstance(text, str):
                return self._of_ids(text, index, truncate)
            if self._format:
                return self._of_messages([text], prompt, index, truncate)
            parts = [self._encode(prompt + text, truncate)]
            return self._joined(self._layout, parts, index, truncate, unpooled)

        return await _each(tokens_of, texts, len(prompt))

    async def read_pairs(
        self,
        query: str,
        documents: Sequence[str],
        truncate: Truncate,
        unpooled: int,
        most: int | None,
    ) -> list[Tokens]:
        """Each document is first cut to its first `most` tokens."""
        most = most if most and most < self.max_length else None
        if self._format:
            if most:
                raise InputError("this model reads through a template, so only a pair can be cut")
            return await _each(
                lambda text, index: self._of_messages([query, text], self._prompt, index, truncate),
                documents,
                len(query),
            )
        (first,) = await _each(lambda text, _: self._encode(self._prompt + text, truncate), [query])

        def tokens_of(document: str, index: int) -> Tokens:
            if most:
                ids = self._tokenizer.encode(document, most, "right").ids[:most]
            second = Excerpt(ids, len(ids)) if most else self._encode(document, truncate)
            return self._joined(self._layout, [first, second], index, truncate, unpooled)

        return await _each(tokens_of, documents)

    async def read_texts_or_pairs(self, items: Sequence[Any], truncate: Truncate) -> list[Tokens]:
        def tokens_of(item: Any, index: int) -> Tokens:
            texts = [item] if isinstance(item, str) else item
            if self._format:
                if len(texts) != len(self._roles):
                    raise InputError(f"text {index} must be a pair, of {' and '.join(self._roles)}")
                return self._of_messages(texts, self._prompt, index, truncate)
            first, *others = texts
            parts = [self._encode(text, truncate) for text in (self._prompt + first, *others)]
            return self._joined(self._layout_for(len(parts)), parts, index, truncate, 0)

        return await _each(tokens_of, items)

    def _layout_for(self, count: int) -> Layout:
        if count not in self._layouts:
            self._layouts[count] = self._tokenizer.layout(count)
        return self._layouts[count]

    def _side(self, truncate: Truncate) -> Side:
        return truncate if truncate in ("left", "right") else self._tokenizer.side

    def _encode(self, text: str, truncate: Truncate) -> Excerpt:
        side = self._side(truncate) if truncate else None
        return self._tokenizer.encode(text, self.max_length, side)

    def _joined(
        self,
        layout: Layout,
        parts: Sequence[Excerpt],
        index: int,
        truncate: Truncate,
        unpooled: int,
    ) -> Tokens:
        if not (truncate or layout.fits(parts, self.max_length)):
            raise self._too_long(index)
        ids, type_ids, _ = layout.join(parts, self.max_length, self._side(truncate))
        return _not_empty(Tokens(ids, type_ids, unpooled), index)

    def _of_ids(self, given: Any, index: int, truncate: Truncate) -> Tokens:
        tokenizer = self._tokenizer
        ids = self._layout.fit_ids(given, self.max_length, self._side(truncate), tokenizer.size)
        if len(given) > self.max_length and not truncate:
            raise self._too_long(index)
        return _not_empty(Tokens(ids, np.zeros_like(ids)), index)

    def _too_long(self, index: int) -> TooLong:
        what = f"text {index}" if len(self._roles) == 1 else f"document {index}, with the query,"
        return TooLong(
            f"{what} is over this model's limit of {self.max_length} tokens. "
            "Split it, or set truncate to have it cut"
        )

    def _of_messages(
        self, texts: Sequence[str], prompt: str, index: int, truncate: Truncate
    ) -> Tokens:
        whole = self._encode(self._render(texts, prompt, self._format), truncate)
        tokens = self._joined(BARE, [whole], index, truncate, 0)
        # The model is read at the template's last tokens, so a cut must leave those.
        if whole.length > self.max_length and (end := self._template_end[-len(tokens.ids) :]):
            tokens.ids[-len(end) :] = end
        return tokens

    def _render(self, texts: Sequence[str], prompt: str, format: str | None) -> str:
        assert self._template is not None
        turns = [("system", prompt)] if prompt else []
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
            shown = self._render(samples, self._prompt, format) if self._template else ""
        except InputError:
            return False
        return all(sample in shown for sample in samples)

    def _end_of_template(self) -> list[int]:
        """The tokens that follow the last text, whatever that is."""
        renderings = [
            self._render([text] * len(self._roles), self._prompt, self._format)
            for text in ("0", "1 2 3 4")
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


def _size(text: object) -> int:
    """The characters of a text or a pair, or the number of token ids."""
    parts: Any = text if is_list(text) else ()
    is_pair = not isinstance(parts, str) and 0 < len(parts) <= 2 and isinstance(parts[0], str)
    return sum(len(each) for each in parts if isinstance(each, str)) if is_pair else len(parts)


def _turns(texts: Sequence[Any], more: int) -> Iterator[tuple[range, int]]:
    start = size = 0
    for end, text in enumerate(texts, 1):
        size += more + _size(text)
        if size >= CHARACTERS_IN_A_TURN or end == len(texts):
            yield range(start, end), size
            start, size = end, 0
