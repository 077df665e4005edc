"""Scores for how well documents answer a query."""

from collections.abc import Iterable, Sequence

import numpy as np

from .. import CompileError, Device, InputError
from ..models.checkpoint import Width
from ..models.files import ModelFiles, Source
from .classifier import Scorer
from .config import ModelConfig
from .model import Precision
from .pooling import SCORES, TOKENS, Steps, activation, sigmoid
from .reading import TextReader
from .recipe import Recipe
from .tokens import Array, Tokens, Truncate


class SeveralScores(CompileError):
    """The model is a classifier."""


class Reranker(Scorer):
    """A cross-encoder, from a folder or a repository on the hub. Blocks, unlike `load`.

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
        config, recipe = ModelConfig(files), Recipe(files, "CrossEncoder")
        has_head = not recipe.modules or recipe.task == "sequence-classification"
        super().__init__(
            files, "text-classification" if has_head else "feature-extraction", precision, weights
        )
        self._reader = TextReader(files, config, recipe, ["query", "document"], self._is_export)
        self.max_length = self._reader.max_length
        self._steps = Steps(files, recipe.modules, SCORES if has_head else TOKENS, SCORES)
        self._unpooled = (
            0 if self._steps.pools_prompt else self._reader.prompt_length(recipe.prompt)
        )
        self._activate = activation(
            recipe.activation
            or config.settings.section("sentence_transformers").get("activation_fn", str)
            or config.settings.get("sbert_ce_default_activation_function", str, "torch.nn.Sigmoid"),
            files.name,
        )

        self._compile_encoder(files, config, device)
        outputs = self.module.outputs
        if has_head:
            self._output = "logits" if "logits" in outputs else next(iter(outputs))
        else:
            self._output = self._per_token_output(files)
        if (sample := self._sample_result(files)).shape not in ((), (1,)):
            raise SeveralScores(
                f"a reranker gives one score for each text, but {files.name} gives {sample.size}, "
                f"from {self._output} of shape {outputs[self._output].shape}. "
                "Load it as a Classifier"
            )
        self._read_labels(config, 1)

    async def score(self, query: str, documents: Iterable[str], *, truncate: bool = False) -> Array:
        """A float32 for each document. Higher is more relevant.

        A pair of over `max_length` tokens is an `InputError`, or with `truncate` is cut.
        """
        return await self.score_tokens(await self.tokenize(query, documents, truncate))

    async def relevance(
        self, query: str, documents: Iterable[str], *, truncate: bool = False
    ) -> Array:
        """Like `score`, and in its order, but from 0 to 1."""
        return await self.relevance_tokens(await self.tokenize(query, documents, truncate))

    async def tokenize(
        self, query: str, documents: Iterable[str], truncate: Truncate, most: int | None = None
    ) -> list[Tokens]:
        """Each document is first cut to `most` tokens."""
        if isinstance(documents, str) or not isinstance(documents, Iterable):
            raise InputError(f"expected a list of documents, but got {type(documents).__name__}")
        documents = list(documents)
        for text in (query, *documents):
            if not isinstance(text, str):
                raise InputError(f"a query or a document is a str, but got {type(text).__name__}")
        return await self._reader.read_pairs(query, documents, truncate, self._unpooled, most)

    async def score_tokens(self, pairs: Sequence[Tokens]) -> Array:
        return self._activate((await self.logits(pairs))[:, 0])

    async def relevance_tokens(self, pairs: Sequence[Tokens]) -> Array:
        # In float32, the sigmoid of any score over 17 is 1.
        scores = (await self.score_tokens(pairs)).astype(np.float64)
        return scores if self._activate is sigmoid else sigmoid(scores)
