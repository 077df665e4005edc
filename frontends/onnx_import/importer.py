"""Walks an ONNX graph."""

from collections.abc import Mapping
from typing import Any

import onnx
from onnx import helper

from ...errors import CompileError, InputError
from ...scheduler.ir import Program
from ..capture import trace_function
from ..spec import Spec
from ..trace import Trace, current, refuse
from ..tracer import lift
from .operators import OPERATORS, Node
from .reading import read_tensor

_STANDARD = ("", "ai.onnx")


def import_model(model: onnx.ModelProto) -> Program:
    graph = model.graph
    opset = next((each.version for each in model.opset_import if each.domain in _STANDARD), None)
    missing = {
        node.op_type if node.domain in _STANDARD else f"{node.domain}.{node.op_type}"
        for node in graph.node
        if node.domain not in _STANDARD or node.op_type not in OPERATORS
    }
    if missing:
        raise CompileError(f"the model uses unsupported operators: {', '.join(sorted(missing))}")
    if opset is None or opset < 7:
        raise CompileError(f"the model must use ONNX opset 7 or later, but uses {opset}")
    weights = {tensor.name: read_tensor(tensor) for tensor in graph.initializer}
    inputs = {each.name: _spec(each) for each in graph.input if each.name not in weights}

    def run(*arguments: Any) -> Mapping[str, Any]:
        values: dict[str, Any] = {**weights, **dict(zip(inputs, arguments, strict=True))}
        for number, node in enumerate(graph.node):
            current().location = f"{node.op_type} node {node.name or number!r}"
            _run_node(node, opset, values)
        current().location = "the outputs of the graph"
        return {output.name: _lookup(output.name, values) for output in graph.output}

    trace = Trace()
    trace.copies_arrays = False
    trace_function(trace, "main", inputs, run)
    return trace.program


def _spec(info: onnx.ValueInfoProto) -> Spec:
    tensor = info.type.tensor_type
    if not info.type.HasField("tensor_type") or not tensor.HasField("shape"):
        raise CompileError(f"input {info.name!r} must be a tensor with a known number of axes")
    shape = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    ]
    try:
        return Spec(shape, helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    except (InputError, KeyError) as error:
        raise CompileError(f"input {info.name!r} has an unsupported type: {error}") from None


def _lookup(name: str, values: dict[str, Any]) -> Any:
    if name not in values:
        raise refuse(
            f"{name!r} is used before anything computes it: the graph is cyclic or unsorted"
        )
    values[name] = lift(values[name])
    return values[name]


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return read_tensor(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _run_node(node: onnx.NodeProto, opset: int, values: dict[str, Any]) -> None:
    inputs = [_lookup(name, values) if name else None for name in node.input]
    try:
        attributes = {attribute.name: _attribute(attribute) for attribute in node.attribute}
        results = OPERATORS[node.op_type](Node(opset, attributes, len(node.output)), *inputs)
    except (TypeError, ValueError, KeyError, IndexError, AttributeError) as error:
        raise refuse(f"its inputs or attributes are malformed ({error!r})") from error
    values.update(
        zip(node.output, results if isinstance(results, list) else [results], strict=False)
    )
