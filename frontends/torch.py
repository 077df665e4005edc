"""PyTorch models, by way of PyTorch's own exporter to ONNX.

Nothing here imports torch or onnx until it is given such a model.
"""

import contextlib
import importlib.util
import logging
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np

from ..errors import CompileError, InputError
from ..progress import report
from ..scheduler.ir.program import Op, Program
from .capture.spec import Spec

TRIAL_SIZES = ((64, 32), (7, 2), (224, 32))
"""The exporter needs an example, and a model may reject some sizes. Each is a first and a step."""

_exporting = threading.Lock()
"""The exporter keeps its state in globals."""


def is_module(source: object) -> bool:
    return "torch" in sys.modules and isinstance(source, sys.modules["torch"].nn.Module)


def is_exported(source: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(source, torch.export.ExportedProgram)


def import_module(module: Any, examples: Sequence[Any]) -> Program:
    """`examples` has a `Spec`, a tensor or an array for each argument of `module.forward`."""
    from .capture.functions import parameter_names

    torch = _torch()
    names = parameter_names(module.forward, len(examples))
    labels = [_labels(name, example) for name, example in zip(names, examples, strict=True)]
    varying = [dict.fromkeys(each, torch.export.Dim.DYNAMIC) for each in labels]
    problems = []
    with _exporter():
        for first, step in TRIAL_SIZES if any(labels) else TRIAL_SIZES[:1]:
            sizes = _trial_sizes(examples, labels, first, step)
            tensors = tuple(
                _tensor(torch, example, {axis: sizes[label] for axis, label in own.items()})
                for example, own in zip(examples, labels, strict=True)
            )
            shapes = torch.export.ShapesCollection()
            for tensor, axes in zip(tensors, varying, strict=True):
                shapes[tensor] = axes
            try:
                exported = torch.export.export(module, tensors, dynamic_shapes=shapes, strict=False)
            except Exception as error:  # The model's own code runs here, and may raise anything.
                problems.append(error)
            else:
                return _convert(torch, exported, names, labels)
    raise _refusal(
        f"torch.export cannot capture {type(module).__name__}",
        problems[0],
        "Check the specs, or call torch.export.export yourself and pass its result.",
    ) from problems[0]


def import_exported(exported: Any) -> Program:
    torch = _torch()
    with _exporter():
        return _convert(torch, exported, None, [])


def import_file(file: BinaryIO, name: str) -> Program:
    torch = _torch()
    with _exporter():
        try:
            exported = torch.export.load(file)
        except Exception as error:  # It raises many kinds for a damaged archive.
            advice = "It must be written by torch.export.save, of a version that this torch reads."
            raise _refusal(f"cannot read {name}", error, advice) from error
        return _convert(torch, exported, None, [])


def _torch() -> Any:
    if not all(map(importlib.util.find_spec, ("torch", "onnxscript"))):
        raise CompileError("PyTorch models need its exporter: pip install 'timelane[torch]'")
    return importlib.import_module("torch")


@contextlib.contextmanager
def _exporter() -> Iterator[None]:
    """One export at a time, without the exporter's remarks on its own workings."""
    report("exporting the model")
    logger = logging.getLogger("torch.onnx")
    with _exporting, warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        warnings.simplefilter("ignore", DeprecationWarning)
        level = logger.level
        logger.setLevel(logging.ERROR)
        try:
            yield
        finally:
            logger.setLevel(level)


def _refusal(what: str, error: BaseException, advice: str) -> CompileError:
    while error.__cause__ is not None:
        error = error.__cause__
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return CompileError(f"{what}: {type(error).__name__}: {' '.join(lines[:2])[:500]} {advice}")


def _labels(name: str, example: Any) -> dict[int, str]:
    """The name of each size that varies, by its axis."""
    sizes = example.shape if isinstance(example, Spec) else ()
    return {
        at: size or f"{name}.{at}" for at, size in enumerate(sizes) if not isinstance(size, int)
    }


def _trial_sizes(
    examples: Sequence[Any], labels: Sequence[dict[int, str]], first: int, step: int
) -> dict[str, int]:
    """All differ, so that the exporter takes none for equal by chance. A batch is small."""
    batches = [own[0] for own, x in zip(labels, examples, strict=True) if 0 in own and x.shape[1:]]
    sizes = {label: 2 + number for number, label in enumerate(dict.fromkeys(batches))}
    others = dict.fromkeys(label for own in labels for label in own.values() if label not in sizes)
    return sizes | {label: first + step * number for number, label in enumerate(others)}


def _tensor(torch: Any, example: Any, sizes: dict[int, int]) -> Any:
    if isinstance(example, torch.Tensor):
        return example.detach()
    if isinstance(example, Spec):
        shape = [sizes.get(axis, size) for axis, size in enumerate(example.shape)]
        return torch.from_numpy(np.ones(shape, example.dtype))
    if isinstance(example, tuple | str) or np.asarray(example).dtype.kind not in "biuf":
        raise InputError(f"each argument needs a tl.Spec or an example tensor, but got {example!r}")
    return torch.from_numpy(np.array(example))


def _convert(
    torch: Any, exported: Any, names: Sequence[str] | None, labels: Sequence[dict[int, str]]
) -> Program:
    from .onnx_import.importer import import_model

    try:
        model = torch.onnx.export(
            exported, input_names=names, output_names=_output_names(exported), verbose=False
        ).model_proto
    except Exception as error:  # Its own errors wrap whatever a translation raised.
        advice = "Write that step with other operators, or do it outside the model."
        raise _refusal("PyTorch cannot export the model to ONNX", error, advice) from error
    for info, own in zip(model.graph.input, labels, strict=False):
        for axis, label in own.items():
            info.type.tensor_type.shape.dim[axis].dim_param = label
    program = import_model(model)
    program.functions["main"].attrs.pop("metadata", None)  # Only the exporter's notes.
    _require_ranges(program, exported)
    return program


def _output_names(exported: Any) -> list[str]:
    """As for a traced function: the keys of a dict, the fields of a named tuple, or numbers."""

    def paths(tree: Any, name: str) -> list[str]:
        if isinstance(tree, list | tuple):
            tree = dict(zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True))
        if not isinstance(tree, Mapping):
            return [name or "output"]
        start = f"{name}." if name else "output" if 0 in tree else ""
        return [each for key, item in tree.items() for each in paths(item, f"{start}{key}")]

    layout, specs = exported.call_spec.out_spec, exported.graph_signature.output_specs
    names = paths(layout.unflatten(range(layout.num_leaves)), "")
    returned = (spec.arg for spec in specs if spec.kind.name == "USER_OUTPUT")
    pairs = zip(names, returned, strict=False)
    return [name for name, result in pairs if getattr(result, "value", 0) is not None]


def _require_ranges(program: Program, exported: Any) -> None:
    """The capture holds only for the sizes that take the same path through the model's Python."""
    function, wanted = program.functions["main"], exported.graph_signature.user_inputs
    examples = [node.meta["val"] for node in exported.graph.nodes if node.name in wanted]
    inputs = zip(function.attrs["inputs"], function.body.arguments, examples, strict=False)
    for name, argument, example in inputs:
        for axis, size in enumerate(argument.shape):
            if isinstance(size, int) or isinstance(example.shape[axis], int):
                continue
            bounds = exported.range_constraints.get(example.shape[axis].node.expr)
            if bounds is None:
                continue
            # PyTorch gives 2 as the least of every size, and means no limit by it.
            limits = [(size - int(bounds.lower), "least", bounds.lower)] * (int(bounds.lower) > 2)
            if bounds.upper < 2**62:
                limits.append((int(bounds.upper) - size, "most", bounds.upper))
            for room, side, limit in limits:
                problem = f"PyTorch exported axis {axis} of {name!r} for at {side} {limit}, not "
                attrs = {"value": room, "relation": ">=", "message": (problem, size)}
                function.body.ops.insert(0, Op("require", attrs=attrs))
