"""One path through a model's Python: an export, as an ONNX graph with its guards and its state."""

import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx

from ...errors import CompileError
from ...scheduler.ir.dims import Dim
from ...scheduler.ir.program import Array
from ...support.internals.torch_export import example_of, to_onnx, torch
from ..capture.spec import Spec
from .exporting import converting
from .guards import ExportSizes, Guard, Sizes
from .nodes import calls_in, input_examples, input_nodes, output_names
from .translations import Translations, onnxscript

OPSET = 20


@dataclass(frozen=True)
class Path:
    exported: Any
    model: onnx.ModelProto
    """It takes the inputs and `state`. It gives the outputs, `writes`, and bools that must hold."""
    translations: Translations
    guards: list[Guard]
    example: Sizes
    """The sizes that it was exported with."""
    fixed_sizes: list[dict[int, int]]
    """For each input, those that the graph takes for constants, by their axes."""
    outputs: dict[str, list[Dim | None]]
    """The shape of each. A size that depends on data is None."""
    dtypes: list[Any]
    state: dict[str, Array]
    """The first value of each buffer that this path or another changes."""
    writes: list[str]
    has_halves: bool
    """Whether it rounds to float16 anywhere."""


def convert(exported: Any, specs: Mapping[str, Spec], other_state: Collection[str] = ()) -> Path:
    """`other_state` names the buffers that other paths change, which are no constants here."""
    translations = Translations()
    with converting():
        converted = to_onnx(exported, OPSET, translations.table)
    functional = converted.exported_program
    _check_writes(functional, list(specs))
    state, writes = _expose(converted.model.graph, functional, other_state)
    with converting():
        onnxscript.version_converter.convert_version(converted.model, OPSET, fallback=True)
        converted.optimize()
    sizes, results = ExportSizes(exported, specs), _results(exported)
    names = output_names(exported)
    if any(isinstance(each, torch.Tensor) and each.is_complex() for each in results):
        raise CompileError("a module cannot give complex numbers: return torch.view_as_real(...)")
    return Path(
        exported,
        converted.model_proto,
        translations,
        sizes.guards(),
        sizes.example,
        list(map(_fixed_sizes, input_examples(exported))),
        {
            name: list(map(sizes.size, getattr(result, "shape", ())))
            for name, result in zip(names, results, strict=True)
        },
        [getattr(result, "dtype", None) for result in results],
        state,
        writes,
        any(getattr(n.meta.get("val"), "dtype", None) == torch.float16 for n in calls_in(exported)),
    )


def with_common_state(paths: Sequence[Path], specs: Mapping[str, Spec]) -> list[Path]:
    names = {name for path in paths for name in path.writes}
    return [
        path
        if path.state.keys() >= names
        else replace(convert(path.exported, specs, names), guards=path.guards)
        for path in paths
    ]


def _fixed_sizes(example: Any) -> dict[int, int]:
    sizes = enumerate(getattr(example, "shape", ()))
    return {axis: size for axis, size in sizes if isinstance(size, int)}


def _results(exported: Any) -> list[Any]:
    pairs = zip(
        exported.graph.output_node().args[0], exported.graph_signature.output_specs, strict=True
    )
    return [
        node.meta["val"]
        for node, spec in pairs
        if spec.kind.name == "USER_OUTPUT" and node is not None
    ]


def _check_writes(functional: Any, names: Sequence[str]) -> None:
    """`names` are the caller's for the inputs."""
    inputs = {node.name: name for node, name in zip(input_nodes(functional), names, strict=True)}
    signature = functional.graph_signature
    for result, written in signature.user_inputs_to_mutate.items():
        if result not in signature.user_outputs:
            name = inputs.get(written, written)
            raise CompileError(
                f"the model writes to its input {name!r}, but a call never changes the caller's "
                f"arrays. Return {name} too, keep it in a buffer, or write to `{name}.clone()`"
            )


def _expose(
    graph: Any, functional: Any, other_state: Collection[str]
) -> tuple[dict[str, Array], list[str]]:
    """Make inputs of the buffers that are state, and outputs of their new values and of the
    conditions that the model asserts. Gives the first values, and the names of those it writes.
    """
    values = {value.name: value for node in graph for value in node.outputs}
    values |= {value.name: value for value in graph.inputs}
    values |= {
        value.metadata_props.get("pkg.torch.onnx.original_node_name"): value
        for value in graph.initializers.values()
    }
    writes = {
        spec.target: values[spec.arg.name]
        for spec in functional.graph_signature.output_specs
        if spec.kind.name in ("BUFFER_MUTATION", "PARAMETER_MUTATION")
    }
    state = {}
    for name in [each for each in graph.initializers if each in writes or each in other_state]:
        old = graph.initializers.pop(name)
        state[name], old.const_value = old.const_value.numpy().copy(), None
        graph.inputs.append(old)
    graph.outputs.extend([*writes.values(), *map(values.get, _assertions(functional))])
    return state, list(writes)


def _assertions(functional: Any) -> Iterator[str]:
    """The converter removes each assertion, and leaves its condition as a bool that nothing uses.

    Those that are about the inputs' sizes are among the guards.
    """
    for node in functional.graph.nodes:
        if node.op == "call_function" and not node.users and node.target is not operator.getitem:
            value = node.meta.get("val")
            is_about_data = isinstance(value, torch.SymBool) and example_of(value) is None
            if is_about_data or getattr(value, "dtype", None) == torch.bool:
                yield node.name
