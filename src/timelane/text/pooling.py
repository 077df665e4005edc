"""The steps from token vectors to a text's vector or score: sentence-transformers' modules."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from .. import CompileError, InputError, parameters
from ..models.files import ModelFiles
from ..models.layers import gelu, relu
from ..models.settings import Settings
from .recipe import Listed, unsupported_module
from .tokens import Array

Function = Callable[[Array], Array]

TOKENS, VECTOR, SCORES = "token_embeddings", "sentence_embedding", "scores"
"""The names under which modules pass their results on."""


def _weighted_mean(rows: Array, start: int) -> Array:
    positions = np.arange(start + 1, start + len(rows) + 1, dtype=np.float32)
    return np.asarray(np.average(rows, 0, positions))


POOLINGS: dict[str, Callable[[Array, int], Array]] = {
    "cls": lambda rows, start: rows[0],
    "max": lambda rows, start: rows.max(0),
    "mean": lambda rows, start: rows.sum(0) / len(rows),
    "mean_sqrt_len_tokens": lambda rows, start: rows.sum(0) / len(rows) ** 0.5,
    "weightedmean": _weighted_mean,
    "lasttoken": lambda rows, start: rows[-1],
}
"""Each takes the rows from position `start` on. Older files join several in this order."""


def sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


ACTIVATIONS: dict[str, Function] = {
    "GELU": gelu,
    "Identity": lambda x: x,
    "ReLU": relu,
    "SiLU": lambda x: x * sigmoid(x),
    "Sigmoid": sigmoid,
    "Tanh": np.tanh,
}


def activation(path: str, place: str) -> Function:
    """`path` names a class of PyTorch."""
    found = ACTIVATIONS.get(path.rpartition(".")[2]) if path.startswith("torch.") else None
    if found is None:
        raise CompileError(
            f"{place} names the activation {path}, which is not one of PyTorch's {[*ACTIVATIONS]}"
        )
    return found


def normalize(x: Array) -> Array:
    return np.asarray(x / np.maximum(np.sqrt(np.vecdot(x, x))[..., None], 1e-12))


class Step(NamedTuple):
    reads: str
    writes: str
    function: Callable[[Array, int], Array]
    """It also takes the number of tokens in the prompt."""
    weights: int = 0


class Steps:
    """Modules in order, from the model's output, which is named `first`, to the one named `last`.

    `pooling` takes the place of what the Pooling module's file says.
    """

    def __init__(
        self,
        files: ModelFiles,
        modules: Sequence[Listed],
        first: str,
        last: str,
        pooling: str | None = None,
    ) -> None:
        self._files, self._first, self._last, self._pooling = files, first, last, pooling
        self.pools_prompt, self.poolings = True, list[str]()
        self._steps = [self._read(module) for module in modules if module.kind != "Dropout"]
        made = {first}
        for step in self._steps:
            if step.reads not in made:
                raise CompileError(
                    f"no module of {files.name} makes the {step.reads} that one reads"
                )
            made.add(step.writes)
        if last not in made:
            raise CompileError(f"no module of {files.name} makes its {last}")

    def __call__(self, output: Array, prompt_length: int) -> Array:
        features = {self._first: output.astype(np.float32, copy=False)}
        for step in self._steps:
            features[step.writes] = step.function(features[step.reads], prompt_length)
        return features[self._last]

    def operations(self, output: Array) -> int:
        """About how much arithmetic a call does."""
        counts = (
            step.weights * (len(output) if step.reads == TOKENS else 1) for step in self._steps
        )
        return output.size + sum(counts)

    def _read(self, module: Listed) -> Step:
        readers = {
            "Dense": self._dense,
            "LayerNorm": self._layer_norm,
            "Normalize": self._normalize,
            "Pooling": self._pool,
        }
        if module.kind not in readers:
            raise unsupported_module(self._files, module.kind)
        name = f"{module.folder}/config.json"
        is_optional = module.kind == "Normalize" or (module.kind == "Pooling" and self._pooling)
        if not (is_optional or self._files.find(name)):
            raise CompileError(f"{self._files.name} lacks {name}")
        config = self._files.settings(name) if module.folder else Settings({}, name)
        step = readers[module.kind](config, module.folder)
        config.refuse_unread()
        return step

    def _pool(self, config: Settings, folder: str) -> Step:
        for name in ("embedding_dimension", "word_embedding_dimension"):
            config.take(name)
        self.pools_prompt = config.get("include_prompt", bool, True)
        endings = {"cls": "_token", "lasttoken": "", "mean_sqrt_len_tokens": ""}
        flags = {mode: f"pooling_mode_{mode}{endings.get(mode, '_tokens')}" for mode in POOLINGS}
        flagged = [mode for mode, flag in flags.items() if config.take(flag)]
        named = config.take("pooling_mode") or flagged or "mean"
        modes = [self._pooling] if self._pooling else named if isinstance(named, list) else [named]
        if not all(isinstance(mode, str) and mode in POOLINGS for mode in modes):
            raise config.refusal("pooling_mode", f"is not among {[*POOLINGS]}")
        self.poolings = modes

        def pool(rows: Array, start: int) -> Array:
            if start >= len(rows):
                raise InputError("a text has no tokens after its prompt, which is not pooled")
            return np.concatenate([POOLINGS[mode](rows[start:], start) for mode in modes])

        return Step(TOKENS, VECTOR, pool)

    def _normalize(self, config: Settings, folder: str) -> Step:
        return Step(*_feature_names(config), lambda x, _: normalize(x))

    def _dense(self, config: Settings, folder: str) -> Step:
        for name in ("in_features", "out_features"):
            config.take(name)
        path = config.get("activation_function", str, "torch.nn.Tanh")
        activate, tensor = activation(path, config.place), self._tensors(folder)
        matrix = tensor("linear.weight")
        bias = tensor("linear.bias") if config.get("bias", bool, True) else np.float32(0)
        has_residual = config.get("use_residual", bool, False)
        is_projected = has_residual and matrix.shape[0] != matrix.shape[1]
        projection = tensor("residual.weight") if is_projected else None

        def dense(x: Array, _: int) -> Array:
            result = activate(_linear(matrix, x) + bias)
            if has_residual:
                result = result + (x if projection is None else _linear(projection, x))
            return result

        return Step(*_feature_names(config), dense, matrix.size)

    def _layer_norm(self, config: Settings, folder: str) -> Step:
        config.take("dimension")
        scale, bias = map(self._tensors(folder), ("norm.weight", "norm.bias"))
        return Step(
            VECTOR, VECTOR, lambda x, _: (x - x.mean()) / np.sqrt(x.var() + 1e-5) * scale + bias
        )

    def _tensors(self, folder: str) -> Callable[[str], Array]:
        name = f"{folder}/model.safetensors"
        if (path := self._files.path(name)) is None:
            raise CompileError(f"{self._files.name} lacks {name}")
        tensors = parameters(path)

        def tensor(key: str) -> Array:
            if key not in tensors:
                raise CompileError(f"{name} of {self._files.name} lacks {key}")
            return tensors[key].astype(np.float32)

        return tensor


def _feature_names(config: Settings) -> tuple[str, str]:
    reads = config.get("module_input_name", str, VECTOR)
    return reads, config.get("module_output_name", str, reads)


def _linear(matrix: Array, x: Array) -> Array:
    # Not `@`: BLAS would start threads of its own, which compete with the lanes.
    return np.asarray(np.einsum("ij,...j->...i", matrix, x))
