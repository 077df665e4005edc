"""The steps from token vectors to a text's vector, as sentence-transformers' files give them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from ...errors import CompileError
from ...scheduler.ir.program import Array
from .files import ModelFiles

Step = Callable[[Array], Array]


def _weighted_mean(rows: Array) -> Array:
    return np.asarray(np.average(rows, 0, np.arange(1, len(rows) + 1, dtype=np.float32)))


POOLINGS: dict[str, Step] = {
    "cls": lambda rows: rows[0].copy(),
    "max": lambda rows: rows.max(0),
    "mean": lambda rows: rows.sum(0) / len(rows),
    "mean_sqrt_len_tokens": lambda rows: rows.sum(0) / len(rows) ** 0.5,
    "weightedmean": _weighted_mean,
    "lasttoken": lambda rows: rows[-1].copy(),
}
"""In the order in which several are joined."""

ACTIVATIONS: dict[str, Step] = {
    "Identity": lambda x: x,
    "ReLU": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "Tanh": np.tanh,
}


def normalize(vector: Array) -> Array:
    return vector / max(float(np.linalg.norm(vector)), 1e-12)


def activation(path: str) -> Step:
    """`path` names a class of PyTorch."""
    if (found := ACTIVATIONS.get(path.rpartition(".")[2])) is None:
        raise CompileError(f"the activation {path} is not one of {list(ACTIVATIONS)}")
    return found


def read_steps(files: ModelFiles, pooling: str | None) -> list[Step]:
    """Those of modules.json, or else the mean at unit length. `pooling` overrides the pooling."""
    modules = files.settings("modules.json", list) or [
        {"type": "Pooling", "path": "1_Pooling"},
        {"type": "Normalize"},
    ]
    steps = []
    for module in modules:
        kind, folder = module.get("type", "").rpartition(".")[2], module.get("path", "")
        if kind == "Pooling":
            steps.append(_pooling([pooling] if pooling else _modes(files, folder)))
        elif kind == "Dense":
            steps.append(_dense(files, folder))
        elif kind == "Normalize":
            steps.append(normalize)
        elif kind != "Transformer":
            raise CompileError(f"{files.name} has a {kind} module, which is not supported")
    return steps


def _modes(files: ModelFiles, folder: str) -> Sequence[str]:
    config: Mapping[str, Any] = files.settings(f"{folder}/config.json")
    if not config and files.path("modules.json"):
        raise CompileError(f"{files.name} lacks {folder}/config.json, which says how it pools")
    if named := config.get("pooling_mode"):
        return [named] if isinstance(named, str) else list(named)
    flags = [
        mode
        for mode in POOLINGS
        if any(config.get(f"pooling_mode_{mode}{end}") for end in ("", "_token", "_tokens"))
    ]
    return flags or ["mean"]


def _pooling(modes: Sequence[str]) -> Step:
    if unknown := [mode for mode in modes if mode not in POOLINGS]:
        raise CompileError(f"the pooling {unknown[0]!r} is not one of {list(POOLINGS)}")
    return lambda rows: np.concatenate([POOLINGS[mode](rows) for mode in modes])


def _dense(files: ModelFiles, folder: str) -> Step:
    if (path := files.path(f"{folder}/model.safetensors")) is None:
        raise CompileError(f"{files.name} lacks {folder}/model.safetensors")
    weights, config = load_file(path), files.settings(f"{folder}/config.json")
    matrix, bias = weights["linear.weight"].astype(np.float32), weights.get("linear.bias", 0)
    activate = activation(config.get("activation_function", "Tanh"))
    # Not `@`: BLAS would start threads of its own, which compete with the lanes.
    return lambda vector: activate(np.einsum("ij,j", matrix, vector) + bias)
