"""Turns an ONNX model into a program."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx

from ...errors import CompileError, InputError, OutOfMemory
from ...scheduler.ir.program import Array, Program
from ...scheduler.passes.flow.prune import remove_dead
from ..capture.builder import Capture, refuse
from ..capture.functions import capture_function
from ..capture.spec import Spec
from ..capture.tracer import Tracer
from .checking import check_model, in_order, local_functions, names_read
from .graphs import Import, Lowerings, Namespace
from .inputs import Inputs, SizesMeet
from .reading import check_text
from .schemas import opsets_of
from .squeezing import SQUEEZED
from .values import Maps, Text


def import_model(
    model: onnx.ModelProto,
    outputs: Sequence[str] | None = None,
    weights: Mapping[str, Array] | None = None,
) -> Program:
    """`outputs` may name any tensors of the graph. Nodes that they do not need are left out.

    `weights` take the place of initializers.
    """
    check_text(model)
    model = model if outputs is None else _cut(model, outputs)
    check_model(model)
    tied: set[str] = set()
    while True:
        inputs = Inputs(model.graph, tied)
        try:
            return _import(model, inputs, weights or {})
        except SizesMeet as met:
            tied.update(met.args)
        except CompileError:
            if not inputs.loose:
                raise
            tied |= inputs.loose


def _import(model: onnx.ModelProto, inputs: Inputs, weights: Mapping[str, Array]) -> Program:
    graph, shared = model.graph, Import(local_functions(model), inputs)
    outputs: dict[str, Any] = {}
    squeezed: list[str] = []

    def run(*arguments: Any) -> Mapping[str, Any]:
        given = {**weights, **inputs.bind(arguments)}
        results = Namespace(shared, opsets_of(model)).run_graph(graph, given, squeezed)
        outputs.update(zip((each.name for each in graph.output), results, strict=True))
        for name, output in outputs.items():
            if not isinstance(output, Tracer):
                raise refuse(
                    f"the output {name!r} is not a tensor of bools, integers, floats or labels; "
                    "leave it out with `outputs=`"
                )
            if isinstance(output, Text) and output.foreign:
                raise refuse(f"{name!r} repeats an input's strings; leave it out with `outputs=`")
        return outputs

    program = capture_model(inputs.specs, run)
    metadata = [(each.key, each.value) for each in model.metadata_props if each.key != SQUEEZED]
    metadata += [(SQUEEZED, json.dumps(squeezed))] if squeezed else []
    notes = {
        "metadata": tuple(metadata),
        "text_inputs": inputs.texts,
        "text_outputs": tuple(name for name, x in outputs.items() if isinstance(x, Text)),
        "vocabulary": tuple(shared.vocabulary),
        "maps": tuple((name, x.keys) for name, x in outputs.items() if isinstance(x, Maps)),
    }
    program.functions["main"].attrs.update((k, v) for k, v in notes.items() if v)
    return program


def capture_model(specs: Mapping[str, Spec], run: Callable[..., Mapping[str, Any]]) -> Program:
    """A program whose one function does what `run` does. It keeps the arrays, and copies none."""
    capture = Capture()
    capture.copies_arrays = False
    capture.location = "the graph"
    try:
        capture_function(capture, "main", specs, run)
    except MemoryError as error:
        if isinstance(error, OutOfMemory):
            raise
        raise OutOfMemory("there is not enough memory to import the model") from error
    # A weight that was given a narrower form is not to be saved in the other as well.
    remove_dead(capture.program.functions["main"].body)
    return capture.program


def run_model(model: onnx.ModelProto, values: Mapping[str, Any], own: Lowerings) -> list[Any]:
    """Add a model to the function that is being captured, and give its outputs.

    `values` has its inputs, and any weights to use in place of its own.
    """
    check_model(model, own.keys())
    shared = Import(local_functions(model), Inputs(onnx.GraphProto(), set()), own)
    return Namespace(shared, opsets_of(model)).run_graph(model.graph, values)


def _cut(model: onnx.ModelProto, outputs: Sequence[str]) -> onnx.ModelProto:
    graph = model.graph
    infos = {each.name: each for each in (*graph.value_info, *graph.output)}
    made = {name for node in graph.node for name in node.output if name}
    own = [each.name for each in graph.output]
    if unknown := [name for name in outputs if name not in made and name not in own]:
        raise InputError(f"there is no output {unknown[0]!r}, only {own}")
    needed, kept = set(outputs), []
    for node in reversed(in_order(graph.node)):
        if not needed.isdisjoint(node.output):
            needed |= names_read(node)
            kept.append(node)
    cut = onnx.ModelProto()
    cut.CopyFrom(model)
    del cut.graph.node[:], cut.graph.output[:]
    cut.graph.node.extend(reversed(kept))
    cut.graph.output.extend(infos.get(name, onnx.ValueInfoProto(name=name)) for name in outputs)
    return cut
