"""A model's inputs, and which of their sizes are equal.

Exporters reuse the names of sizes, and onnxruntime never checks them. But kernels are much better
for knowing that two sizes are equal. So a name ties sizes together only once the graph is seen to
combine two of them, and only among the inputs that are read on one path through its branches.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ...errors import CompileError, InputError
from ...scheduler.ir import dims
from ...scheduler.ir.dims import Dim, Symbol
from ...scheduler.ir.program import Op, unique_name
from ..capture.builder import require
from ..capture.shaping import piece
from ..capture.spec import Spec
from ..capture.tracer import Tracer
from .reading import is_absurd
from .values import Text


class SizesMeet(Exception):
    """Sizes with the names in `args` are combined, so the import begins again with them tied."""


class Inputs:
    def __init__(self, graph: onnx.GraphProto, tied: set[str]) -> None:
        weights = {each.name for each in graph.initializer}
        weights |= {each.values.name for each in graph.sparse_initializer}
        infos = [each for each in graph.input if each.name not in weights]
        self.texts = tuple(each.name for each in infos if _holds_text(each))
        self._declared = {each.name: _spec(each) for each in infos}
        self._tied = tied
        self._arguments: dict[str, Any] = {}
        self._symbols: dict[Symbol, str] = {}
        uses = Counter(size for spec in self._declared.values() for size in spec.shape)
        self.loose = {size for size in uses if isinstance(size, str) and uses[size] > 1} - tied
        """The names that several sizes have, which are not taken to be equal."""
        labels: dict[tuple[Any, ...], str] = {}
        read = _read_directly(graph)

        def label(owner: str, axis: int, size: Any) -> Any:
            if not isinstance(size, str):
                return size
            family = None if owner in read else self._declared[owner].shape
            key = (size, family) if size in tied else (size, owner, axis)
            if key not in labels:
                count = sum(other[0] == size for other in labels)
                taken = {*map(str, uses), *labels.values()}
                labels[key] = unique_name(f"{size}.{count}", taken) if count else size
            return labels[key]

        self.specs = {
            name: Spec([label(name, *pair) for pair in enumerate(spec.shape)], spec.dtype)
            for name, spec in self._declared.items()
        }

    def bind(self, arguments: Sequence[Any]) -> dict[str, Any]:
        for (name, spec), argument in zip(self._declared.items(), arguments, strict=True):
            self._arguments[name] = Text(argument, True) if name in self.texts else argument
            for label, size in zip(spec.shape, argument.value.shape, strict=True):
                if label in self.loose:
                    self._symbols.update(dict.fromkeys(dims.symbols(size), label))
        return dict(self._arguments)

    def watch(self, ops: Iterable[Op]) -> None:
        """Raise `SizesMeet` if one of `ops` relates two loose sizes of one name."""
        for op in (op for op in ops if self.loose and op.name == "require"):
            labels = Counter(map(self._symbols.get, dims.symbols(op.attrs["value"])))
            if met := [label for label, count in labels.items() if label and count > 1]:
                raise SizesMeet(*met)

    def tie(
        self, graph: onnx.GraphProto, values: Mapping[str, Any], sizes: dict[str, Dim]
    ) -> dict[str, Any]:
        """The inputs that `graph` reads, with `sizes` in place of their own. It adds to `sizes`."""
        changed, read = {}, _read_directly(graph)
        for name, x in self._arguments.items():
            value = x.value
            if name not in read or values.get(name) is not x:
                continue
            for axis, label in enumerate(self._declared[name].shape):
                own = value.shape[axis]
                if label in self._tied and (size := sizes.setdefault(label, own)) != own:
                    problem = (f"input {name!r} has {label} = ", own, ", but another has ", size)
                    require(own - size, "==", *problem)
                    value = piece(value, axis, 0, size)
                    changed[name] = (
                        Text(Tracer(value), True) if name in self.texts else Tracer(value)
                    )
        return changed


def _read_directly(graph: onnx.GraphProto) -> set[str]:
    return {name for node in graph.node for name in node.input}


def _holds_text(info: onnx.ValueInfoProto) -> bool:
    return bool(info.type.tensor_type.elem_type == onnx.TensorProto.STRING)


def _spec(info: onnx.ValueInfoProto) -> Spec:
    tensor = info.type.tensor_type
    if not info.type.HasField("tensor_type") or not tensor.HasField("shape"):
        raise CompileError(
            f"input {info.name!r} must be a tensor with a known number of axes: export the model "
            "with a shape for each input"
        )
    shape = [_size(dim) for dim in tensor.shape.dim]
    if is_absurd([size for size in shape if isinstance(size, int)]):
        raise CompileError(f"input {info.name!r} declares an impossible shape, {shape}")
    try:
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        return Spec(shape, np.int64 if _holds_text(info) else dtype)
    except (InputError, KeyError) as error:
        raise CompileError(f"input {info.name!r} has an unsupported type: {error}") from None


def _size(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return dim.dim_value
    # Some exporters give every unknown size one of these, which says nothing of equality.
    return None if dim.dim_param in ("", "?", "*", "None", "-1") else dim.dim_param
