"""A model's tokenizer, on any release of the tokenizers library from 0.22.

Releases before 1.0 keep padding and truncation in a tokenizer, and later ones take them in each
call. So the library only turns text into ids and back, which all releases do alike.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tokenizers

from .. import CompileError, InputError
from ..models.files import ModelFiles
from .escaping import Escaper, delete_marks, spelled_token
from .tasks import CHARACTERS_ON_LOOP
from .tokenizer_config import Json, TokenizerConfig, components, normalize_first
from .tokens import Array, Excerpt, Layout, Side, cut
from .vocabulary import tokenizer_spec

CHUNK = 2**14
"""Characters. A longer text is counted a chunk at a time, to find how much of it is needed."""
MARGIN = 128
"""The most tokens that may change where a text is split. WordPiece's words have up to 100."""


def most_characters(limit: int) -> int:
    """A longer text counts as over `limit` tokens. Prose has about 4 characters to a token."""
    return 32 * limit + 2**16


def from_json(text: str) -> Any:
    """The library's own tokenizer, ready to `encode` and `decode`."""
    tokenizer: Any = tokenizers.Tokenizer.from_str(text)
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


class Tokenizer:
    """It is safe from any thread.

    `overrides` take the place of settings in tokenizer_config.json. With `escapes`, an `Escaper`
    can hide its control tokens.
    """

    def __init__(
        self,
        files: ModelFiles,
        model_type: str,
        overrides: Mapping[str, Any],
        *,
        lower_case: bool = False,
        escapes: bool = False,
    ) -> None:
        self.config = config = TokenizerConfig(files, model_type, overrides)
        self._name, spec = files.name, tokenizer_spec(files, config)
        try:
            self.side = config.side(spec)
            spec["padding"] = spec["truncation"] = None
            if spec["model"].get("dropout"):
                spec["model"]["dropout"] = None  # It is for training, and makes the tokens random.
            config.apply(spec)
            if lower_case and not any(components(spec.get("normalizer"), "Lowercase")):
                normalize_first(spec, {"type": "Lowercase"})
            if escapes or config.splits_special_tokens:
                delete_marks(spec)
            self.json = json.dumps(spec)
            self._library = from_json(self.json)
        except CompileError:
            raise
        except Exception as error:  # Before 1.0, the library raises nothing more particular.
            raise CompileError(
                f"cannot read tokenizer.json of {files.name} with tokenizers "
                f"{tokenizers.__version__}: {error!r}"
            ) from error
        self.size: int = self._library.get_vocab_size()
        self.is_bpe = "merges" in spec["model"]
        self.added_tokens: list[Json] = spec["added_tokens"]
        specials = [token for token in self.added_tokens if token["special"]]
        self.special_ids: dict[str, int] = {
            token["content"]: self._library.token_to_id(token["content"]) for token in specials
        }
        self.special_tokens = {number: token for token, number in self.special_ids.items()}
        unknown = spec["model"].get("unk_token")
        self._unknown_id = self.id_of(unknown) if unknown else spec["model"].get("unk_id")
        self._escape = Escaper(specials) if config.splits_special_tokens else None

    def id_of(self, token: str | None) -> int | None:
        found: int | None = self._library.token_to_id(token) if token else None
        return found

    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens are left out."""
        text: str = self._library.decode(ids)
        return text

    def encode(self, text: str, limit: int, side: Side | None, is_escaped: bool = False) -> Excerpt:
        """With no special tokens added. The time that it takes is bounded by `limit`.

        With no `side`, a text that is over the limit will be refused, so it may give no ids. In a
        text that `is_escaped`, the only special tokens may be those that it spells exactly.
        """
        if side is not None:
            part = cut(text, self._characters_needed(text, limit, side), side)
        elif most_characters(limit) >= len(text) == self._characters_needed(text, limit, "right"):
            part = text
        else:
            return Excerpt(np.zeros(0, np.int64), limit + 1)
        ids = np.array(self._encoding(part).ids, np.int64)
        if is_escaped:
            self._check_special_tokens(part, ids)
        if len(part) == len(text):
            return Excerpt(ids, len(ids))
        return Excerpt(ids, max(len(ids) * len(text) // len(part), limit + 1))

    def layout(self, count: int) -> Layout:
        """For 1 or 2 texts. It is found by trial, as releases describe it in different ways."""
        for probe in self._probes():
            with contextlib.suppress(Exception):  # The vocabulary may lack it.
                (token,) = self._library.encode(probe, add_special_tokens=False).ids
                if count == 1:
                    whole = self._library.encode(probe)
                else:
                    (whole,) = self._library.encode_batch([(probe, probe)])
                slots = [index for index, each in enumerate(whole.ids) if each == token]
                if len(slots) == count:
                    types = whole.type_ids if self.config.has_type_ids else [0] * len(whole.ids)
                    return Layout(whole.ids, types, slots)
        raise CompileError(f"cannot tell where the tokenizer of {self._name} puts special tokens")

    def _probes(self) -> Iterator[str]:
        yield "a"
        for token in range(self.size):
            yield self.decode([token])

    def _characters_needed(self, text: str, limit: int, side: Side) -> int:
        """Those that give over `limit` tokens, of which none is changed by the rest of the text."""
        most = min(len(text), most_characters(limit))
        read = certain = 0
        while read + CHUNK < most:
            start = read if side == "right" else len(text) - read - CHUNK
            certain += max(len(self._encoding(text[start : start + CHUNK])) - MARGIN, 0)
            read += CHUNK
            if certain > limit:
                return read
        return most

    def _encoding(self, text: str) -> Any:
        text = self._escape(text) if self._escape else text
        try:
            if len(text) <= CHARACTERS_ON_LOOP:
                return self._library.encode(text, add_special_tokens=False)
            # Before 1.0, `encode` holds the GIL.
            return self._library.encode_batch([text], add_special_tokens=False)[0]
        except TypeError:  # How the library says that a string is not valid Unicode.
            raise InputError(
                "a text holds half of a surrogate pair, which is no character"
            ) from None
        except Exception as error:
            raise InputError(f"a text cannot be tokenised: {error}") from None

    def _check_special_tokens(self, text: str, ids: Array) -> None:
        """A normaliser or the vocabulary itself may make a special token of ordinary text."""
        found, counts = np.unique(ids[np.isin(ids, [*self.special_tokens])], return_counts=True)
        for token, count in zip(found.tolist(), counts.tolist(), strict=True):
            if token != self._unknown_id and count > text.count(self.special_tokens[token]):
                raise spelled_token(self.special_tokens[token])
