"""Turns an ONNX model into a program."""

from collections.abc import Mapping
from typing import Any

import onnx
from onnx import helper

from ...errors import CompileError, InputError, OutOfMemory
from ...scheduler.ir.program import Program
from ..capture.builder import Capture, refuse
from ..capture.functions import capture_function
from ..capture.spec import Spec
from ..capture.tracer import Tracer
from .checking import check_model
from .graphs import Namespace
from .reading import check_text, is_absurd


def import_model(model: onnx.ModelProto) -> Program:
    check_text(model)
    check_model(model)
    graph = model.graph
    weights = {each.name for each in graph.initializer}
    weights |= {each.values.name for each in graph.sparse_initializer}
    inputs = {each.name: _spec(each) for each in graph.input if each.name not in weights}

    def run(*arguments: Any) -> Mapping[str, Any]:
        results = Namespace.of(model).run_graph(graph, dict(zip(inputs, arguments, strict=True)))
        outputs = dict(zip((each.name for each in graph.output), results, strict=True))
        for name, output in outputs.items():
            if not isinstance(output, Tracer):
                raise refuse(f"the output {name!r} is not a tensor of bools, integers or floats")
        return outputs

    capture = Capture()
    capture.copies_arrays = False
    capture.location = "the graph"
    try:
        capture_function(capture, "main", inputs, run)
    except MemoryError as error:
        raise OutOfMemory(f"{capture.location}: there is not enough memory to import it") from error
    return capture.program


def _spec(info: onnx.ValueInfoProto) -> Spec:
    tensor = info.type.tensor_type
    if not info.type.HasField("tensor_type") or not tensor.HasField("shape"):
        raise CompileError(f"input {info.name!r} must be a tensor with a known number of axes")
    shape = [_size(dim) for dim in tensor.shape.dim]
    if is_absurd([size for size in shape if isinstance(size, int)]):
        raise CompileError(f"input {info.name!r} declares an impossible shape, {shape}")
    try:
        return Spec(shape, helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    except (InputError, KeyError) as error:
        raise CompileError(f"input {info.name!r} has an unsupported type: {error}") from None


def _size(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return dim.dim_value
    # Some exporters give every unknown size one of these, which says nothing of equality.
    return None if dim.dim_param in ("", "?", "*", "None", "-1") else dim.dim_param
