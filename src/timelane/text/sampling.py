"""Chooses the next token. The settings have the meanings and the order of transformers."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .. import ExecutionError, InputError
from .tokens import Array

_INTEGER = int | np.integer
_NUMBER = _INTEGER | float | np.floating

LOGITS_ON_LOOP = 2**12
"""Sampling from fewer takes no longer than handing them to a thread."""
_BITS_BELOW_BUCKET = 46
"""Of a float64, which leaves 64 buckets for each power of two."""


class Bias(NamedTuple):
    """What is added to the logit of `token` where the text ends in `before`."""

    before: tuple[int, ...]
    token: int
    amount: float


@dataclass(frozen=True, kw_only=True)
class Sampling:
    temperature: float = 1
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    repetition_penalty: float = 1
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    no_repeat_ngram_size: int = 0
    min_length: int = 0
    min_new_tokens: int | None = None
    begin_suppress_tokens: tuple[int, ...] = ()
    biases: tuple[Bias, ...] = ()

    def __post_init__(self) -> None:
        if not (isinstance(self.temperature, _NUMBER) and 0 <= self.temperature < math.inf):
            raise InputError(f"temperature is a number from 0 up, but got {self.temperature!r}")
        if not (isinstance(self.top_k, _INTEGER) and self.top_k >= 0):
            raise InputError(f"top_k is an integer from 0 up, but got {self.top_k!r}")
        for name, share in (("top_p", self.top_p), ("min_p", self.min_p)):
            if not (isinstance(share, _NUMBER) and 0 <= share <= 1):
                raise InputError(f"{name} is a number from 0 to 1, but got {share!r}")
        penalty = self.repetition_penalty
        if not (isinstance(penalty, _NUMBER) and 0 < penalty < math.inf):
            raise InputError(f"repetition_penalty is a number above 0, but got {penalty!r}")
        for name in ("presence_penalty", "frequency_penalty"):
            if not (isinstance(penalty := getattr(self, name), _NUMBER) and -2 <= penalty <= 2):
                raise InputError(f"{name} is a number from -2 to 2, but got {penalty!r}")
        if not isinstance(self.logit_bias, Mapping) or not all(
            isinstance(token, _INTEGER) and isinstance(bias, _NUMBER) and -100 <= bias <= 100
            for token, bias in self.logit_bias.items()
        ):
            raise InputError("logit_bias maps token ids to numbers from -100 to 100")

    @property
    def counts_tokens(self) -> bool:
        return self.presence_penalty != 0 or self.frequency_penalty != 0

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0 or self.top_p == 0


class Sampler:
    """For one text. It has random numbers of its own, so no text depends on any other."""

    def __init__(self, sampling: Sampling, seed: int | None) -> None:
        if not (seed is None or isinstance(seed, _INTEGER)):
            raise InputError(f"seed is an integer or None, but got {seed!r}")
        self._sampling = sampling
        self._biased = np.array(list(sampling.logit_bias), np.int64)
        self._amounts = np.array(list(sampling.logit_bias.values()), np.float32)
        self._random = np.random.default_rng(None if seed is None else int(seed) % 2**64)

    def is_slow(self, logits: Array, ids: Array) -> bool:
        """Whether `choose` is worth a thread. The maximum of float32s takes microseconds."""
        sampling = self._sampling
        reads_text = sampling.repetition_penalty != 1 or sampling.no_repeat_ngram_size > 0
        reads_text |= sampling.counts_tokens
        is_maximum = sampling.is_greedy and logits.dtype == np.float32
        work = len(ids) * reads_text + len(logits) * (not is_maximum) + 32 * len(sampling.biases)
        return work + len(self._biased) > LOGITS_ON_LOOP

    def choose(
        self,
        logits: Array,
        ids: Array,
        written: int,
        stop_ids: Collection[int],
        allowed: Array | None = None,
    ) -> int:
        """The token after `ids`, of which the model has `written` the last. It may change `logits`.

        `allowed` has a bool for each token, from a grammar.
        """
        tokens, weights = self.candidates(logits, ids, written, stop_ids, allowed)
        if self._sampling.is_greedy:
            return int(tokens[0])
        totals = np.cumsum(weights)
        return int(tokens[np.searchsorted(totals, self._random.random() * totals[-1], "right")])

    def candidates(
        self,
        logits: Array,
        ids: Array,
        written: int,
        stop_ids: Collection[int],
        allowed: Array | None = None,
    ) -> tuple[Array, Array]:
        """The tokens that may come next, and weights in proportion to their probabilities."""
        sampling, logits = self._sampling, logits.astype(np.float32, copy=False)
        if allowed is None:
            self._adjust(logits, ids, written, stop_ids)
        else:
            masked = np.where(allowed, logits, np.float32(-np.inf))
            self._adjust(masked, ids, written, stop_ids)
            # A grammar overrules settings that ban all of its tokens.
            logits = masked if masked.max() > -np.inf else np.where(allowed, logits, masked)

        best = int(logits.argmax())  # That is a NaN if there is one.
        if not np.isfinite(highest := float(logits[best])):
            raise ExecutionError(f"the model's highest logit is {highest}")
        if sampling.is_greedy:
            return np.array([best]), np.ones(1)
        if 0 < sampling.top_k < len(logits):
            tokens = np.flatnonzero(
                logits >= np.partition(logits, -sampling.top_k)[-sampling.top_k]
            )
            logits = logits[tokens]
        else:
            tokens = np.arange(len(logits))
        with np.errstate(over="ignore", under="ignore"):
            weights = np.exp((logits.astype(np.float64) - highest) / float(sampling.temperature))
        if sampling.top_p < 1:
            kept = _nucleus(weights, float(sampling.top_p))
            tokens, weights = tokens[kept], weights[kept]
        if sampling.min_p > 0:
            kept = weights >= sampling.min_p  # The likeliest token has a weight of 1.
            tokens, weights = tokens[kept], weights[kept]
        return tokens, weights

    def _adjust(self, logits: Array, ids: Array, written: int, stop_ids: Collection[int]) -> None:
        sampling = self._sampling
        if len(self._biased):
            logits[self._biased] += self._amounts
        _penalize(sampling, logits, ids)
        if sampling.counts_tokens:
            tokens, counts = np.unique(ids[len(ids) - written :], return_counts=True)
            logits[tokens] -= sampling.presence_penalty + sampling.frequency_penalty * counts
        banned = _repeated_ngrams(ids, sampling.no_repeat_ngram_size)
        if sampling.min_new_tokens is None:
            is_too_short = len(ids) < sampling.min_length
        else:
            is_too_short = written < sampling.min_new_tokens
        banned += stop_ids if is_too_short else ()
        banned += sampling.begin_suppress_tokens if written == 0 else ()
        for token in banned:
            logits[token : token + 1] = -np.inf


def log_softmax(logits: Array) -> Array:
    shifted: Array = logits.astype(np.float32) - np.float32(logits.max())
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))


def likeliest(scores: Array, count: int) -> list[int]:
    """The tokens with the `count` highest scores, best first."""
    if not (count := min(count, len(scores))):
        return []
    tokens = np.sort(np.argpartition(scores, -count)[-count:])
    return list(tokens[np.argsort(-scores[tokens], kind="stable")].tolist())


def _penalize(sampling: Sampling, logits: Array, ids: Array) -> None:
    for before, token, amount in sampling.biases:
        if not before or tuple(ids[-len(before) :].tolist()) == before:
            logits[token : token + 1] += amount  # The model may have no such token.
    if (penalty := float(sampling.repetition_penalty)) != 1:
        seen = logits[ids]
        logits[ids] = np.where(seen < 0, seen * penalty, seen / penalty)


def _repeated_ngrams(ids: Array, size: int) -> list[int]:
    """The tokens that would end a run of `size` tokens that `ids` already has."""
    if not 0 < size <= len(ids):
        return []
    starts = np.arange(len(ids) - size + 1)
    for offset, token in enumerate(ids[len(ids) - size + 1 :]):
        starts = starts[ids[starts + offset] == token]
    return list(np.unique(ids[starts + size - 1]).tolist())


def _nucleus(weights: Array, top_p: float) -> Array:
    """The indexes of the fewest of the largest weights that come to `top_p` of them all."""
    total = weights.sum()
    # Those below this bound come to less than 1 - top_p in all.
    kept = np.flatnonzero(weights >= min((1 - top_p) * total / len(weights), 1))
    weights = weights[kept]
    # The bits of positive floats are in their order, so a histogram of the leading ones finds the
    # bucket in which the sum is reached. Only that bucket is sorted.
    leading = weights.view(np.int64) >> _BITS_BELOW_BUCKET
    buckets = leading.max() - leading
    sums = np.cumsum(np.bincount(buckets, weights))
    last = min(int(np.searchsorted(sums, top_p * total)), len(sums) - 1)
    edge = np.flatnonzero(buckets == last)
    edge = edge[np.argsort(-weights[edge], kind="stable")]
    lacking = top_p * total - (sums[last - 1] if last else 0)
    is_kept = buckets < last
    is_kept[edge[: np.searchsorted(np.cumsum(weights[edge]), lacking) + 1]] = True
    return np.asarray(kept[is_kept])
