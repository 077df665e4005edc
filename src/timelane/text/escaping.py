"""Keeps text that spells a control token from becoming that token.

The tokenizer looks for its added tokens before it normalises a text. So a mark inside a spelling
hides the token, and a first normaliser that deletes the mark leaves the text as it was written.
"""

import re
from collections.abc import Collection, Iterable
from itertools import groupby

from .. import InputError
from .tokenizer_config import Json, normalize_first

MARK = "\ufdd0\ufdef"
"""Unicode keeps these noncharacters for a program's own use."""
CHARACTERS_AT_ONCE = 2**16
"""A search holds the GIL."""
_LONGEST_MATCH = 32
"""The pattern nests a group for each character. A mark that was not needed does no harm."""


def looks_like_markup(token: str) -> bool:
    return token.startswith(("<", "["))


def delete_marks(spec: Json) -> None:
    """Change `spec`, which is what tokenizer.json holds, so that marks hide its control tokens."""
    normalize_first(spec, {"type": "Replace", "pattern": {"String": MARK}, "content": ""})
    if len(spec["normalizer"]["normalizers"]) == 1:
        # There was no normaliser, so it made no difference that a token is looked for after it.
        for token in spec["added_tokens"]:
            if token["special"] or looks_like_markup(token["content"]):
                token["normalized"] = False


def any_of(words: Iterable[str], or_else: str | None = None) -> str:
    """A pattern for the words, as a trie, so that thousands of them cost no more than a few.

    After a first character, a match of `or_else` does in place of the rest of a word.
    """
    words, branches = sorted(words, reverse=True), []
    if len(words) == 1 and or_else is None:
        return re.escape(words[0])
    for first, group in groupby(words, lambda word: word[:1]):
        if not first:
            branches.append("")
            continue
        rest = any_of((word[1:] for word in group), or_else)
        branches.append(re.escape(first) + (f"(?:{rest}|{or_else})" if or_else else f"(?:{rest})"))
    return "|".join(branches) if branches else "(?!)"


class Escaper:
    """`tokens` are entries of `added_tokens`, from a spec that has been through `delete_marks`."""

    def __init__(self, tokens: Collection[Json]) -> None:
        spellings = {token["content"][:_LONGEST_MATCH] for token in tokens}
        self._unhideable = [
            token["content"]
            for token in tokens
            if token["normalized"] or len(token["content"]) == 1
        ]
        # A text that ends in part of a token is marked too, since the next may hold the rest.
        ending, branches = r"\s*\Z", []
        for first, group in groupby(sorted(spellings), lambda spelling: spelling[0]):
            rest = any_of((spelling[1:] for spelling in group), ending)
            branches.append(f"{re.escape(first)}(?={rest}|{ending})")
        self._first_characters = re.compile("|".join(branches) or "(?!)")

    def __call__(self, text: str) -> str:
        for token in self._unhideable:
            if token in text:
                raise spelled_token(token)
        starts = range(0, len(text), CHARACTERS_AT_ONCE)
        parts = (text[start : start + CHARACTERS_AT_ONCE] for start in starts)
        return "".join(self._first_characters.sub(_marked, part) for part in parts)


def _marked(match: re.Match[str]) -> str:
    return match[0] + MARK


def spelled_token(token: str) -> InputError:
    return InputError(
        f"a text spells the control token {token}, which this model's tokenizer cannot read as "
        "plain text. Leave it out, or spell it another way"
    )
