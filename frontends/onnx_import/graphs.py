"""Runs the nodes of graphs and functions on traced values."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ...errors import Error, OutOfMemory
from ...scheduler.ir.dims import Dim
from ...scheduler.ir.program import DTYPE_NAMES, Value
from ..capture.builder import MAX_NESTING, current, location, refuse
from ..capture.tracer import Tracer, lift
from . import operators
from .branching import ADVICE, Diverges, fork
from .checking import MAX_NODES, FunctionKey, called, in_order
from .contrib import SCHEMAS
from .delegation import delegate
from .inputs import Inputs
from .node import NEWEST_OPSET, OPERATORS, Node, NoLowering, Subgraph
from .precision import in_float32
from .reading import is_absurd, read_sparse_tensor, read_tensor
from .schemas import Opsets, body_of, check_node, defaults_of, name_of, opsets_of, schema_of
from .sequence import Stack
from .sizes import shortened
from .squeezing import PendingSqueeze, begins_squeeze, passes_squeeze
from .strings import check_text_use, encoded, on_text
from .values import Vocabulary

__all__ = ["Import", "Lowerings", "Namespace", "operators"]

MAX_FORKS = 64
_MALFORMED = (
    *(TypeError, ValueError, LookupError, AttributeError, ArithmeticError, RuntimeError),
    *(onnx.shape_inference.InferenceError, onnx.checker.ValidationError),
)
"""What NumPy, onnx and the lowerings raise when a node breaks the standard's rules."""
_WIDENING = (
    *("Cast", "DequantizeLinear"),
    *("com.microsoft.DequantizeLinear", "com.microsoft.GatherBlockQuantized"),
)
"""Operators to which only the numbers in their inputs matter, however those are stored."""

Lowerings = Mapping[str, Callable[..., list[Any]]]
"""Operators that another frontend has put in a model, in the form of `OPERATORS`."""


@dataclass
class Import:
    """What all the graphs of one model share."""

    functions: Mapping[FunctionKey, onnx.FunctionProto]
    inputs: Inputs
    lowerings: Lowerings = field(default_factory=dict)
    vocabulary: Vocabulary = field(default_factory=Vocabulary)
    nodes: int = 0
    forks: int = 0


