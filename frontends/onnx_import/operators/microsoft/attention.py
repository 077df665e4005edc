"""Attention with a head of keys for each head of queries, and rotary positions."""

from typing import Any

import numpy as np

from ....capture.builder import require
from ....capture.tracer import as_dim
from ....numpy_api.attention import attend
from ...contrib import contrib
from ...node import Node, NoLowering, count_up, not_negative
from ...quantized import real_product
from ...values import Levels
from ..attention import appended, join_heads, scores_of, split_heads

_COMMON: dict[str, Any] = {"num_heads": int, "scale": 0.0, "unidirectional": 0}
_COMMON |= {"mask_filter_value": -10000.0}
_PACKED = _COMMON | {"do_rotary": 0, "past_present_share_buffer": 0}


def scale_of(node: Node, query: Any) -> Any:
    return node["scale"] or query.shape[-1] ** -0.5


def _visible(mask: Any, batch: Any, total: Any) -> Any:
    """Which keys each query may see, from any form of mask, to broadcast against the scores."""
    if mask.ndim in (2, 3):
        return mask[:, None, None] > 0 if mask.ndim == 2 else mask[:, None] > 0
    if mask.ndim != 1:
        raise NoLowering(f"its mask has {mask.ndim} axes")
    places, count, rows = count_up(total), mask.value.shape[0], as_dim(batch)
    require((count - rows) * (count - 2 * rows), "==", "a mask needs ends, or ends and starts")
    visible = places < mask[count_up(batch)][:, None]
    if count != rows:
        starts = np.pad(mask, (0, batch))[count_up(batch) + batch]
        visible = visible & (places >= starts[:, None])
    return visible[:, None, None]


def _attend(
    node: Node, query: Any, key: Any, value: Any, mask: Any, bias: Any, past: Any
) -> tuple[Any, Any]:
    """The result, and the scores before the softmax. The first `past` keys are from a cache."""
    (batch, _, length, _), total = query.shape, key.shape[2]
    if mask is not None:
        penalty = np.float32(node["mask_filter_value"])
        hidden = np.where(_visible(mask, batch, total), np.float32(0), penalty)
        bias = hidden if bias is None else bias + hidden
    terms = {"scale": scale_of(node, query), "bias": bias}
    if causal := node.flag("unidirectional"):
        # As in onnxruntime, the last query sees every key, even if there are more keys.
        rows = count_up(length)[:, None]
        earlier = (count_up(total) <= rows + past) | (rows == length - 1)
        terms |= {"mask": earlier, "fill": np.finfo(np.float32).min}
    result = attend(query, key, value, terms, causal=causal and as_dim(total - length - past) == 0)
    return join_heads(result), scores_of(query, key, terms) if node.outputs > 3 else None


def _attend_to_self(node: Node, parts: list[Any], mask: Any, past: Any, bias: Any) -> list[Any]:
    if node["past_present_share_buffer"]:
        raise NoLowering("its cache shares one buffer between calls (`past_present_share_buffer`)")
    if node["do_rotary"]:
        raise NoLowering("it makes its own rotary positions (`do_rotary`)")
    query, key, value = (split_heads(part, node["num_heads"]) for part in parts)
    if past is not None:
        key, value = appended(past[0], key), appended(past[1], value)
    result, _ = _attend(node, query, key, value, mask, bias, 0 if past is None else past.shape[3])
    return [result, np.stack([key, value])] if node.outputs > 1 else [result]


@contrib("Attention", "TT", qkv_hidden_sizes=list[int], rotary_embedding_dim=int, **_PACKED)
def attention(
    node: Node,
    x: Any,
    weight: Any,
    bias: Any = None,
    mask: Any = None,
    past: Any = None,
    score_bias: Any = None,
    past_length: Any = None,
) -> Any:
    if past_length is not None:
        raise NoLowering("its cache shares one buffer between calls (`past_sequence_length`)")
    cuts = np.cumsum(node["qkv_hidden_sizes"][:2]) if node.get("qkv_hidden_sizes") else 3
    packed = x @ weight if bias is None else x @ weight + bias
    return _attend_to_self(node, np.split(packed, cuts, -1), mask, past, score_bias)


