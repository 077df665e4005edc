"""Compiles a checkpoint for one task."""

from typing import Any, Literal, get_args

import timelane as tl

from . import decoder, encoder
from .checkpoint import Checkpoint, Width
from .files import ModelFiles, Source

Task = Literal["feature-extraction", "text-classification", "text-generation"]

MODEL_TYPES = (*encoder.FAMILIES, *decoder.FAMILIES)
_TOKENS = tl.Spec((1, "tokens"), "int64")
_POSITIONS = tl.Spec(("rows",), "int64")


def compile(
    source: Source | ModelFiles,
    task: Task,
    file: str | None = None,
    *,
    weights: Width | None = None,
    logit_positions: bool = False,
    **options: Any,
) -> tl.Module:
    """A module that takes the `input_ids` of one text, with the shape [1, tokens]. Blocks.

    `source`, `file` and `weights` are as for a `Checkpoint`, and `options` are those of
    `tl.compile`. For generation, each instance of the module carries one text's keys and values.
    With `logit_positions`, it has an input of that name, which says whose logits it gives.
    """
    if task not in get_args(Task):
        raise tl.InputError(f"a task is one of {list(get_args(Task))}, but got {task!r}")
    checkpoint = Checkpoint(source, file, weights)
    kind = checkpoint.model_type
    if kind not in MODEL_TYPES:
        raise tl.CompileError(
            f"{checkpoint.name} has the model_type {kind!r}, which is not one of {[*MODEL_TYPES]}"
        )
    model = decoder.Decoder(checkpoint) if kind in decoder.FAMILIES else encoder.Encoder(checkpoint)
    if task == "text-generation":
        if not (isinstance(model, decoder.Decoder) and model.is_causal):
            raise tl.CompileError(f"{checkpoint.name} attends both ways, so it cannot generate")
        checkpoint.quantize(f"{model.head}.weight")
        generate = model.generate_at if logit_positions else model.generate
        given = [_TOKENS, _POSITIONS] if logit_positions else [_TOKENS]
        return tl.compile(generate, *given, *model.cache_specs(), carry="auto", **options)
    checkpoint.quantize()
    specs = [_TOKENS] * (2 if isinstance(model, encoder.Encoder) and model.segments else 1)
    function = model.features if task == "feature-extraction" else model.classify
    return tl.compile(function, *specs, **options)