@dataclass(frozen=True)
class Namespace:
    """The names that one graph, or one call of a function, can see."""

    shared: Import
    opsets: Opsets
    values: ChainMap[str, Any] = field(default_factory=ChainMap)
    """A weight stays an array, so that each branch or loop that uses it makes its own constant."""
    declared: Mapping[str, onnx.TypeProto] = field(default_factory=dict)
    attributes: Mapping[str, onnx.AttributeProto] = field(default_factory=dict)
    sizes: Mapping[str, Dim] = field(default_factory=dict)
    """What each name of a size stands for, by the inputs that are read on the way here."""
    depth: int = 0
    standard: bool = False
    """Whether the nodes are the standard's, and so mean nothing to the model's author."""

    def run_graph(
        self, graph: onnx.GraphProto, inputs: Mapping[str, Any], squeezed: list[str] | None = None
    ) -> list[Any]:
        """`squeezed`, if given, gets the names of outputs with axes left for the caller to drop."""
        values: dict[str, Any] = {tensor.name: tensor for tensor in graph.initializer}
        values |= {each.values.name: read_sparse_tensor(each) for each in graph.sparse_initializer}
        visible, sizes = self.values.new_child({**values, **inputs}), dict(self.sizes)
        visible.update(self.shared.inputs.tie(graph, visible, sizes))
        declared = {each.name: each.type for each in (*graph.value_info, *graph.output)}
        inner = replace(self, values=visible, declared=declared, sizes=sizes)
        names = [output.name for output in graph.output]
        results = inner.run_nodes(in_order(graph.node), names, squeezed)
        return [encoded(_traced(result), self.shared.vocabulary) for result in results]

    def run_nodes(
        self,
        nodes: Sequence[onnx.NodeProto],
        outputs: Sequence[str],
        squeezed: list[str] | None = None,
    ) -> list[Any]:
        capture = current()
        outer, ops = capture.location, capture.scope.block.ops
        convolutions = (n for n, node in enumerate(nodes) if self._may_convolve(node))
        last_convolution = len(nodes) if self.depth else max(convolutions, default=0)
        try:
            for number, node in enumerate(nodes):
                count = len(ops)
                try:
                    self._step(node, number < last_convolution)
                except Diverges as arms:
                    return self._fork(arms, nodes[number:], outputs)
                self.shared.inputs.watch(ops[count:])
        except MemoryError as error:
            raise OutOfMemory(f"{location()}: there is not enough memory to import it") from error
        finally:
            capture.location = outer
        found = [self._lookup(name) for name in outputs]
        if squeezed is None:
            return [x.exact() if isinstance(x, PendingSqueeze) else x for x in found]
        squeezed += [
            n for n, x in zip(outputs, found, strict=True) if isinstance(x, PendingSqueeze)
        ]
        return [x.with_varying_axes() if isinstance(x, PendingSqueeze) else x for x in found]

    def _may_convolve(self, node: onnx.NodeProto) -> bool:
        return "Conv" in node.op_type or called(node) in self.shared.functions

    def _step(self, node: onnx.NodeProto, precedes_convolution: bool) -> None:
        if not self.standard:
            current().location = f"{node.op_type} node {node.name or ''.join(node.output[:1])!r}"
        self.shared.nodes += 1
        if self.shared.nodes > MAX_NODES:
            raise refuse(f"the model expands to more than {MAX_NODES} nodes")
        inputs = [self._lookup(name) if name else None for name in node.input]
        try:
            is_pending = passes_squeeze(node, inputs)
            for position, x in enumerate(inputs):
                if isinstance(x, PendingSqueeze):
                    inputs[position] = x.tensor if is_pending else x.exact()
            if begins_squeeze(node, inputs):
                results, is_pending = inputs, True
            else:
                results = self._run_node(self._resolved(node), inputs, precedes_convolution)
            for position, name in enumerate(node.output):
                if name:
                    result = _settled(results[position])
                    self.values[name] = PendingSqueeze(result) if is_pending else result
        except Error:
            raise
        except _MALFORMED as error:
            raise refuse(f"its inputs or attributes are malformed: {error}") from error

    def _fork(
        self, arms: Diverges, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]
    ) -> list[Any]:
        """Import the rest of the graph once for each branch of the If that `nodes` start with."""
        self.shared.forks += 1
        if self.shared.forks > MAX_FORKS:
            raise refuse(f"branches differ in rank on more than {MAX_FORKS} paths; {ADVICE}")

        def carry_on(results: list[Any]) -> list[Any]:
            own = dict(zip(nodes[0].output, results, strict=False))
            inner = replace(self, values=self.values.new_child(own))
            return list(map(_traced, inner.run_nodes(nodes[1:], outputs)))

        return fork(arms, carry_on, [self.declared.get(name) for name in outputs])

    def _lookup(self, name: str) -> Any:
        home = next((each for each in self.values.maps if name in each), None)
        if home is None:
            raise refuse(f"nothing computes {name!r}")
        if isinstance(home[name], onnx.TensorProto):
            home[name] = read_tensor(home[name])
        return home[name]

    def _resolved(self, node: onnx.NodeProto) -> onnx.NodeProto:
        """`node`, with the attributes that it takes from the function's caller filled in."""
        if not any(attribute.ref_attr_name for attribute in node.attribute):
            return node
        copy = onnx.NodeProto()
        copy.CopyFrom(node)
        del copy.attribute[:]
        for each in node.attribute:
            given = self.attributes.get(each.ref_attr_name) if each.ref_attr_name else each
            if given is not None:
                copy.attribute.append(given)
                copy.attribute[-1].name = each.name
        return copy

    def _run_node(
        self, node: onnx.NodeProto, inputs: list[Any], precedes_convolution: bool
    ) -> list[Any]:
        given = {attribute.name: attribute for attribute in node.attribute}
        if not self.standard and (function := self.shared.functions.get(called(node))) is not None:
            defaults = {attribute.name: attribute for attribute in function.attribute_proto}
            return self._call(function, node, inputs, defaults | given, standard=False)
        if (lowering := self.shared.lowerings.get(name_of(node))) is not None:
            bare = Node(NEWEST_OPSET, {}, len(node.output), Vocabulary(), precedes_convolution)
            return lowering(bare, *map(_traced, inputs))
        schema = schema_of(node, self.opsets)
        if schema is None:
            raise refuse(f"{node.op_type} is not an operator of the opsets in use")
        check_node(node, schema)
        check_text_use(name_of(node), inputs)
        name, opset = name_of(node), self.opsets.get(schema.domain, 1)
        attributes, reason = defaults_of(schema) | given, "it has no native kernel"
        try:
            vocabulary = self.shared.vocabulary
            operands = [_operand(encoded(item, vocabulary), name in _WIDENING) for item in inputs]
            if name in OPERATORS and schema.since_version <= NEWEST_OPSET:
                decoded = {key: self._decode(each) for key, each in attributes.items()}
                described = Node(opset, decoded, len(node.output), vocabulary, precedes_convolution)

                def lower(*operands: Any) -> list[Any]:
                    results = OPERATORS[name](described, *operands)
                    return results if isinstance(results, list) else [results]

                return on_text(name, operands, lambda: in_float32(name, schema, lower, operands))
            values = [
                operand.value if isinstance(operand, Tracer) else None for operand in operands
            ]
            if (body := body_of(node, schema, opset, values)) is not None:
                return self._call(body, node, inputs, attributes, standard=True)
        except NoLowering as error:
            reason = str(error)
        if name in SCHEMAS:
            raise refuse(f"{reason}; load the model as it was before onnxruntime's tools ran")
        declared = [self.declared.get(name) for name in node.output]
        return delegate(node, self.opsets, inputs, declared, reason)

    def _call(
        self,
        function: onnx.FunctionProto,
        node: onnx.NodeProto,
        inputs: Sequence[Any],
        attributes: Mapping[str, onnx.AttributeProto],
        standard: bool,
    ) -> list[Any]:
        if self.depth >= MAX_NESTING:
            raise refuse(f"functions call each other more than {MAX_NESTING} deep")
        values = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        pairs = list(zip(function.output, node.output, strict=False))
        inner = replace(
            self,
            opsets={**self.opsets, **opsets_of(function)},
            values=ChainMap(values),
            declared={own: self.declared[name] for own, name in pairs if name in self.declared},
            attributes=attributes,
            depth=self.depth + 1,
            standard=standard,
        )
        results = iter(
            inner.run_nodes(in_order(function.node), [own for own, name in pairs if name])
        )
        return [next(results) if name else None for _, name in pairs]

    def _decode(self, attribute: onnx.AttributeProto) -> Any:
        value = helper.get_attribute_value(attribute)
        if isinstance(value, onnx.GraphProto):
            names = [each.name for each in value.input]
            return Subgraph(
                lambda *inputs: self.run_graph(value, dict(zip(names, inputs, strict=True))),
                [len(each.type.tensor_type.shape.dim) for each in value.input],
            )
        if isinstance(value, onnx.TensorProto):
            return read_tensor(value)
        if isinstance(value, onnx.SparseTensorProto):
            return read_sparse_tensor(value)
        if attribute.type == attribute.STRINGS:
            return [item.decode(errors="replace") for item in value]
        return value.decode(errors="replace") if isinstance(value, bytes) else value


def _traced(item: Any) -> Any:
    return lift(item) if isinstance(item, np.ndarray) and item.dtype in DTYPE_NAMES else item


def _operand(item: Any, widens: bool) -> Any:
    if not isinstance(item := _traced(item), np.ndarray):
        return item
    if not widens or item.dtype.kind in "OSUc":
        raise NoLowering(f"tensors of {item.dtype} are not supported")
    return lift(item.astype(np.int8 if "int" in item.dtype.name else np.float32))


def _settled(result: Any) -> Any:
    """`result` as a plain tensor, which is no view of another and has a dtype of its own."""
    if result is None or isinstance(result, np.ndarray | Stack):
        return result
    if isinstance(result, tuple):
        return tuple(map(_settled, result))
    value: Value = lift(result).value
    if is_absurd([size for size in value.shape if isinstance(size, int)]):
        raise refuse(f"its result has an impossible shape, {value.type}")
    short = shortened(value)
    remembers = isinstance(result, Tracer) and type(result) is not Tracer
    return result if remembers and short is value else Tracer(short)
