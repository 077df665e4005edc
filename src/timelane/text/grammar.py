"""Constrained decoding: which tokens a JSON schema or a grammar allows next, by llguidance."""

import json
import threading
from collections.abc import Collection, Mapping
from typing import Any

import llguidance
import numpy as np

from .. import ExecutionError, InputError
from .tokens import Array

ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""As chat templates write the arguments of a call."""
INDENTED = {"whitespace_pattern": r"[ ]|\n[ \t]{0,32}"}
"""Between two tokens of JSON, at most a space or a new line. Denied that, a model writes its line
breaks inside a string. Given more, one that would rather write something else can pad for ever."""
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


def json_rule(schema: Any, name: str, layout: Mapping[str, Any]) -> str:
    """A schema as an expression of a Lark grammar. `name` is what an error calls it."""
    if not isinstance(schema, Mapping):
        raise InputError(f"{name} is a JSON schema, as a dict, but got {type(schema).__name__}")
    try:
        # That replaces any options of the schema's own, which could turn its enforcement off.
        return "%json " + json.dumps({**schema, "x-guidance": layout}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{name} is not JSON: {error}") from None


class _PlainTextTokenizer:
    """For llguidance to tokenise the text that a grammar forces, such as a schema's `const`.

    Its own tokenizer would make a special token of text that spells one, and then refuse it.
    """

    bos_token_id = None

    def __init__(self, base: llguidance.LLTokenizer) -> None:
        self._base, self.eos_token_id = base, base.eos_token
        self.tokens = [base.decode_bytes([token]) for token in range(base.vocab_size)]
        self.special_token_ids = list(filter(base.is_special_token, range(base.vocab_size)))

    def __call__(self, text: bytes) -> list[int]:
        base = self._base
        ids = base.tokenize_bytes(text)
        if any(map(base.is_special_token, ids)) or base.decode_bytes(ids) != text:
            return base.greedy_tokenize(text.decode())
        return ids


class Vocabulary:
    """The bytes of a tokenizer's tokens, which are indexed on first use. Its methods block."""

    def __init__(self, tokenizer_json: str) -> None:
        self._json, self._lock = tokenizer_json, threading.Lock()
        self._indexes: dict[frozenset[int], llguidance.LLTokenizer] = {}

    def index(self, stop_ids: frozenset[int]) -> llguidance.LLTokenizer:
        with self._lock:
            if stop_ids not in self._indexes:
                stops = sorted(stop_ids) or None
                try:
                    plain = _PlainTextTokenizer(llguidance.LLTokenizer(self._json, eos_token=stops))
                    wrapper = llguidance.TokenizerWrapper(plain)
                    index = llguidance.LLTokenizer(wrapper, eos_token=stops)
                except ValueError as error:
                    raise InputError(
                        f"schemas, tools and logprobs cannot use this model's tokenizer: {error}"
                    ) from None
                self._indexes[stop_ids] = index
            return self._indexes[stop_ids]

    def __reduce__(self) -> tuple[Any, ...]:
        return Vocabulary, (self._json,)


class Constraint:
    """Follows one text through a Lark grammar."""

    def __init__(
        self, index: llguidance.LLTokenizer, grammar: str, stop_ids: Collection[int]
    ) -> None:
        self._matcher = llguidance.LLMatcher(index, grammar, log_level=0, limits=_LIMITS)
        self._size = index.vocab_size
        # For a model with no stop token, llguidance takes some other token for one.
        self._false_stops = [token for token in index.eos_tokens if token not in stop_ids]
        if problem := self._matcher.get_error() or "; ".join(self._matcher.get_grammar_warnings()):
            # After the cause, it quotes the grammar.
            cause = problem.splitlines()[0]
            raise InputError(f"the schema cannot be enforced: {cause:.500}")

    @property
    def is_complete(self) -> bool:
        """Whether nothing more may follow."""
        return self._matcher.is_stopped()

    def allowed(self, count: int) -> Array:
        """A bool for each of a model's `count` logits, which may be more than it has tokens."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(bits, count=count, bitorder="little").view(bool)
        allowed[self._size :] = False
        allowed[self._false_stops] = False
        return allowed

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().splitlines()[0]
            raise ExecutionError(f"the schema could not be followed: {cause:.500}")
