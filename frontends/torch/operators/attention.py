"""Attention."""

from typing import Any

import numpy as np

from ...capture.tracer import as_dim, lift
from ...numpy_api.attention import attention
from ...numpy_api.random import uniform
from ...onnx_import.node import count_up
from ...onnx_import.operators.reductions import softmax_over
from .table import aten


@aten("scaled_dot_product_attention")
def scaled_dot_product_attention(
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
    queries, keys = query.shape[-2], key.shape[-2]
    if attn_mask is not None and attn_mask.dtype == bool:
        attn_mask = np.where(attn_mask, query.dtype.type(0), -np.inf)
    is_square = as_dim(queries - keys) == 0
    if is_causal and (dropout_p or not is_square):  # PyTorch's causal queries are the first ones.
        bias = query.dtype.type(0) if attn_mask is None else attn_mask
        attn_mask = np.where(count_up(keys) <= count_up(queries)[:, None], bias, -np.inf)
    if not dropout_p:
        return attention(query, key, value, attn_mask, is_causal and is_square, scale=scale)
    if enable_gqa:
        key, value = (np.repeat(x, query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    factor = query.shape[-1] ** -0.5 if scale is None else scale
    scores = (query @ key.mT) * lift(factor).astype(query.dtype)
    scores = scores if attn_mask is None else scores + attn_mask
    weights = np.where(np.all(scores == -np.inf, -1, keepdims=True), 0, softmax_over(scores, -1))
    return np.where(uniform(weights.shape) >= dropout_p, weights / (1 - dropout_p), 0) @ value
