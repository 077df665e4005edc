"""Chooses the next token."""

import math

import numpy as np

from ...errors import ExecutionError, InputError
from ...scheduler.ir.program import Array

_NUMBER = int | float | np.integer | np.floating


class Sampler:
    """Each has random numbers of its own, so no text depends on the others that are under way."""

    def __init__(self, temperature: float, top_p: float, seed: int | None) -> None:
        if not (isinstance(temperature, _NUMBER) and 0 <= temperature < math.inf):
            raise InputError(f"temperature is a number from 0 up, but got {temperature!r}")
        if not (isinstance(top_p, _NUMBER) and 0 <= top_p <= 1):
            raise InputError(f"top_p is a number from 0 to 1, but got {top_p!r}")
        if not (seed is None or isinstance(seed, int | np.integer)):
            raise InputError(f"seed is an integer or None, but got {seed!r}")
        self._temperature, self._top_p = float(temperature), float(top_p)
        self._random = np.random.default_rng(None if seed is None else int(seed) % 2**64)

    def choose(self, logits: Array) -> int:
        best = int(logits.argmax())  # That is a NaN if there is one.
        if not np.isfinite(logits[best]):
            raise ExecutionError(f"the model's highest logit is {logits[best]}")
        if self._temperature == 0 or self._top_p == 0:
            return best
        with np.errstate(over="ignore", under="ignore"):
            weights = np.exp((logits.astype(np.float64) - logits[best]) / self._temperature)
        tokens = self._nucleus(weights) if self._top_p < 1 else None
        totals = np.cumsum(weights if tokens is None else weights[tokens])
        place = int(np.searchsorted(totals, self._random.random() * totals[-1], side="right"))
        return place if tokens is None else int(tokens[place])

    def _nucleus(self, weights: Array) -> Array:
        """The fewest of the likeliest tokens whose probabilities come to `top_p`."""
        total = weights.sum()
        # Those below this bound come to less than 1 - top_p in all, so they need no sorting.
        tokens = np.flatnonzero(weights >= min((1 - self._top_p) * total / len(weights), 1))
        tokens = tokens[np.argsort(-weights[tokens])]
        return tokens[: np.searchsorted(np.cumsum(weights[tokens]), self._top_p * total) + 1]
