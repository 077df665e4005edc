"""One path through a model's Python: an export, as an ONNX graph with its guards and its state."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx

from ...errors import CompileError
from ...internals.torch_export import torch, without_guard_code
from ...scheduler.ir.dims import Dim
from ...scheduler.ir.program import Array
from ..capture.spec import Spec
from .exporting import converting
from .guards import ExportSizes, Guard, Sizes
from .nodes import calls_in, input_examples, input_nodes, output_names
from .translations import Translations


@dataclass(frozen=True)
class Path:
    model: onnx.ModelProto
    """It takes the inputs and then the state. It gives the outputs and then the new state."""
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
    """The first value of each buffer that it changes."""
    has_halves: bool
    """Whether it rounds to float16 anywhere."""


def convert(exported: Any, specs: Mapping[str, Spec]) -> Path:
    translations = Translations()
    with converting():
        converted = torch.onnx.export(
            without_guard_code(exported),
            custom_translation_table=translations.table,
            optimize=False,  # It would take the buffers that change for constants.
            verbose=False,
        )
    functional = converted.exported_program
    _check_writes(functional, list(specs))
    state = _expose_state(converted.model.graph, functional)
    with converting():
        converted.optimize()
    sizes, results = ExportSizes(exported, specs), _results(exported)
    names = output_names(exported)
    if any(isinstance(each, torch.Tensor) and each.is_complex() for each in results):
        raise CompileError("a module cannot give complex numbers: return torch.view_as_real(...)")
    return Path(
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
        any(getattr(n.meta.get("val"), "dtype", None) == torch.float16 for n in calls_in(exported)),
    )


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


def _expose_state(graph: Any, functional: Any) -> dict[str, Array]:
    """The converter computes the new value of a buffer, and drops it. Make it an output."""
    values = {value.name: value for node in graph for value in node.outputs}
    values |= {value.name: value for value in graph.inputs}
    values |= {
        value.metadata_props.get("pkg.torch.onnx.original_node_name"): value
        for value in graph.initializers.values()
    }
    state = {}
    for spec in functional.graph_signature.output_specs:
        if spec.kind.name in ("BUFFER_MUTATION", "PARAMETER_MUTATION"):
            old = graph.initializers.pop(spec.target)
            state[spec.target], old.const_value = old.const_value.numpy().copy(), None
            graph.inputs.append(old)
            graph.outputs.append(values[spec.arg.name])
    return state
