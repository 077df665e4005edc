"""Leaves a node that has no lowering to a host call, whose result types must be known first."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference

from ...scheduler.ir.dims import Dim
from ...scheduler.ir.program import INDEX, DType, TensorType, Value
from ..capture.builder import add_op, refuse
from ..capture.const_eval import host_count
from ..capture.shaping import piece
from ..capture.tracer import Tracer
from .fallback import Fallback
from .node import NoLowering, dtype_of, known
from .reading import subgraphs
from .schemas import Opsets, domain_of, type_of
from .sequence import Stack

Outline = tuple[list[Dim | None], DType]


def delegate(
    node: onnx.NodeProto,
    opsets: Opsets,
    inputs: Sequence[Any],
    declared: Sequence[onnx.TypeProto | None],
    reason: str,
) -> list[Any]:
    """`declared` is what the model says of each output, and `reason` why there is no lowering."""
    if subgraphs(node) or any(isinstance(item, tuple | Stack) for item in inputs):
        raise refuse(reason)
    model, operands, sizes = _isolate(node, opsets, inputs)
    inferred = shape_inference.infer_shapes(model, strict_mode=True).graph.output
    hints = [hint for hint, name in zip(declared, node.output, strict=True) if name]
    try:
        outlines = [_outline(a.type, b, sizes) for a, b in zip(inferred, hints, strict=True)]
    except NoLowering as error:
        raise refuse(reason if reason == str(error) else f"{reason}, and {error}") from None
    if any(None in shape for shape, _ in outlines):
        _measure(node.op_type, model, operands, outlines)
    types = [TensorType(tuple(size or 0 for size in shape), dtype) for shape, dtype in outlines]
    call = add_op(
        "host_call", operands, types, fn=Fallback(node.op_type, model.SerializeToString())
    )
    results = map(Tracer, call.results)
    return [next(results) if name else None for name in node.output]


def _isolate(
    node: onnx.NodeProto, opsets: Opsets, inputs: Sequence[Any]
) -> tuple[onnx.ModelProto, list[Value], dict[str, Dim]]:
    """A model of `node` alone, the values that it takes, and what its names of sizes stand for."""
    model = onnx.ModelProto(ir_version=onnx.IR_VERSION)
    versions = {"": onnx.defs.onnx_opset_version(), **opsets}
    for domain in dict.fromkeys(("", domain_of(node))):
        model.opset_import.append(helper.make_opsetid(domain, versions[domain]))
    graph = model.graph
    alone = graph.node.add(op_type=node.op_type, domain=domain_of(node), attribute=node.attribute)
    operands: list[Value] = []
    labels: dict[Dim, str] = {}
    for number, item in enumerate(inputs):
        alone.input.append(name := "" if item is None else f"input{number}")
        array = known(item) if isinstance(item, Tracer) else item
        if array is not None:
            graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
        elif item is not None:
            operands.append(item.value)
            names = [labels.setdefault(size, f"size{len(labels)}") for size in item.value.shape]
            graph.input.add(name=name, type=type_of(item.value, names))
    for number, wanted in enumerate(node.output):
        alone.output.append(f"output{number}" if wanted else "")
        if wanted:
            graph.output.add(name=alone.output[-1])
    return model, operands, {label: size for size, label in labels.items()}


def _outline(
    inferred: onnx.TypeProto, hint: onnx.TypeProto | None, sizes: dict[str, Dim]
) -> Outline:
    tensor, said = inferred.tensor_type, (hint or inferred).tensor_type
    if not tensor.elem_type and not said.elem_type:
        raise NoLowering("its result is not a tensor")
    dtype = dtype_of(tensor.elem_type or said.elem_type)
    if tensor.HasField("shape"):
        return [
            dim.dim_value if dim.dim_value > 0 else sizes.get(dim.dim_param)
            for dim in tensor.shape.dim
        ], dtype
    if not said.HasField("shape"):
        raise NoLowering("the model does not say how many axes its result has")
    return [None] * len(said.shape.dim), dtype


def _measure(
    operator: str, model: onnx.ModelProto, operands: Sequence[Value], outlines: Sequence[Outline]
) -> None:
    """Fill in the sizes that depend on the data, by a first run that gives only shapes."""
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    for output in probe.graph.output:
        probe.graph.node.add(op_type="Shape", input=[output.name], output=[f"{output.name}.shape"])
        output.name += ".shape"
    types = [TensorType((len(shape),), INDEX) for shape, _ in outlines]
    call = add_op("host_call", operands, types, fn=Fallback(operator, probe.SerializeToString()))
    for (shape, _), measured in zip(outlines, call.results, strict=True):
        for axis in (axis for axis, size in enumerate(shape) if size is None):
            shape[axis] = host_count(piece(measured, 0, axis, 1))
