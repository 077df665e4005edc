"""Runs PyTorch's exporter, so that its guards are those that change the result and no others."""

import contextlib
import logging
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, BinaryIO

from ...errors import CompileError
from ...support.internals import torch_export
from ...support.internals.torch_export import pytree, torch
from ...support.progress import report
from .archive import ADVICE
from .nodes import operator_name, squeezed_sizes
from .operators import OPERATORS
from .recurrent import is_plain_layer, recurrent_layers

_TAKE_SIZES = frozenset(
    (
        *("reshape", "view", "flatten", "unflatten", "interpolate"),
        *(name.removesuffix(".vec") for name in OPERATORS if "upsample" in name),
    )
)
_GUARD_ONLY_LAYOUT = _TAKE_SIZES | frozenset(
    (
        *("conv1d", "conv2d", "conv3d", "convolution", "linear", "contiguous"),
        *("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
        *("batch_norm", "group_norm", "instance_norm", "layer_norm"),
        *("adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d"),
        *("multi_head_attention_forward", "scaled_dot_product_attention", "matmul"),
        *("pixel_shuffle", "unfold", "im2col", "grid_sample", "grid_sampler"),
    )
)
"""Operators whose steps and sizes are the same for all valid inputs. Their guards only choose
strides or a CPU kernel, such as by whether a batch is 1, or below 16.
"""

torch_lock = threading.Lock()
"""The exporter keeps its state in globals, which change how a model runs, and so do warnings."""


def _guards_only_layout(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Where an operator takes only a plain number, a guard fixes the size that it is given."""
    if name not in _GUARD_ONLY_LAYOUT or kwargs.get("mode") == "area":
        return False
    fixed = torch.SymFloat if name in _TAKE_SIZES else (torch.SymFloat, torch.SymInt)
    return not any(isinstance(leaf, fixed) for leaf in pytree.tree_leaves((args, kwargs)))


class _ExactGuards(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():  # For the arms of `torch.cond`, and such.
            return function(*args, **kwargs or {})
        name, kwargs = operator_name(function), kwargs or {}
        if sizes := squeezed_sizes(name, args, kwargs):
            # Asking records a guard, where PyTorch would take the answer for no. And ONNX may be
            # given only the axes that are 1.
            axes = [axis for axis, size in sizes.items() if size == 1]
            if name == "squeeze":
                return torch.squeeze(args[0], axes) if axes else torch.ops.aten.alias(args[0])
        if is_plain_layer(name, args):
            with torch_export.recording_no_guards(args):
                return recurrent_layers(name, args)
        if function is torch.ops.aten.view.default:
            # The strides that allowed a view are not always the same in the second trace.
            function = torch.ops.aten.reshape.default
        if not _guards_only_layout(name, args, kwargs):
            return function(*args, **kwargs)
        with torch_export.recording_no_guards((args, kwargs)):
            return function(*args, **kwargs)


@contextlib.contextmanager
def _exporter() -> Iterator[None]:
    """One export at a time, without the exporter's remarks on its own workings."""
    report("exporting the model")
    loggers = list(map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir")))
    with torch_lock, warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        warnings.simplefilter("ignore", DeprecationWarning)
        # Any recurrent layer sets it off. Where it matters, the comparison refuses the model.
        warnings.filterwarnings("ignore", "The tensor attributes? .* assigned during export")
        levels = [logger.level for logger in loggers]
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)


@contextlib.contextmanager
def _refusing(what: str, advice: str) -> Iterator[None]:
    """PyTorch wraps the cause in many kinds of error, and a model's own code may raise any."""
    try:
        yield
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        lines = [line.strip() for line in str(cause).splitlines() if line.strip()]
        problem = f"{type(cause).__name__}: {' '.join(lines[:2])[:500]}"
        raise CompileError(f"{what}: {problem} {advice}") from error


def export_module(module: Any, tensors: Sequence[Any], varying: Sequence[Mapping[int, Any]]) -> Any:
    """`varying` has, for each tensor, the `torch.export.Dim` of each axis that is not fixed."""
    shapes = torch.export.ShapesCollection()
    for tensor, axes in zip(tensors, varying, strict=True):
        shapes[tensor] = axes
    what = f"torch.export cannot capture {type(module).__name__}"
    advice = "Check the specs, or call torch.export.export yourself and pass its result."
    with _exporter(), _refusing(what, advice), torch_export.without_assuming_two(), _ExactGuards():
        return torch.export.export(module, tuple(tensors), dynamic_shapes=shapes, strict=False)


def read_export(file: BinaryIO, name: str) -> Any:
    with _exporter(), _refusing(f"cannot read {name}", ADVICE):
        return torch.export.load(file)


@contextlib.contextmanager
def converting() -> Iterator[None]:
    """For the steps from an export to ONNX."""
    advice = "Write that step with other operators, or do it outside the model."
    with _exporter(), _refusing("PyTorch cannot export the model to ONNX", advice), _ExactGuards():
        yield
