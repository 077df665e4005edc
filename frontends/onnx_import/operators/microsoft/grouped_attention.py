"""GroupQueryAttention: a decoder's whole attention layer, with its cache and rotary positions."""

from typing import Any

import numpy as np

from ....capture.builder import emit, require
from ....capture.shaping import conform, piece
from ....capture.tracer import Tracer, as_dim
from ....numpy_api.arranging import full
from ....numpy_api.attention import attend
from ...contrib import contrib
from ...node import Node, NoLowering, count_up, not_negative
from ..attention import fitted_cache, join_heads, scores_of, split_heads
from ..reductions import softmax_over
from ..shapes import pad_axis
from .attention import rotated, scale_of
from .norms import rms_normalized


@contrib(
    "GroupQueryAttention",
    "TTTT",
    num_heads=int,
    kv_num_heads=int,
    scale=0.0,
    softcap=0.0,
    causal=1,
    local_window_size=-1,
    do_rotary=0,
    rotary_interleaved=0,
    smooth_softmax=-1,
    qk_output=0,
    qk_norm_epsilon=1e-6,
    q_norm_epsilon=float,
    k_norm_epsilon=float,
    sliding_window_cache=0,
    kv_cache_bit_width=0,
    k_quant_type="NONE",
    v_quant_type="NONE",
)
def group_query_attention(
    node: Node,
    query: Any,
    key: Any = None,
    value: Any = None,
    past_key: Any = None,
    past_value: Any = None,
    last_positions: Any = None,
    total: Any = None,
    cos: Any = None,
    sin: Any = None,
    positions: Any = None,
    bias: Any = None,
    sink: Any = None,
    key_scale: Any = None,
    value_scale: Any = None,
    query_gain: Any = None,
    key_gain: Any = None,
    query_lengths: Any = None,
) -> Any:
    _refuse_unsupported(node, k_scale=key_scale, v_scale=value_scale, query_seqlens=query_lengths)
    query, key, value = _heads(node, query, key, value)
    batch, _, length, _ = query.shape
    # A layer that shares the cache of an earlier one brings no keys of its own.
    added = key.shape[2]
    require(as_dim(added * (added - length)), "==", "it needs a key for each query, or none")
    if (query_gain is None) != (key_gain is None):
        raise ValueError("it needs both `q_norm_weight` and `k_norm_weight`, or neither")
    if query_gain is not None:
        query, key = (
            rms_normalized(x, -1, node.get(f"{side}_norm_epsilon", node["qk_norm_epsilon"]))[0] * g
            for x, g, side in ((query, query_gain, "q"), (key, key_gain, "k"))
        )
    ends = Tracer(conform(last_positions.reshape(-1).value, (as_dim(batch),), "seqlens_k"))
    ends = ends.astype(np.int64)[:, None] + 1
    # A first prompt starts at 0, even in a row that is padded and so ends early.
    places = np.maximum(ends - length, 0) + count_up(length)
    starts = np.maximum(ends - added, 0)
    if node.flag("do_rotary"):
        at = places if positions is None else _positions(positions, length, total)
        cos, sin, interleaved = cos[at][:, None], sin[at][:, None], node.flag("rotary_interleaved")
        query, key = (
            rotated(x, _first(cos, 2, x.shape[2]), _first(sin, 2, x.shape[2]), interleaved)
            for x in (query, key)
        )
    if past_key is not None:
        past_key = fitted_cache(past_key, key)
        past_value = fitted_cache(past_value, value, past_key.value.shape[2])
    held = 0 if past_key is None else past_key.shape[2]
    problem = "its total_sequence_length is more than its cache and its new keys"
    require(as_dim(held + added) - as_dim(total), ">=", problem)
    key, value = (
        _cache(past, new, starts[:, 0], total)
        for past, new in ((past_key, key), (past_value, value))
    )
    is_causal = node.flag("causal") and as_dim(added - length) == 0
    result, scores = _attend(node, query, key, value, bias, sink, places, ends, is_causal)
    return [result, key, value, None if scores is None else _first(scores, 3, total)]


