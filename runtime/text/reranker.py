"""Scores for how well documents answer a query."""

from collections.abc import Iterable, Sequence

from ...errors import CompileError, InputError
from ...scheduler.ir.program import Array
from ..devices import Device
from .files import ModelFiles, Source
from .model import Encoder, Pair
from .pooling import activation
from .tokens import Tokens


class Reranker(Encoder):
    """A cross-encoder, from a folder or a repository on the hub. Blocks, unlike `load`.

    `file` chooses among its ONNX files.
    """

    task = "text-classification"

    def __init__(
        self, source: Source, file: str | None = None, device: Device | None = None
    ) -> None:
        super().__init__(files := ModelFiles(source, file), device)
        self._output, spec = next(iter(self.module.outputs.items()))
        if len(spec.shape) > 2 or any(isinstance(n, int) and n != 1 for n in spec.shape[1:]):
            raise CompileError(
                f"a reranker gives one score for each text, but {files.name} gives "
                f"{self._output} of shape {spec.shape}"
            )
        config = files.settings("config.json")
        self._activate = activation(
            files.settings("config_sentence_transformers.json").get("activation_fn")
            or (config.get("sentence_transformers") or {}).get("activation_fn")
            or config.get("sbert_ce_default_activation_function")
            or "Sigmoid"
        )

    async def score(self, query: str, documents: Iterable[str], *, truncate: bool = True) -> Array:
        """A float32 for each document. Higher is more relevant.

        A pair of over `max_length` tokens is cut, or without `truncate` is an `InputError`.
        """
        return await self.score_tokens(await self.tokenize(query, documents, truncate))

    async def tokenize(self, query: str, documents: Iterable[str], truncate: bool) -> list[Tokens]:
        if isinstance(documents, str) or not isinstance(documents, Iterable):
            raise InputError(f"expected a list of documents, but got {type(documents).__name__}")
        documents = list(documents)
        for text in (query, *documents):
            if not isinstance(text, str):
                raise InputError(f"a query or a document is a str, but got {type(text).__name__}")
        return await self._tokenize([Pair(query, document) for document in documents], truncate)

    async def score_tokens(self, pairs: Sequence[Tokens]) -> Array:
        return (await self._run(pairs, self._output, self._activate)).reshape(len(pairs))
