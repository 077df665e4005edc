"""The standard's Attention, and what onnxruntime's forms of it share."""

from typing import Any

import numpy as np
from onnx import TensorProto

from ...capture.shaping import conform
from ...capture.tracer import Tracer, as_dim
from ...numpy_api.attention import attend, mask_terms
from ..node import Node, count_up, operator
from .reductions import softmax_over
from .shapes import pad_axis


def split_heads(x: Any, heads: int) -> Any:
    """From (batch, length, heads * width) to (batch, heads, length, width)."""
    batch, length, size = x.shape
    if heads < 1:
        raise ValueError("it needs at least one head")
    return x.reshape(batch, length, heads, size // heads).transpose(0, 2, 1, 3)


def join_heads(x: Any) -> Any:
    batch, heads, length, width = x.shape
    return x.transpose(0, 2, 1, 3).reshape(batch, length, heads * width)


def fitted_cache(past: Any, new: Any, length: Any = None) -> Any:
    """`past`, which must be like `new` in all but its length. Models leave its width open."""
    batch, heads, _, width = new.value.shape
    length = past.value.shape[2] if length is None else length
    return Tracer(conform(past.value, (batch, heads, length, width), "the cache"))


def appended(past: Any, new: Any) -> Any:
    return new if past is None else np.concatenate([fitted_cache(past, new), new], 2)


def scores_of(query: Any, key: Any, terms: dict[str, Any], softcap: float = 0) -> Any:
    """For a node that gives them out. The operation itself never stores them."""
    batch, groups, length, width = key.shape
    shared = np.broadcast_to(
        key[:, :, None], (batch, groups, query.shape[1] // groups, length, width)
    )
    scores = query @ shared.reshape(batch, query.shape[1], length, width).mT
    scores = (scores * terms["scale"]).astype(query.dtype)
    if softcap:
        scores = np.tanh(scores / softcap) * softcap
    if terms.get("bias") is not None:
        scores = scores + terms["bias"]
    return np.where(terms.get("mask", True), scores, terms.get("fill", -np.inf))


@operator("Attention")
def attention(
    node: Node,
    query: Any,
    key: Any,
    value: Any,
    mask: Any = None,
    past_key: Any = None,
    past_value: Any = None,
    lengths: Any = None,
) -> Any:
    is_joined, dtype, softcap = query.ndim == 3, query.dtype, node["softcap"]
    if is_joined:
        query = split_heads(query, node["q_num_heads"])
        key, value = (split_heads(x, node["kv_num_heads"]) for x in (key, value))
    if (past_key is None) != (past_value is None):
        raise ValueError("it needs both `past_key` and `past_value`, or neither")
    first: Any = 0 if past_key is None else past_key.shape[2]
    key, value = appended(past_key, key), appended(past_value, value)
    length, total = query.shape[2], key.shape[2]
    terms = {"scale": node.get("scale", query.shape[-1] ** -0.5)}
    if mask is not None:
        mask = mask if mask.dtype == bool else mask.astype(dtype)
        missing, hidden = as_dim(total - mask.shape[-1]), False if mask.dtype == bool else -np.inf
        terms |= mask_terms(pad_axis(mask, mask.ndim - 1, 0, missing, value=hidden))
    keys, visible = count_up(total), terms.get("mask", True)
    if lengths is not None:
        lengths = lengths[:, None, None, None]
        first, visible = lengths - length, visible & (keys < lengths)
    places = count_up(length)[:, None] + first
    before, after = (node.get(f"{side}_window_size", -1) for side in ("left", "right"))
    if before >= 0:
        visible = visible & (keys >= places - before)
    if after >= 0 or node["is_causal"]:
        visible = visible & (keys <= places + (0 if node["is_causal"] else after))
    terms["mask"] = visible
    # The mask says it all. The attribute lets the kernel skip what that hides.
    causal = bool(node["is_causal"]) and lengths is None and as_dim(total - length - first) == 0
    wide = (
        query.astype(np.float64) if node.get("softmax_precision") == TensorProto.DOUBLE else query
    )
    result = attend(wide, key, value, terms, causal=causal, softcap=softcap, zeros_for="masked")
    outputs = [(join_heads(result) if is_joined else result).astype(dtype), key, value]
    if node.outputs > 3:
        stage = node["qk_matmul_output_mode"]
        shown = terms if stage > 1 else {"scale": terms["scale"]}
        scores = scores_of(query, key, shown, softcap if stage else 0)
        is_masked = np.all(scores == -np.inf, -1, keepdims=True)
        outputs.append(np.where(is_masked, 0, softmax_over(scores, -1)) if stage == 3 else scores)
    return outputs