@contrib("QAttention", "TT", **_PACKED)
def quantized_attention(
    node: Node,
    x: Any,
    weight: Any,
    bias: Any,
    x_scale: Any,
    weight_scale: Any,
    mask: Any = None,
    x_zero: Any = None,
    weight_zero: Any = None,
    past: Any = None,
) -> Any:
    packed = real_product(Levels(x, x_scale, x_zero), Levels(weight, weight_scale, weight_zero))
    return _attend_to_self(node, np.split(packed + bias, 3, -1), mask, past, None)


@contrib("MultiHeadAttention", "TTTT", **_COMMON)
def multi_head_attention(
    node: Node,
    query: Any,
    key: Any = None,
    value: Any = None,
    bias: Any = None,
    mask: Any = None,
    score_bias: Any = None,
    past_key: Any = None,
    past_value: Any = None,
    past_length: Any = None,
    beams: Any = None,
) -> Any:
    if past_length is not None or beams is not None:
        name = "cache_indirection" if past_length is None else "past_sequence_length"
        raise NoLowering(f"its cache shares one buffer between calls (`{name}`)")
    parts = [query, key, value]
    if packed := [part for part in parts if part is not None and part.ndim == 5]:
        loose = [each.reshape(*each.shape[:2], -1) for each in np.unstack(packed[0], axis=3)]
        parts = [query, *loose][-3:]
    if bias is not None:
        width = parts[0].shape[-1]
        # Keys and values that come with their heads apart have had their bias already.
        shares = np.split(bias, [width, 2 * width])
        parts = [x + share if x.ndim == 3 else x for x, share in zip(parts, shares, strict=True)]
    query, key, value = (x if x.ndim == 4 else split_heads(x, node["num_heads"]) for x in parts)
    key, value = appended(past_key, key), appended(past_value, value)
    past = 0 if past_key is None else past_key.shape[2]
    result, scores = _attend(node, query, key, value, mask, score_bias, past)
    return [result, key, value, scores]


def rotated(x: Any, cos: Any, sin: Any, interleaved: bool) -> Any:
    """`x` with as many pairs of its last axis turned as `cos` has angles."""
    half, width = cos.shape[-1], x.shape[-1]
    if interleaved:
        even, odd = x[..., 0 : 2 * half : 2], x[..., 1 : 2 * half : 2]
        pairs = np.stack([even * cos - odd * sin, odd * cos + even * sin], -1)
        parts = [pairs.reshape(*pairs.shape[:-2], 2 * half)]
    else:
        first, second = x[..., :half], x[..., half : 2 * half]
        parts = [first * cos - second * sin, second * cos + first * sin]
    require(as_dim(width - 2 * half), ">=", "its tables have more angles than a head has pairs")
    return np.concatenate([*parts, x[..., 2 * half :]], -1)


@contrib(
    "RotaryEmbedding",
    interleaved=0,
    is_packed_batching=0,
    num_heads=0,
    rotary_embedding_dim=0,
    scale=1.0,
)
def rotary_embedding(node: Node, x: Any, positions: Any, cos: Any, sin: Any) -> Any:
    for name, usual in (("scale", 1), ("is_packed_batching", 0)):
        if node[name] != usual:
            raise NoLowering(f"its `{name}` is {node[name]}, and only {usual} is supported")
    positions = not_negative(positions)
    half = node["rotary_embedding_dim"] // 2 or cos.shape[-1]
    heads = x if x.ndim == 4 else split_heads(x, node["num_heads"] or x.shape[-1] // (2 * half))
    if positions.ndim < 2:  # The position of the first token.
        positions = (positions.reshape(()) + count_up(heads.shape[2]))[None]
    cos, sin = (table[:, :half][positions][:, None] for table in (cos, sin))
    result = rotated(heads, cos, sin, node.flag("interleaved"))
    return result if x.ndim == 4 else join_heads(result)
