"""Texts to the probabilities of labels."""

from collections.abc import Iterable, Sequence

import numpy as np

from .. import CompileError, Device, InputError
from ..models.checkpoint import Width
from ..models.files import ModelFiles, Source
from .config import ModelConfig
from .model import Encoder, Precision
from .pooling import SCORES, Steps, sigmoid
from .reading import TextReader
from .recipe import Recipe
from .tokens import Array, Tokens, Truncate

TextOrPair = str | Sequence[str]

_FUNCTIONS = {"multi_label_classification": "sigmoid", "regression": "none"}
"""From logits to scores, by `problem_type`."""


class Scorer(Encoder):
    """A model with a score for each of its `labels`: a classifier or a reranker."""

    labels: list[str]
    _reader: TextReader

    def _read_labels(self, config: ModelConfig, count: int) -> None:
        settings = config.settings
        named = settings.get("id2label", dict) or {str(n): f"LABEL_{n}" for n in range(count)}
        self.labels = [str(named[str(n)]) for n in range(count) if str(n) in named]
        if count > 1 and not count == len(named) == len(set(self.labels)):
            raise settings.refusal("id2label", f"must give {count} different labels, from 0 up")
        self.labels = self.labels or ["LABEL_0"]
        usual = "softmax" if count > 1 else "sigmoid"
        self._function = _FUNCTIONS.get(settings.get("problem_type", str, ""), usual)

    async def tokenize_each(self, texts: Iterable[TextOrPair], truncate: Truncate) -> list[Tokens]:
        if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
            raise InputError(f"expected a list of texts, but got {type(texts).__name__}")
        self.check_texts(texts := list(texts))
        return await self._reader.read_texts_or_pairs(texts, truncate)

    @staticmethod
    def check_texts(texts: Sequence[object]) -> None:
        for index, text in enumerate(texts):
            parts = text if isinstance(text, list | tuple) else [text]
            if not (len(parts) in (1, 2) and all(isinstance(each, str) for each in parts)):
                raise InputError(f"text {index} is neither a str nor a pair of them")

    async def logits(self, texts: Sequence[Tokens]) -> Array:
        return (await self._run(texts, self._steps)).reshape(len(texts), len(self.labels))

    async def probabilities(self, texts: Sequence[Tokens], function: str | None = None) -> Array:
        """As transformers' pipeline has them. `function` is "sigmoid", "softmax" or "none"."""
        logits = (await self.logits(texts)).astype(np.float64)
        if (function := function or self._function) == "none":
            return logits
        if function == "sigmoid":
            return sigmoid(logits)
        exponentials = np.exp(logits - logits.max(1, keepdims=True))
        return np.asarray(exponentials / exponentials.sum(1, keepdims=True))


class Classifier(Scorer):
    """A sequence classifier, from a folder or a repository on the hub. Blocks, unlike `load`.

    `file` chooses among its ONNX and safetensors files, and `weights` quantises the latter.
    """

    def __init__(
        self,
        source: Source,
        file: str | None = None,
        device: Device | None = None,
        *,
        precision: Precision = "highest",
        weights: Width | None = None,
    ) -> None:
        files = ModelFiles(source, file)
        config = ModelConfig(files)
        if config.architecture and not config.architecture.endswith("ForSequenceClassification"):
            raise CompileError(f"{files.name} is a {config.architecture}, which does not classify")
        super().__init__(files, "text-classification", precision, weights)
        self._reader = TextReader(files, config, Recipe(files, None), ["text"], self._is_export)
        self.max_length = self._reader.max_length
        self._steps = Steps(files, [], SCORES, SCORES)
        self._compile_encoder(files, config, device)
        outputs = self.module.outputs
        self._output = "logits" if "logits" in outputs else next(iter(outputs))
        if len(outputs[self._output].shape) > 2:
            raise CompileError(f"{files.name} gives scores for each token, and not for each text")
        self._read_labels(config, self._sample_result(files).size)

    async def classify(
        self, texts: Iterable[TextOrPair], *, truncate: bool = False
    ) -> list[dict[str, float]]:
        """For each text, or pair of texts, the probability of each label.

        One of over `max_length` tokens is an `InputError`, or with `truncate` is cut.
        """
        rows = await self.probabilities(await self.tokenize_each(texts, truncate))
        return [dict(zip(self.labels, row, strict=True)) for row in rows.tolist()]
