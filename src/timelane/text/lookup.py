"""Prompt lookup: guesses that a text goes on as it did where its ending appeared before."""

import numpy as np

from .tokens import Array

MIN_MATCH, MAX_MATCH = 3, 12
MAX_GUESSES = 7
WORTHWHILE = 0.6
"""The chance of being right at which a guessed token repays its row of the step."""
_LEARNING_RATE = 0.2


def continuation(ids: Array) -> Array:
    """What followed the longest earlier match of the text's ending, or the latest of equals."""
    ends, matched = np.flatnonzero(ids[:-1] == ids[-1]), 1
    while len(ends) and matched < min(MAX_MATCH, len(ids)):
        longer = ends[ends >= matched]
        longer = longer[ids[longer - matched] == ids[-1 - matched]]
        if not len(longer):
            break
        ends, matched = longer, matched + 1
    if matched < MIN_MATCH:
        return ids[:0]
    return np.resize(ids[ends[-1] + 1 :][:MAX_GUESSES], MAX_GUESSES)  # A short cycle repeats.


class Guesser:
    """For one text. It scores every guess, whether or not it was run, to learn when they pay."""

    def __init__(self) -> None:
        self._accuracy = 0.4
        self._expected: int | None = None

    def guess(self, ids: Array) -> Array:
        """The tokens that are worth checking after `ids`. Call it for each new token."""
        if self._expected is not None:
            self._accuracy += _LEARNING_RATE * (int(ids[-1] == self._expected) - self._accuracy)
        guesses = continuation(ids)
        self._expected = int(guesses[0]) if len(guesses) else None
        count = sum(self._accuracy**n >= WORTHWHILE for n in range(1, MAX_GUESSES + 1))
        return guesses[:count]
