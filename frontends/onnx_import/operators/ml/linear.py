"""Linear models, and support vector machines."""

import itertools
from typing import Any

import numpy as np

from ....numpy_api.arranging import full
from ....numpy_api.control import while_loop
from ...node import Node
from ..elementwise import sigmoid
from .scores import as_rows, both_classes, class_labels, floats, labelled, ml_operator, transformed

MAX_COUPLING_STEPS = 100


def _linear(node: Node, x: Any, count: int) -> Any:
    scores = as_rows(x).astype(np.float32) @ floats(node, "coefficients").reshape(count, -1).T
    intercepts = floats(node, "intercepts")
    if len(intercepts) not in (0, count):
        raise ValueError(f"it needs {count} `intercepts`, but has {len(intercepts)}")
    return scores + intercepts if len(intercepts) else scores


@ml_operator("LinearRegressor")
def linear_regressor(node: Node, x: Any) -> Any:
    return transformed(node, _linear(node, x, node["targets"]))


@ml_operator("LinearClassifier")
def linear_classifier(node: Node, x: Any) -> Any:
    classes = len(class_labels(node))
    scores = _linear(node, x, len(node.get("intercepts", ())) or classes)
    if (scores.shape[1], classes) == (1, 2):
        return [labelled(node, (scores[:, 0] > 0).astype(int)), both_classes(node, scores, True)]
    return [labelled(node, np.argmax(scores, 1)), transformed(node, scores)]


def _kernel(node: Node, x: Any, vectors: Any) -> Any:
    gamma, offset, degree = node.get("kernel_params") or (0.0, 0.0, 0.0)
    rows, kind = as_rows(x).astype(np.float32), node["kernel_type"]
    if kind == "RBF":
        gaps = rows[:, :, None] - vectors.T
        return np.exp(np.sum(gaps * gaps, 1) * -gamma)
    products = rows @ vectors.T
    if kind == "LINEAR":
        return products
    shifted = products * gamma + offset
    return {"POLY": shifted**degree, "SIGMOID": np.tanh(shifted)}[kind]


@ml_operator("SVMRegressor")
def svm_regressor(node: Node, x: Any) -> Any:
    weights = floats(node, "coefficients")[:, None]
    if count := node["n_supports"]:
        x = _kernel(node, x, floats(node, "support_vectors").reshape(count, -1))
    scores = as_rows(x).astype(np.float32) @ weights + node["rho"][0]
    if node["one_class"]:
        return np.where(scores > 0, np.float32(1), np.float32(-1))
    return transformed(node, scores)


@ml_operator("SVMClassifier")
def svm_classifier(node: Node, x: Any) -> Any:
    """One machine for each pair of classes casts a vote, as in libsvm."""
    classes, counts = len(class_labels(node)), node.get("vectors_per_class", ())
    if not sum(counts):
        scores = _linear(node, x, classes) + node["rho"][0]
        return [labelled(node, np.argmax(scores, 1)), transformed(node, scores)]
    if (
        len(counts) != classes
        or len(node["rho"]) != classes * (classes - 1) // 2
        or min(counts) < 0
    ):
        raise ValueError("it needs vectors for each class, and a `rho` for each pair of them")
    first, second = np.array(list(itertools.combinations(range(classes), 2))).T
    coefficients = floats(node, "coefficients").reshape(classes - 1, sum(counts))
    owner = np.repeat(np.arange(classes), counts)[:, None]
    weights = coefficients[second - 1].T * (owner == first)
    weights += coefficients[first].T * (owner == second)
    vectors = floats(node, "support_vectors").reshape(len(owner), -1)
    scores = _kernel(node, x, vectors) @ weights + floats(node, "rho")
    winners: Any = np.where(scores > 0, first, second)
    label = labelled(node, np.argmax(np.sum(winners[:, :, None] == np.arange(classes), 1), 1))
    if node.get("prob_a"):
        chances = sigmoid(-(scores * floats(node, "prob_a") + floats(node, "prob_b")))
        scores = _coupled(np.clip(chances, 1e-7, 1 - 1e-7), first, second, classes)
    elif classes == 2:
        return [label, both_classes(node, scores, node["post_transform"] != "NONE")]
    return [label, transformed(node, scores)]


def _coupled(chances: Any, first: Any, second: Any, count: int) -> Any:
    """The chance of each class from those of the pairs, by libsvm's steps and stopping rule."""
    beats: Any = full((chances.shape[0], count, count), 0, np.float32)
    beats[:, first, second], beats[:, second, first] = chances, 1 - chances
    own = np.sum(beats * beats, 1)
    matrix = np.where(np.eye(count, dtype=bool), own[:, None], -beats * beats.mT)

    def residuals(guess: Any) -> Any:
        pulls = np.sum(matrix * guess[:, None], 2)
        return pulls - np.sum(guess * pulls, 1, keepdims=True)

    def unsettled(guess: Any) -> Any:
        return np.max(abs(residuals(guess)), 1, keepdims=True) >= 0.005 / count

    def improve(state: Any) -> Any:
        guess, going, step = state
        at = step % count
        going = np.where(at == 0, unsettled(guess), going)
        change = np.where(going, -residuals(guess)[:, at, None] / own[:, at, None], 0)
        return (guess + change * (np.arange(count) == at)) / (1 + change), going, step + 1

    start = full(own.shape, 1 / count, np.float32)
    return while_loop(
        lambda state: np.any(state[1]) & (state[2] < MAX_COUPLING_STEPS * count),
        improve,
        (start, unsettled(start), full((), 0, np.int64)),
    )[0]
