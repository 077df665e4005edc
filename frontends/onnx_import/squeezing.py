"""Puts off a `Squeeze` that names no axes, where it meets a size that varies.

The rank of its result then depends on the call, and a program's ranks are fixed. But many models
end in one, or in one and some elementwise steps. Their outputs keep those axes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from ..capture.tracer import Tracer
from .schemas import name_of

SQUEEZED = "timelane.squeezed"
"""The entry of a model's metadata that lists such outputs, as JSON."""

_ELEMENTWISE = {
    *("Abs", "Add", "Cast", "Clip", "Div", "Exp", "Greater", "Identity", "Less", "Log", "Max"),
    *("Min", "Mul", "Neg", "Pow", "Relu", "Round", "Sigmoid", "Softplus", "Sqrt", "Sub", "Tanh"),
}


@dataclass(frozen=True)
class PendingSqueeze:
    tensor: Tracer

    def exact(self) -> Any:
        """It fails in a call where a size that varies is 1."""
        return np.squeeze(self.tensor)

    def with_varying_axes(self) -> Any:
        axes = tuple(axis for axis, size in enumerate(self.tensor.value.shape) if size == 1)
        return np.squeeze(self.tensor, axes)


def begins_squeeze(node: onnx.NodeProto, inputs: Sequence[Any]) -> bool:
    if name_of(node) != "Squeeze" or node.attribute or len(inputs) != 1:
        return False
    return type(x := inputs[0]) is Tracer and not all(isinstance(n, int) for n in x.value.shape)


def passes_squeeze(node: onnx.NodeProto, inputs: Sequence[Any]) -> bool:
    """Whether it makes no difference if the squeeze of one of `inputs` comes after `node`."""
    others = [x for x in inputs if not isinstance(x, PendingSqueeze)]
    if len(others) != len(inputs) - 1 or name_of(node) not in _ELEMENTWISE:
        return False
    return all(x is None or getattr(x, "ndim", None) == 0 for x in others)
