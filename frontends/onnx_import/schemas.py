"""What the ONNX standard says of each operator: its attributes, and its function body."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx import defs, helper

from ...scheduler.ir.program import Value
from .contrib import SCHEMAS

STANDARD_DOMAINS = ("", "ai.onnx.ml")
Opsets = Mapping[str, int]
_EARLY = {"LayerNormalization": 17}
"""What onnxruntime's tools wrote for years before this opset took it in."""


def domain_of(item: Any) -> str:
    return "" if item.domain == "ai.onnx" else str(item.domain)


def name_of(node: onnx.NodeProto) -> str:
    return ".".join(filter(None, (domain_of(node), node.op_type)))


def opsets_of(item: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {domain_of(each): each.version for each in item.opset_import}


def schema_of(node: onnx.NodeProto, opsets: Opsets) -> Any:
    """The schema of a standard operator or of one of onnxruntime's, or else None."""
    domain = domain_of(node)
    if name_of(node) in SCHEMAS:
        return SCHEMAS[name_of(node)]
    if domain not in STANDARD_DOMAINS or not 0 < opsets.get(domain, 0) < 2**31:
        return None
    return _schema(node.op_type, max(opsets[domain], _EARLY.get(node.op_type, 0)), domain)


@functools.lru_cache(1024)
def _schema(name: str, version: int, domain: str) -> Any:
    try:
        return defs.get_schema(name, version, domain)
    except (defs.SchemaError, ValueError):
        return None


@functools.lru_cache(1024)
def defaults_of(schema: Any) -> dict[str, onnx.AttributeProto]:
    given = {name: each.default_value for name, each in schema.attributes.items()}
    return {name: default for name, default in given.items() if default.type}


def check_node(node: onnx.NodeProto, schema: Any) -> None:
    """Raise `ValueError` unless `node` has the inputs and attributes that `schema` allows."""
    if not schema.min_input <= len(node.input) <= schema.max_input:
        raise ValueError(f"it has {len(node.input)} inputs")
    if not 1 <= len(node.output) <= schema.max_output:
        raise ValueError(f"it has {len(node.output)} outputs")
    for name, formal in zip(node.input, schema.inputs, strict=False):
        if not name and formal.option == defs.OpSchema.FormalParameterOption.Single:
            raise ValueError(f"it lacks the input {formal.name!r}")
    allowed, given = schema.attributes, {each.name: each.type for each in node.attribute}
    for name, type in given.items():
        if name not in allowed or int(allowed[name].type) != type:
            raise ValueError(f"its attribute {name!r} is unknown or of the wrong type")
    for name, formal in allowed.items():
        if formal.required and name not in given:
            raise ValueError(f"it lacks the attribute {name!r}")


def type_of(value: Value, labels: Sequence[str | None] | None = None) -> onnx.TypeProto:
    """`labels` name the sizes that vary."""
    names = labels or [None] * len(value.shape)
    shape = [
        size if isinstance(size, int) else name
        for size, name in zip(value.shape, names, strict=True)
    ]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), shape)


def body_of(
    node: onnx.NodeProto, schema: Any, opset: int, inputs: Sequence[Value | None]
) -> onnx.FunctionProto | None:
    """The standard's own definition of `node` by simpler operators, if it has one."""
    general, special = (
        schema.function_opset_versions,
        schema.context_dependent_function_opset_versions,
    )
    versions = special or general
    if not versions:
        return None
    version = max((each for each in versions if each <= opset), default=min(versions))
    if special:
        types = [onnx.TypeProto() if value is None else type_of(value) for value in inputs]
        data = schema.get_context_dependent_function_with_opset_version(
            version, node.SerializeToString(), [type.SerializeToString() for type in types]
        )
    else:
        data = schema.get_function_with_opset_version(version)
    body = onnx.FunctionProto.FromString(data)
    return body if body.node else None
