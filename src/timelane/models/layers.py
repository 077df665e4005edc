"""What the encoder and the decoder share. Activations have the shape [batch, tokens, width]."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import timelane as tl

from .settings import Settings

FULL, SLIDING = "full_attention", "sliding_attention"
"""The types of layer."""


def gelu(x: Any) -> Any:
    return x * 0.5 * (1 + tl.erf(x * math.sqrt(0.5)))


def tanh_gelu(x: Any) -> Any:
    return x * 0.5 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def relu(x: Any) -> Any:
    return np.maximum(x, 0)


def silu(x: Any) -> Any:
    return x / (1 + np.exp(-x))


ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("gelu", "gelu_python"), gelu),
    **dict.fromkeys(("gelu_fast", "gelu_new", "gelu_pytorch_tanh"), tanh_gelu),
    **dict.fromkeys(("silu", "swish"), silu),
    "relu": relu,
    "tanh": np.tanh,
}


def activation(settings: Settings, name: str, default: str) -> Callable[[Any], Any]:
    settings.require(name, *ACTIVATIONS)
    return ACTIVATIONS[settings.get(name, str, default)]


def layer_types(settings: Settings, usual: list[str]) -> list[str]:
    """`usual` is what the older settings say."""
    types = settings.get("layer_types", list, usual)
    if len(types) != len(usual) or any(each not in (FULL, SLIDING) for each in types):
        raise settings.refusal("layer_types", f"must be {FULL} or {SLIDING} for each layer")
    return types


def split_heads(x: Any, count: int) -> Any:
    """To [batch, heads, tokens, width]."""
    return x.reshape(*x.shape[:2], count, x.shape[2] // count).transpose(0, 2, 1, 3)


def join_heads(x: Any) -> Any:
    batch, heads, tokens, width = x.shape
    return x.transpose(0, 2, 1, 3).reshape(batch, tokens, heads * width)
