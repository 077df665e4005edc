"""Attention with a head of keys for each head of queries, and rotary positions."""

from typing import Any

import numpy as np

from ....capture.builder import require
from ....capture.shaping import conform
from ....capture.tracer import Tracer, as_dim
from ...contrib import contrib
from ...node import Node, NoLowering, count_up, not_negative
from ...quantized import real_product
from ...values import Levels
from ..reductions import softmax_over

_COMMON: dict[str, Any] = {"num_heads": int, "scale": 0.0, "unidirectional": 0}
_COMMON |= {"mask_filter_value": -10000.0}
_PACKED = _COMMON | {"do_rotary": 0, "past_present_share_buffer": 0}


def split_heads(x: Any, heads: int) -> Any:
    """From (batch, length, heads * width) to (batch, heads, length, width)."""
    batch, length, size = x.shape
    if heads < 1:
        raise ValueError("it needs at least one head")
    return x.reshape(batch, length, heads, size // heads).transpose(0, 2, 1, 3)


def join_heads(x: Any) -> Any:
    batch, heads, length, width = x.shape
    return x.transpose(0, 2, 1, 3).reshape(batch, length, heads * width)


def scaled_scores(node: Node, query: Any, key: Any) -> Any:
    return (query @ key.mT) * (node["scale"] or query.shape[-1] ** -0.5)


def fitted_cache(past: Any, new: Any, length: Any = None) -> Any:
    """`past`, which must be like `new` in all but its length. Models leave its width open."""
    batch, heads, _, width = new.value.shape
    length = past.value.shape[2] if length is None else length
    return Tracer(conform(past.value, (batch, heads, length, width), "the cache"))


def _appended(past: Any, new: Any) -> Any:
    return new if past is None else np.concatenate([fitted_cache(past, new), new], 2)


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
    scores = scaled_scores(node, query, key)
    batch, _, length, total = scores.shape
    if bias is not None:
        scores = scores + bias
    if mask is not None:
        penalty = np.float32(node["mask_filter_value"])
        scores = scores + np.where(_visible(mask, batch, total), np.float32(0), penalty)
    if node.flag("unidirectional"):
        # As in onnxruntime, the last query sees every key, even if there are more keys.
        rows = count_up(length)[:, None]
        earlier = (count_up(total) <= rows + past) | (rows == length - 1)
        scores = np.where(earlier, scores, np.finfo(np.float32).min)
    return join_heads(softmax_over(scores, -1) @ value), scores


def _attend_to_self(node: Node, parts: list[Any], mask: Any, past: Any, bias: Any) -> list[Any]:
    if node["past_present_share_buffer"]:
        raise NoLowering("its cache shares one buffer between calls (`past_present_share_buffer`)")
    if node["do_rotary"]:
        raise NoLowering("it makes its own rotary positions (`do_rotary`)")
    query, key, value = (split_heads(part, node["num_heads"]) for part in parts)
    if past is not None:
        key, value = _appended(past[0], key), _appended(past[1], value)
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
    key, value = _appended(past_key, key), _appended(past_value, value)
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
