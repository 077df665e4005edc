"""Traced forms of the functions in `scipy.special` that are not ufuncs."""

from typing import Any

import numpy as np

from .helpers import asarray


def softmax(x: Any, axis: Any = None) -> Any:
    x = asarray(x)
    exponentials = np.exp(x - np.max(x, axis, keepdims=True))
    return exponentials / np.sum(exponentials, axis, keepdims=True)


def _shift(x: Any, axis: Any) -> Any:
    """What to subtract so that no exponential overflows."""
    highest = np.max(x, axis, keepdims=True, initial=-np.inf)
    return np.where(np.isfinite(highest), highest, 0)


def _real(x: Any) -> Any:
    x = asarray(x)
    return x if x.dtype.kind == "f" else x.astype(np.float64)


def log_softmax(x: Any, axis: Any = None) -> Any:
    shifted = (x := _real(x)) - _shift(x, axis)
    return shifted - np.log(np.sum(np.exp(shifted), axis, keepdims=True))


def logsumexp(a: Any, axis: Any = None, b: Any = None, keepdims: bool = False) -> Any:
    x = _real(a)
    if b is not None:
        x = np.where(b == 0, -np.inf, x.astype(np.result_type(x, b)))
    shift = _shift(x, axis)
    terms = np.exp(x - shift) if b is None else np.exp(x - shift) * b
    result = np.log(np.sum(terms, axis, keepdims=True)) + shift
    return result if keepdims else np.sum(result, axis)


SPECIAL = {each.__name__: each for each in (softmax, log_softmax, logsumexp)}
