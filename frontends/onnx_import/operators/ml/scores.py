"""What classifiers and regressors share: rows of features in, labels and scores out."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ....capture.tracer import lift
from ...node import Node, operator
from ...values import Text
from ..elementwise import sigmoid
from ..reductions import highest, softmax_over


def ml_operator(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return operator(*(f"ai.onnx.ml.{name}" for name in names))


def as_rows(x: Any) -> Any:
    if x.ndim not in (1, 2):
        raise ValueError(f"it takes one row of features or a matrix of them, not {x.ndim} axes")
    return x if x.ndim == 2 else x[None]


def floats(node: Node, name: str) -> Any:
    return np.array(node.get(name, ()), np.float32)


def class_labels(node: Node) -> list[Any]:
    names = ("classlabels_strings", "classlabels_int64s", "classlabels_ints")
    if not (labels := next(filter(None, map(node.get, names)), None)):
        raise ValueError("it has no class labels")
    return list(labels)


def labelled(node: Node, classes: Any) -> Any:
    labels = class_labels(node)
    if isinstance(labels[0], str):
        return Text(lift(node.vocabulary.encode(labels))[classes])
    return lift(np.array(labels, np.int64))[classes]


def _softmax_zero(scores: Any) -> Any:
    """A score of 0 stays 0."""
    powers = np.exp(scores - highest(scores, -1, keepdims=True))
    powers = np.where(abs(scores) > 1e-7, powers, scores * powers)
    return powers / np.sum(powers, -1, keepdims=True)


def _probit(chances: Any) -> Any:
    """Winitzki's approximation, as in onnxruntime and in onnx's own evaluator."""
    x = 2 * chances - 1
    log = np.log((1 - x) * (1 + x))
    shifted = 2 / (math.pi * 0.147) + log / 2
    return np.sign(x) * np.sqrt(np.sqrt(shifted * shifted - log / 0.147) - shifted) * 2**0.5


TRANSFORMS: dict[str, Callable[[Any], Any]] = {
    "NONE": lambda scores: scores,
    "SOFTMAX": lambda scores: softmax_over(scores, -1),
    "LOGISTIC": sigmoid,
    "SOFTMAX_ZERO": _softmax_zero,
    "PROBIT": _probit,
}


def transformed(node: Node, scores: Any) -> Any:
    return TRANSFORMS[node["post_transform"]](scores.astype(np.float32))


def both_classes(node: Node, score: Any, is_chance: bool) -> Any:
    """The scores of two classes, from a column for the second."""
    score = score.astype(np.float32)
    if is_chance and node["post_transform"] != "LOGISTIC":
        pair = np.concatenate([1 - score, score], 1)
        return transformed(node, pair) if node["post_transform"] == "PROBIT" else pair
    return transformed(node, np.concatenate([-score, score], 1))
