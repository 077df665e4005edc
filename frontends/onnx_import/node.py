"""What the lowering of an operator is given, and the table that lowerings are entered in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import helper

from ...scheduler.ir.dims import Dim
from ...scheduler.ir.ops import VIEWS, run_reference
from ...scheduler.ir.program import DTYPE_NAMES, Array, DType, Value, symbols_of
from ..capture.builder import current
from ..capture.const_eval import contents
from ..capture.shaping import iota, splat
from ..capture.tracer import Tracer, as_dim, as_shape
from .values import Rounded, Vocabulary

NEWEST_OPSET = 29
"""An operator that changed after this may mean something that its lowering does not know of."""

OPERATORS: dict[str, Callable[..., Any]] = {}
"""By domain and name. Each takes a `Node` and its inputs, and gives an output or a list of them.

A tensor is a `Tracer`, a sequence is a tuple of them, and an input that was left out is None.
"""


class NoLowering(Exception):
    """This use of an operator is valid, but is left to its function body or to the fallback."""


@dataclass(frozen=True)
class Subgraph:
    """A graph as a function from its inputs to its outputs."""

    run: Callable[..., list[Any]]
    ranks: Sequence[int]
    """Those that it declares for its inputs, or else 0."""

    def __call__(self, *inputs: Any) -> list[Any]:
        return self.run(*inputs)


@dataclass(frozen=True)
class Node:
    opset: int
    attributes: dict[str, Any]
    """With the standard's defaults. A graph is a `Subgraph`."""
    outputs: int
    vocabulary: Vocabulary
    precedes_convolution: bool
    """Whether one may come later in the model. It is only a hint, for the choice of a layout."""

    def __getitem__(self, name: str) -> Any:
        if name not in self.attributes:
            raise ValueError(f"it lacks the attribute {name!r}")
        return self.attributes[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def flag(self, name: str) -> bool:
        """An attribute whose other values onnxruntime would take for 0, and a reader for 1."""
        if self[name] not in (0, 1):
            raise ValueError(f"its `{name}` must be 0 or 1, but is {self[name]}")
        return bool(self[name])

    def expect(self, name: str, value: Any) -> None:
        """For an attribute that only repeats what the node's tensors show."""
        if self.get(name, value) != value:
            raise ValueError(f"its `{name}` is {self[name]}, but its tensors have {value}")

    def with_attributes(self, **changes: Any) -> "Node":
        return replace(self, attributes=self.attributes | changes)

    def integers(self, name: str, operand: Any) -> list[int] | None:
        """Constants that were the attribute `name` in early opsets, and are an input later."""
        if operand is None:
            return self.get(name)  # type: ignore[no-any-return]
        if operand.value.tensor.size == 0:
            return []
        if (array := known(operand)) is None:
            raise NoLowering(f"its `{name}` is not a constant")
        return list(array.ravel().tolist())

    def sizes(self, name: str, operand: Any) -> list[Dim]:
        """Like `integers`, but they may differ from call to call."""
        return list(self[name]) if operand is None else sizes_in(operand)


def operator(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(lowering: Callable[..., Any]) -> Callable[..., Any]:
        OPERATORS.update(dict.fromkeys(names, lowering))
        return lowering

    return register


def known(x: Any) -> Array | None:
    """The elements of `x`, if they are the same in every call."""
    array = contents(x.value)
    return None if array is None or array.dtype == object else array


def checked(x: Any, is_bad: Any, problem: str) -> Any:
    """`x`. A call that reads an element where `is_bad` fails, and the host waits for nothing."""
    if (decided := known(is_bad)) is not None and not decided.any():
        return x
    capture = current()
    outer, capture.location = capture.location, f"{capture.location}, where {problem}"
    # An index of 1 is outside this table, so the lookup is the check.
    is_good = Tracer(splat((1,), True, np.dtype(bool)))[is_bad.astype(np.int64)]
    capture.location = outer
    return np.where(is_good, x, np.zeros((), x.dtype))


def not_negative(indices: Any) -> Any:
    """For an operator that does not count from the end, as NumPy would."""
    return checked(indices, indices < 0, "an index is negative")


def weights_of(*tensors: Any) -> list[Any] | None:
    """The arrays of `tensors`, of any size, if all are constants. One that is None stays None."""
    arrays = {n: _stored(each.value) for n, each in enumerate(tensors) if each is not None}
    if any(array is None for array in arrays.values()):
        return None
    return [arrays.get(number) for number in range(len(tensors))]


def _stored(value: Value) -> Array | None:
    op = value.made_by("constant", "cast", *VIEWS)
    if op is None or symbols_of([op]):
        return None
    if op.name == "constant":
        array: Array = op.attrs["value"]
        return array
    source = _stored(op.operands[0])
    return None if source is None else run_reference(op, [source], {})


def sizes_in(x: Any) -> list[Dim]:
    """The elements of `x`, which the host waits for if it must."""
    if not isinstance(x.size, int):
        raise NoLowering("the number of sizes that it is given varies")
    return list(as_shape(x))


def dtype_of(code: int) -> DType:
    dtype: DType = helper.tensor_dtype_to_np_dtype(code)
    if dtype not in DTYPE_NAMES:
        raise NoLowering(f"tensors of {dtype} are not supported")
    return dtype


def count_up(length: Any) -> Any:
    return Tracer(iota(as_dim(length)))


def along(vector: Any, axis: int, rank: int) -> Any:
    """`vector`, shaped to broadcast along `axis` of an array of `rank` axes."""
    return vector.reshape(vector.size, *[1] * (rank - 1 - range(rank)[axis]))


def widened(x: Any) -> Any:
    """`x` in float32 if it is float16, in which a chain of steps would lose too much."""
    if isinstance(x, Rounded):
        return x.wide
    return x.astype(np.float32) if x.dtype == np.float16 else x


def padded(inputs: Sequence[Any], count: int) -> list[Any]:
    """`inputs`, with None for those that were left off the end."""
    return [*inputs, *[None] * (count - len(inputs))]
