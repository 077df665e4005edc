"""Declares operators that the onnx package has no schema for, such as onnxruntime's own."""

import inspect
from collections.abc import Callable
from typing import Any

from onnx import helper
from onnx.defs import OpSchema

from .node import OPERATORS

MICROSOFT = "com.microsoft"
SCHEMAS: dict[str, OpSchema] = {}

Lowering = Callable[..., Any]
_OPTION, _TYPE = OpSchema.FormalParameterOption, OpSchema.AttrType
_TYPES = {int: _TYPE.INT, float: _TYPE.FLOAT, str: _TYPE.STRING}
_TYPES |= {list[int]: _TYPE.INTS, list[float]: _TYPE.FLOATS, list[str]: _TYPE.STRINGS}

WINDOW = {"auto_pad": "NOTSET"} | dict.fromkeys(
    ("kernel_shape", "pads", "strides", "dilations"), list[int]
)
"""The attributes that convolutions and pools share."""


def contrib(
    name: str, outputs: str = "T", domain: str = MICROSOFT, /, **attributes: Any
) -> Callable[[Lowering], Lowering]:
    """Register a lowering, whose parameters after the node are the operator's inputs.

    `outputs` has a T for each output that is float16 if the inputs are, and a U for any other.
    Each attribute is given by its default, or by its type if it has none. A node with any other
    attribute is refused, since that may change what it means.
    """

    def register(lowering: Lowering) -> Lowering:
        parameters = list(inspect.signature(lowering).parameters.values())[1:]
        results = [
            OpSchema.FormalParameter(f"output{n}", kind, param_option=_OPTION.Optional)
            for n, kind in enumerate(outputs)
        ]
        full_name = f"{domain}.{name}" if domain else name
        OPERATORS[full_name] = lowering
        SCHEMAS[full_name] = OpSchema(
            name,
            domain,
            1,
            inputs=list(map(_input, parameters)),
            outputs=results,
            type_constraints=[(kind, ["tensor(float)"], "") for kind in "TU"],
            attributes=[_attribute(*pair) for pair in attributes.items()],
        )
        return lowering

    return register


def _input(parameter: inspect.Parameter) -> OpSchema.FormalParameter:
    option = _OPTION.Single if parameter.default is parameter.empty else _OPTION.Optional
    if parameter.kind is parameter.VAR_POSITIONAL:
        option = _OPTION.Variadic
    return OpSchema.FormalParameter(parameter.name, "T", param_option=option, min_arity=0)


def _attribute(name: str, given: Any) -> OpSchema.Attribute:
    if given in _TYPES:
        return OpSchema.Attribute(name, _TYPES[given], required=False)
    return OpSchema.Attribute(name, helper.make_attribute(name, given))