def _refuse_unsupported(node: Node, **inputs: Any) -> None:
    given = [name for name in ("k_quant_type", "v_quant_type") if node[name] != "NONE"]
    given += [name for name in ("kv_cache_bit_width", "sliding_window_cache") if node[name]]
    given += [name for name, tensor in inputs.items() if tensor is not None]
    if given == ["sliding_window_cache"]:
        raise NoLowering(
            "its `sliding_window_cache` makes the cache a ring: give onnxruntime-genai's builder "
            "`--extra_options windowed_kv_cache=false`"
        )
    if given:
        raise NoLowering(f"its `{given[0]}` is not supported")
    if node["local_window_size"] == 0:
        raise ValueError("its `local_window_size` is 0, so a query would see no key")
    if node.outputs > 3 and node["qk_output"] not in (1, 2):
        raise ValueError("its scores need a `qk_output` of 1 or 2")


def _positions(given: Any, length: Any, total: Any) -> Any:
    """A first prompt counts up from the very first of them, in every row."""
    counted = given[0, 0] + count_up(length)
    return not_negative(np.where(total.reshape(()) == length, counted, given))


def _first(x: Any, axis: int, count: Any) -> Any:
    """The first `count` along `axis`, which the caller knows that there are."""
    size = as_dim(count)
    return x if size == x.value.shape[axis] else Tracer(piece(x.value, axis, 0, size))


def _heads(node: Node, query: Any, key: Any, value: Any) -> list[Any]:
    heads, groups = node["num_heads"], node["kv_num_heads"]
    if groups < 1 or heads % groups:
        raise ValueError(f"its {heads} heads cannot share {groups} heads of keys")
    if key is None:
        return np.split(split_heads(query, heads + 2 * groups), [heads, heads + groups], 1)
    return [split_heads(query, heads), split_heads(key, groups), split_heads(value, groups)]


def _to_length(x: Any, axis: int, length: Any) -> Any:
    return pad_axis(x, axis, 0, as_dim(length - x.shape[axis]))


def _cache(past: Any, new: Any, starts: Any, total: Any) -> Any:
    batch, groups, _, width = new.shape
    past = full((batch, groups, 0, width), 0, new.dtype) if past is None else past
    operands = [past.value, new.value, conform(starts.value, past.value.shape[:1], "seqlens_k")]
    return Tracer(emit("cache.write", operands, axis=2, total=as_dim(total)))


def _attend(
    node: Node,
    query: Any,
    key: Any,
    value: Any,
    bias: Any,
    sink: Any,
    places: Any,
    ends: Any,
    is_causal: bool,
) -> tuple[Any, Any]:
    """The result, and the scores that `qk_output` asks for.

    `is_causal` promises that no query is later than if the new keys were the last of the cache.
    """
    room, softcap = key.shape[2], max(node["softcap"], 0)
    keys, places = count_up(room), places[:, :, None]
    visible = keys < ends[:, :, None]
    if node.flag("causal"):
        visible = visible & (keys <= places)
    if node["local_window_size"] > 0:
        visible = visible & (keys > places - node["local_window_size"])
    terms = {"scale": scale_of(node, query), "mask": visible[:, None], "fill": np.finfo("f4").min}
    terms["bias"] = None if bias is None else _to_length(bias, 3, room)
    if sink is not None or node["smooth_softmax"] == 1:
        terms["sinks"] = 0.0 if sink is None else sink.reshape(-1, 1, 1)
    result = join_heads(attend(query, key, value, terms, causal=is_causal, softcap=softcap))
    if node.outputs <= 3:
        return result, None
    if node["qk_output"] == 1:
        return result, scores_of(query, key, terms | {"fill": 0}, softcap)
    scores = scores_of(query, key, terms, softcap)
    sinks = full((*scores.shape[:-1], 1), terms.get("sinks", -np.inf), scores.dtype)
    return result, softmax_over(np.concatenate([scores, sinks], -1), -1)[..., :-1]
