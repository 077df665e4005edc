"""Texts to vectors."""

import warnings
from collections.abc import Iterable, Sequence

import numpy as np

from ...errors import CompileError, InputError
from ...scheduler.ir.program import Array
from ..devices import Device
from .files import ModelFiles, Source
from .model import Encoder
from .pooling import POOLINGS, read_steps
from .tokens import Tokens

POOLED = "sentence_embedding"
"""An output that has been through all of the model's sentence-transformers modules."""
PER_TOKEN = ("last_hidden_state", "token_embeddings")


class Embedder(Encoder):
    """An embedding model, from a folder or a repository on the hub. Blocks, unlike `load`.

    `file` chooses among its ONNX files. `pooling`, such as "cls", is for a model whose files do not
    say how it pools.
    """

    task = "feature-extraction"

    def __init__(
        self,
        source: Source,
        file: str | None = None,
        device: Device | None = None,
        *,
        pooling: str | None = None,
    ) -> None:
        if pooling not in (None, *POOLINGS):
            raise InputError(f"pooling= is one of {list(POOLINGS)}, but got {pooling!r}")
        super().__init__(files := ModelFiles(source, file), device)
        recipe = _with_recipe(files)
        config = recipe.settings("sentence_bert_config.json")
        self.max_length = min(self.max_length, config.get("max_seq_length") or self.max_length)
        self._lower_case = config.get("do_lower_case", False)
        self._prompt = _default_prompt(recipe)

        outputs = self.module.outputs
        is_pooled = POOLED in outputs and pooling is None
        self._output = POOLED if is_pooled else _per_token_output(self, files)
        self._steps = [] if is_pooled else read_steps(recipe, pooling)
        # A file may leave the width open, so one call finds it out.
        probe = self.module(self._inputs_of(Tokens(*np.zeros((2, 1), np.int64))), named=True)
        self.dimensions = len(self._finish(probe[self._output][0].astype(np.float32)))

    async def embed(self, texts: Iterable[str | Sequence[int]], *, truncate: bool = True) -> Array:
        """A float32 row for each text, which is a str or a list of this model's token ids.

        One of over `max_length` tokens is cut, or without `truncate` is an `InputError`.
        """
        return await self.embed_tokens(await self.tokenize(texts, truncate))

    async def tokenize(self, texts: Iterable[str | Sequence[int]], truncate: bool) -> list[Tokens]:
        if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
            raise InputError(f"expected a list of texts, but got {type(texts).__name__}")
        prepared = [self._prepare(text) if isinstance(text, str) else text for text in texts]
        return await self._tokenize(prepared, truncate)

    async def embed_tokens(self, texts: Sequence[Tokens]) -> Array:
        return (await self._run(texts, self._output, self._finish)).reshape(-1, self.dimensions)

    def _prepare(self, text: str) -> str:
        text = (self._prompt + text).strip()
        return text.lower() if self._lower_case else text

    def _finish(self, output: Array) -> Array:
        for step in self._steps:
            output = step(output)
        return output


def _with_recipe(files: ModelFiles) -> ModelFiles:
    """ONNX copies on the hub often lack sentence-transformers' files, which the original has."""
    if files.path("modules.json") or files.path("1_Pooling/config.json"):
        return files
    try:
        original = files.original()
        return original if original and original.path("modules.json") else files
    except CompileError as error:
        warnings.warn(
            f"{files.name} does not say how it pools, so the default is used: {error}", stacklevel=3
        )
        return files


def _default_prompt(files: ModelFiles) -> str:
    config = files.settings("config_sentence_transformers.json")
    prompt = str((config.get("prompts") or {}).get(config.get("default_prompt_name")) or "")
    if prompt and not files.settings("1_Pooling/config.json").get("include_prompt", True):
        raise CompileError(f"{files.name} pools without its prompt, which is not supported")
    return prompt


def _per_token_output(model: Encoder, files: ModelFiles) -> str:
    outputs = model.module.outputs
    found = [name for name in PER_TOKEN if name in outputs] or [
        name for name, spec in outputs.items() if len(spec.shape) == 3 and name != "logits"
    ]
    if not found:
        raise CompileError(
            f"{files.name} gives {list(outputs)[:3]}, and no vector for each token. "
            f"Export it with --task {model.task}"
        )
    return found[0]
