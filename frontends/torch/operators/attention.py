"""Attention."""

from typing import Any

import numpy as np

from ...capture.tracer import lift
from ...numpy_api.random import uniform
from ...onnx_import.node import count_up
from ...onnx_import.operators.reductions import softmax_over
from .table import aten


@aten("scaled_dot_product_attention")
def attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Any:
    """A query from which the mask hides every key gives zeros."""
    if enable_gqa:
        key, value = (np.repeat(x, query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    factor = query.shape[-1] ** -0.5 if scale is None else scale
    scores = (query @ key.mT) * lift(factor).astype(query.dtype)
    if is_causal:
        scores = np.where(
            count_up(key.shape[-2]) <= count_up(query.shape[-2])[:, None], scores, -np.inf
        )
    if attn_mask is not None and attn_mask.dtype == bool:
        attn_mask = np.where(attn_mask, scores.dtype.type(0), -np.inf)
    weights = softmax_over(scores if attn_mask is None else scores + attn_mask, -1)
    if dropout_p:
        weights = np.where(uniform(weights.shape) >= dropout_p, weights / (1 - dropout_p), 0)
    if attn_mask is None:
        return weights @ value
    return np.where(np.all(attn_mask == -np.inf, -1, keepdims=True), 0, weights @ value)
