"""Texts to vectors."""

from collections.abc import Iterable, Sequence

import numpy as np

from .. import CompileError, Device, InputError
from .config import ModelConfig
from .files import ModelFiles, Source
from .model import Encoder
from .pooling import POOLINGS, TOKENS, VECTOR, Steps
from .reading import Text, TextReader
from .recipe import Listed, Recipe, with_modules
from .tokens import Array, Tokens


class Embedder(Encoder):
    """An embedding model, from a folder or a repository on the hub. Blocks, unlike `load`.

    `file` chooses among its ONNX files. `pooling`, such as "cls", is for a model whose files do not
    say how it pools.
    """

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
        super().__init__(files := ModelFiles(source, file), "feature-extraction")
        config, recipe = ModelConfig(files), Recipe(with_modules(files), "SentenceTransformer")
        self._reader = TextReader(files, config, recipe, ["user"])
        self.max_length = self._reader.max_length
        self._compile(files, config, device)

        # That output has been through all of the modules, but knows nothing of a prompt.
        if VECTOR in self.module.outputs and pooling is None and not _leaves_out_prompt(recipe):
            self._output, self._steps = VECTOR, Steps(files, [], VECTOR, VECTOR)
        else:
            self._output = self._per_token_output(files)
            modules = recipe.modules if recipe.has_modules else _usual_modules(files, pooling)
            self._steps = Steps(recipe.files, modules, TOKENS, VECTOR, pooling)
        self._unpooled = 0 if self._steps.pools_prompt else self._reader.prompt_length()
        self._width = len(self._sample_result(files))
        self.dimensions = min(self._width, recipe.dimensions or self._width)

    async def embed(self, texts: Iterable[Text], *, truncate: bool = False) -> Array:
        """A float32 row for each text, which is a str or a list of this model's token ids.

        One of over `max_length` tokens is an `InputError`, or with `truncate` is cut.
        """
        return await self.embed_tokens(await self.tokenize(texts, truncate))

    async def tokenize(self, texts: Iterable[Text], truncate: bool) -> list[Tokens]:
        if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
            raise InputError(f"expected a list of texts, but got {type(texts).__name__}")
        return await self._reader.read(list(texts), truncate, self._unpooled)

    async def embed_tokens(self, texts: Sequence[Tokens]) -> Array:
        vectors = (await self._run(texts)).reshape(-1, self._width)
        return np.ascontiguousarray(vectors[:, : self.dimensions])


def _leaves_out_prompt(recipe: Recipe) -> bool:
    folders = (module.folder for module in recipe.modules if module.kind == "Pooling")
    configs = (recipe.files.settings(f"{folder}/config.json") for folder in folders)
    return bool(recipe.prompt) and not all(c.get("include_prompt", bool, True) for c in configs)


def _usual_modules(files: ModelFiles, pooling: str | None) -> list[Listed]:
    """For a model with no modules.json."""
    if files.find("2_Dense/config.json"):
        raise CompileError(f"{files.name} has a Dense module, but lacks modules.json")
    if pooling is None and not files.find("1_Pooling/config.json"):
        raise CompileError(
            f"{files.name} does not say how it pools: it has no modules.json. Copy that file, and "
            "the folders and sentence-transformers' other files beside it, from the original "
            f"model. Or pass pooling= to Embedder, as one of {list(POOLINGS)}"
        )
    return [Listed("Pooling", "1_Pooling"), Listed("Normalize", "")]
