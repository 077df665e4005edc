"""The table that the lowerings are entered in."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...capture.tracer import as_dim, as_size
from ...onnx_import.node import dtype_of

Lowering = Callable[..., Any]


@dataclass(frozen=True)
class Operator:
    lower: Lowering
    """It takes the operator's own arguments. A tensor, or a size that varies, is a `Tracer`."""
    outputs: int
    widens: bool
    """Whether it computes float16 in float32."""
    takes_node: bool
    """Whether it first takes a `Node`, to fill in for the lowering of an ONNX operator."""


OPERATORS: dict[str, Operator] = {}
"""By ATen's name and overload."""
DECOMPOSED = ("cross_entropy_loss.default",)
"""For these PyTorch's own definition, by simpler operators, is right."""


def aten(
    *names: str, outputs: int = 1, widens: bool = True, takes_node: bool = False
) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        full_names = (name if "." in name else f"{name}.default" for name in names)
        OPERATORS.update(dict.fromkeys(full_names, Operator(lowering, outputs, widens, takes_node)))
        return lowering

    return register


def size_of(number: Any) -> Any:
    return as_size(as_dim(number))


def dtype_or(given: Any, default: Any) -> Any:
    """The converter gives an operator's `dtype` as one of ONNX's, or as -1 if there is none."""
    return default if given in (None, -1) else dtype_of(int(given))
