"""What the `attention` operation means.

Its operands are queries, keys and values of shape [..., heads, tokens, width], and then the
optional ones that its attribute `terms` names. All of those but `sinks` have the shape of the
scores, and fusion computes them where they are used. For each query and key,

    score = where(mask, capped(query . key * scale) + bias, fill)

and the result is the softmax of a query's scores, times the values.

- Neighbouring heads of queries may share a head of keys and values.
- With `softcap`, `capped(x)` is `softcap * tanh(x / softcap)`.
- The queries are the last tokens among the keys. A `causal` one sees no later key, and with a
  `window`, only those fewer than so many tokens away.
- `sinks` has one more score for each query, whose value is zeros.
- A query whose scores are all -inf gives NaN, or zeros if `zeros_for` is "masked". If that is
  "nan", so does any query whose softmax is NaN.
- Keys and values may be float16, and each may come as several segments along the tokens. The
  first `key_segments` are those of the keys.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from . import dims
from .dims import Dim
from .program import Array, TensorType

T = TypeVar("T")

TERM_DEFAULTS = {"scale": 1.0, "bias": -0.0, "mask": True, "fill": -np.inf, "sinks": -np.inf}


class AttentionOperands(NamedTuple, Generic[T]):
    query: T
    keys: Sequence[T]
    values: Sequence[T]
    terms: dict[str, T]

    @property
    def matrices(self) -> list[T]:
        return [self.query, *self.keys, *self.values]


def attention_operands(operands: Sequence[T], attrs: Mapping[str, Any]) -> AttentionOperands[T]:
    names = attrs.get("terms", ())
    middle, end = 1 + attrs.get("key_segments", 1), len(operands) - len(names)
    terms = dict(zip(names, operands[end:], strict=True))
    return AttentionOperands(operands[0], operands[1:middle], operands[middle:end], terms)


def heads_per_key(heads: Dim, key_heads: Dim) -> Dim | None:
    """How many heads of queries share each head of keys, if they provably can."""
    return 1 if heads == key_heads else dims.divide_exactly(heads, key_heads)


def run_attention(arrays: Sequence[Array], attrs: Mapping[str, Any], result: TensorType) -> Array:
    query, *segments, given = attention_operands(arrays, attrs)
    terms: dict[str, Any] = TERM_DEFAULTS | given
    keys, values = (np.concatenate(each, -2, dtype=query.dtype) for each in segments)
    keys, values = (x.repeat(query.shape[-3] // max(x.shape[-3], 1), -3) for x in (keys, values))
    scores = query @ keys.mT * terms["scale"]
    if "softcap" in attrs:
        scores = np.tanh(scores / attrs["softcap"]) * attrs["softcap"]
    scores = np.where(terms["mask"], scores + terms["bias"], terms["fill"])
    count, total = scores.shape[-2:]
    ahead = np.arange(total) - np.arange(total - count, total)[:, None]
    scores[..., abs(ahead) >= attrs.get("window", np.inf)] = -np.inf
    if attrs.get("causal"):
        scores[..., ahead > 0] = -np.inf
    lowest = np.finfo(query.dtype).min
    highest = np.maximum(scores.max(-1, keepdims=True, initial=lowest), terms["sinks"])
    exponentials = np.exp(scores - highest)
    sums = exponentials.sum(-1, keepdims=True) + np.exp(terms["sinks"] - highest)
    is_zero = {"masked": sums == 0, "nan": ~(sums > 0)}.get(attrs.get("zeros_for", ""), False)
    return np.where(is_zero, 0, exponentials / sums @ values)
