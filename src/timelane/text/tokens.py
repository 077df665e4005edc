"""Token ids: checking them, cutting them, and putting a model's special tokens round them."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import InputError

Array = NDArray[Any]
Side = Literal["left", "right"]
"""The end at which a text is cut."""
Truncate = bool | Side
"""Whether to cut a text that is too long. True cuts where the model's tokenizer says."""

IDS_AT_ONCE = 2**16
"""Converting a list holds the GIL, for a few milliseconds at this size."""


class TooLong(InputError):
    """A text has more tokens than the model takes."""


class Tokens(NamedTuple):
    ids: Array
    type_ids: Array
    prompt_length: int = 0
    """The tokens at the start that pooling leaves out."""


class Excerpt(NamedTuple):
    """A text's tokens. Of one that is over a limit, only enough from the end that would be kept."""

    ids: Array
    length: int
    """The tokens in the whole text. It is an estimate, and over the limit, if not all were read."""


def cut(items: Any, count: int, side: Side) -> Any:
    return items[:count] if side == "right" else items[max(len(items) - count, 0) :]


class Layout:
    """Where a model's special tokens go round one text, or round the two of a pair."""

    def __init__(self, ids: Sequence[int], type_ids: Sequence[int], slots: Sequence[int]) -> None:
        """`slots` are the indexes of the tokens that stand for the texts."""
        self._slots, self._type_ids = list(slots), np.array(type_ids, np.int64)
        starts, ends = [0, *(slot + 1 for slot in slots)], [*slots, len(ids)]
        self._specials = [np.array(ids[a:b], np.int64) for a, b in zip(starts, ends, strict=True)]
        self.added = len(ids) - len(slots)

    def fits(self, texts: Sequence[Excerpt], limit: int) -> bool:
        return self.added + sum(text.length for text in texts) <= limit

    def join(self, texts: Sequence[Excerpt], limit: int, side: Side) -> Tokens:
        """At most `limit` tokens. Of a pair, the longer text is cut first."""
        kept = _shares([text.length for text in texts], max(limit - self.added, 0))
        pieces, repeats = [self._specials[0]], np.ones(len(self._type_ids), np.intp)
        for index, text in enumerate(texts):
            ids = cut(text.ids, kept[index], side)
            pieces += ids, self._specials[index + 1]
            repeats[self._slots[index]] = len(ids)
        return Tokens(np.concatenate(pieces), self._type_ids.repeat(repeats))

    def fit_ids(self, ids: object, limit: int, side: Side, vocabulary_size: int) -> Array:
        """At most `limit` of a caller's ids, with the special tokens that they have at the ends."""
        if isinstance(ids, bytes) or not is_list(ids):
            raise InputError(
                f"a text is a str or a list of token ids, but got {type(ids).__name__}"
            )
        given: Any = ids
        kept = _checked_ids(cut(given, limit, side), vocabulary_size)
        first, last = self._specials
        if len(given) > limit > self.added:
            if list(cut(given, len(first), "right")) == first.tolist():
                kept[: len(first)] = first
            if list(cut(given, len(last), "left")) == last.tolist():
                kept[limit - len(last) :] = last
        return kept


BARE = Layout([0], [0], [0])
"""For a text that has its special tokens already."""


def is_list(value: object) -> bool:
    return isinstance(value, Sequence) or (isinstance(value, np.ndarray) and value.ndim == 1)


def _shares(lengths: Sequence[int], room: int) -> Sequence[int]:
    """How many tokens each text keeps, as the tokenizers library's "longest_first" has it."""
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [room - shorter, shorter] if lengths[0] > lengths[1] else [shorter, room - shorter]


def _checked_ids(ids: Any, vocabulary_size: int) -> Array:
    checked = np.empty(len(ids), np.int64)
    for start in range(0, len(ids), IDS_AT_ONCE):
        part = ids[start : start + IDS_AT_ONCE]
        for each in part:
            is_integer = type(each) is int or isinstance(each, np.integer)
            if not (is_integer and 0 <= each < vocabulary_size):
                # The text of a huge list or number takes long to make.
                shown = each if is_integer and abs(each) < 2**64 else type(each).__name__
                raise InputError(
                    f"this model's token ids are from 0 to {vocabulary_size - 1}, but got {shown}"
                )
        checked[start : start + IDS_AT_ONCE] = part
    return checked
