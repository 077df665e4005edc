"""Layer norms, with the additions and lookups before them."""

from typing import Any

import numpy as np

from ....numpy_api.arranging import full
from ....numpy_api.registry import axis_of
from ...contrib import contrib
from ...node import Node, count_up, not_negative, widened
from ...quantized import dequantized
from ...values import Rounded
from ..normalization import standardized


def rms_normalized(x: Any, axes: Any, epsilon: float) -> tuple[Any, Any]:
    """The result, and the factor that gave it."""
    factor = 1 / np.sqrt(np.mean(x * x, axes, keepdims=True) + epsilon)
    return x * factor, factor


@contrib("SimplifiedLayerNormalization", "TU", "", axis=-1, epsilon=1e-5, stash_type=1)
def simplified_layer_norm(node: Node, x: Any, scale: Any) -> Any:
    axes = tuple(range(axis_of(node["axis"], x.ndim), x.ndim))
    result, factor = rms_normalized(x, axes, node["epsilon"])
    return [result * scale, factor]


def _with_skip(x: Any, skip: Any, bias: Any) -> Any:
    return x + skip if bias is None else x + bias + skip


@contrib("SkipLayerNormalization", "TUUT", epsilon=1e-12)
def skip_layer_norm(
    node: Node, x: Any, skip: Any, gamma: Any, beta: Any = None, bias: Any = None
) -> Any:
    total = _with_skip(x, skip, bias)
    result, mean, factor = standardized(total, [-1], node["epsilon"])
    return [result * gamma if beta is None else result * gamma + beta, mean, factor, total]


@contrib("SkipSimplifiedLayerNormalization", "TUUT", epsilon=1e-12)
def skip_simplified_layer_norm(node: Node, x: Any, skip: Any, gamma: Any, bias: Any = None) -> Any:
    total = _with_skip(x, skip, bias)
    result, factor = rms_normalized(total, -1, node["epsilon"])
    return [result * gamma, np.zeros_like(factor), factor, total]


@contrib("EmbedLayerNormalization", "TTT", epsilon=1e-12, mask_index_type=1)
def embed_layer_norm(
    node: Node,
    ids: Any,
    segments: Any = None,
    words: Any = None,
    places: Any = None,
    segment_table: Any = None,
    gamma: Any = None,
    beta: Any = None,
    mask: Any = None,
    positions: Any = None,
) -> Any:
    total = widened(words[not_negative(ids)])
    total = total + places[count_up(ids.shape[1]) if positions is None else not_negative(positions)]
    if segment_table is not None or segments is not None:
        total = total + segment_table[0 if segments is None else not_negative(segments)]
    result, lengths = _embedded(node, total, gamma, beta, mask)
    if words.dtype == np.float16:
        return [Rounded(result), lengths, Rounded(total)]
    return [result, lengths, total]


@contrib("QEmbedLayerNormalization", "TT", epsilon=1e-12)
def quantized_embed_layer_norm(node: Node, ids: Any, *inputs: Any) -> Any:
    segments, words, places, segment_table, gamma, beta, mask, *parameters = inputs
    scales, zeros = parameters[:5], parameters[5:]

    def real(number: int, levels: Any) -> Any:
        return dequantized(levels, scales[number], zeros[number])

    total = real(0, words[not_negative(ids)]) + real(1, places[count_up(ids.shape[1])])
    if segments is not None:
        total = total + real(2, segment_table[not_negative(segments)])
    elif segment_table is not None:
        raise ValueError("it has a `segment_embedding`, but no `segment_ids`")
    return _embedded(node, total, real(3, gamma), real(4, beta), mask)


def _embedded(node: Node, total: Any, gamma: Any, beta: Any, mask: Any) -> list[Any]:
    """The normalised sum, and how many tokens of each row are not padding."""
    result = standardized(total, [-1], node["epsilon"])[0] * gamma + beta
    if mask is None:
        return [result, full(total.shape[0], 0, np.int32)]
    return [result, np.sum(mask == 1, 1, np.int32)]
