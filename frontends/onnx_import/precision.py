"""Runs float16 nodes in float32, as onnxruntime does on a CPU.

Models are converted to float16 on that understanding: the square in a Llama's norm overflows it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..capture.tracer import Tracer
from .node import widened
from .values import MOVERS, Rounded

_SEE_FLOAT16 = frozenset(
    (
        *("Cast", "CastLike", "BitCast", "EyeLike", "QuantizeLinear", "DequantizeLinear"),
        *("If", "Loop", "Scan", "Optional", "OptionalGetElement", "SplitToSequence"),
        *("SequenceConstruct", "SequenceInsert", "SequenceMap"),
        *("RandomUniformLike", "RandomNormalLike", "Bernoulli"),
        *("com.microsoft.QuantizeLinear", "com.microsoft.DequantizeLinear"),
        *("com.microsoft.GatherBlockQuantized", "com.microsoft.EmbedLayerNormalization"),
    )
)
"""Operators that choose a dtype, or pass tensors on as they are."""


def in_float32(
    name: str, schema: Any, lower: Callable[..., list[Any]], operands: Sequence[Any]
) -> list[Any]:
    """`lower(*operands)`, with float16 operands widened and the matching results rounded."""
    halves = [item for item in operands if _has_dtype(item, np.float16)]
    # A weight or a cache that is only moved stays narrow.
    stored = name in MOVERS and not all(isinstance(item, Rounded) for item in halves)
    if not halves or stored or name in _SEE_FLOAT16:
        return lower(*operands)
    dtypes: dict[str, Any] = {}
    for position, item in enumerate(operands):
        if isinstance(item, Tracer) and item.dtype.kind == "f":
            dtypes.setdefault(_type_name(schema.inputs, position), item.dtype)
    results = lower(*(widened(item) if isinstance(item, Tracer) else item for item in operands))
    return [
        Rounded(item)
        if _has_dtype(item, np.float32) and dtypes.get(_type_name(schema.outputs, at)) == np.float16
        else item
        for at, item in enumerate(results)
    ]


def _has_dtype(item: Any, dtype: type) -> bool:
    return isinstance(item, Tracer) and item.dtype == dtype


def _type_name(formals: Sequence[Any], position: int) -> str:
    """The last formal may stand for any number of actual ones."""
    return str(formals[min(position, len(formals) - 1)].type_str)
