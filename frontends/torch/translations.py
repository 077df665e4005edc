"""Puts Timelane's own lowerings of PyTorch's operators in the ONNX graph that PyTorch makes."""

import importlib
import itertools
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from onnx.defs import OpSchema

from ...support.internals.torch_export import pytree, torch
from ..onnx_import.node import Node, widened
from ..onnx_import.values import Rounded
from .operators import DECOMPOSED, OPERATORS, Operator

onnxscript: Any = importlib.import_module("onnxscript")

DOMAIN = "timelane"


class Translations:
    """Each use of an operator gets a kind of node of its own, which takes only its tensors."""

    def __init__(self) -> None:
        own = {name: partial(self._translate, name, each) for name, each in OPERATORS.items()}
        self.table = {
            operator.attrgetter(name)(torch.ops.aten): own.get(name) for name in (*own, *DECOMPOSED)
        }
        """For the converter."""
        self.lowerings: dict[str, Callable[..., list[Any]]] = {}
        """For the importer, by domain and name."""
        self._numbers = itertools.count()

    def _translate(self, name: str, own: Operator, /, *args: Any, **kwargs: Any) -> Any:
        leaves, nest = pytree.tree_flatten((args, kwargs))
        tensors = {at: x for at, x in enumerate(leaves) if isinstance(x, onnxscript.ir.Value)}
        places, fixed = list(tensors), [None if at in tensors else x for at, x in enumerate(leaves)]

        def lower(node: Node, *inputs: Any) -> list[Any]:
            is_half = own.widens and any(x.dtype == np.float16 for x in inputs)
            given = dict(zip(places, map(widened, inputs) if is_half else inputs, strict=True))
            args, kwargs = nest.unflatten([given.get(at, x) for at, x in enumerate(fixed)])
            results = own.lower(*[node] * own.takes_node, *args, **kwargs)
            return [
                Rounded(x) if is_half and x.dtype == np.float32 else x
                for x in (results if own.outputs > 1 else [results])
            ]

        kind = f"{name.partition('.')[0]}_{next(self._numbers)}"
        self.lowerings[f"{DOMAIN}.{kind}"] = lower
        schema = _schema(kind, len(tensors), own.outputs)
        add_node = onnxscript.values.Op(onnxscript.values.Opset(DOMAIN, 1), kind, schema)
        return add_node(*tensors.values())


def _schema(name: str, inputs: int, outputs: int) -> OpSchema:
    labels = [f"x{number}" for number in range(inputs + outputs)]
    formals = [OpSchema.FormalParameter(label, label.upper()) for label in labels]
    return OpSchema(
        name,
        DOMAIN,
        1,
        inputs=formals[:inputs],
        outputs=formals[inputs:],
        type_constraints=[(label.upper(), ["tensor(float)"], "") for label in labels],
    )
