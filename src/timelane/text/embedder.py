"""Texts to vectors."""

from collections.abc import Iterable, Sequence

import numpy as np

from .. import CompileError, Device, InputError
from ..models.checkpoint import Width, find_checkpoint
from ..models.files import ModelFiles, Source
from .config import ModelConfig
from .model import Encoder, Precision
from .pooling import POOLINGS, TOKENS, VECTOR, Steps, normalize
from .reading import Text, TextReader
from .recipe import Listed, Recipe, with_modules
from .tokens import Array, Tokens, Truncate


class Embedder(Encoder):
    """An embedding model, from a folder or a repository on the hub. Blocks, unlike `load`.

    `file` chooses among its ONNX and safetensors files, and `weights` quantises the latter.
    `pooling`, such as "cls", is for a model whose files do not say how it pools.
    """

    def __init__(
        self,
        source: Source,
        file: str | None = None,
        device: Device | None = None,
        *,
        pooling: str | None = None,
        precision: Precision = "highest",
        weights: Width | None = None,
    ) -> None:
        if pooling not in (None, *POOLINGS):
            raise InputError(f"pooling= is one of {list(POOLINGS)}, but got {pooling!r}")
        files = ModelFiles(source, file)
        config = ModelConfig(files)
        has_modules = files.find("modules.json") or files.find("1_Pooling/config.json")
        if config.architecture.endswith("ForMaskedLM") and not (has_modules or pooling or file):
            files.file = find_checkpoint(files)  # An export of this would give only logits.
        super().__init__(files, "feature-extraction", precision, weights)
        recipe = Recipe(with_modules(files), "SentenceTransformer")
        self._reader = reader = TextReader(files, config, recipe, ["user"], self._is_export)
        self.max_length = reader.max_length
        self._compile_encoder(files, config, device)

        # That output has been through all of the modules, but knows nothing of a prompt.
        self._unnormalized: Steps | None = None
        if VECTOR in self.module.outputs and pooling is None and not _leaves_out_prompt(recipe):
            self._output, self._steps = VECTOR, Steps(files, [], VECTOR, VECTOR)
            self._is_unit = bool(abs(np.linalg.norm(self._sample_result(files)) - 1) < 1e-3)
        else:
            self._output, modules = self._per_token_output(files), recipe.modules
            if not (self._is_export or has_modules or recipe.has_modules or pooling):
                modules, pooling = [Listed("Pooling", "")], _usual_pooling(config)
            elif not recipe.has_modules:
                modules = _usual_modules(files, pooling)
            self._steps = Steps(recipe.files, modules, TOKENS, VECTOR, pooling)
            self._is_unit = modules[-1].kind == "Normalize"
            if self._is_unit:
                self._unnormalized = Steps(recipe.files, modules[:-1], TOKENS, VECTOR, pooling)
        self._prompts = {
            name: (prompt, 0 if self._steps.pools_prompt else reader.prompt_length(prompt))
            for name, prompt in [(None, recipe.prompt), *recipe.prompts.items()]
        }
        self._width = len(self._sample_result(files))
        self.dimensions = min(self._width, recipe.dimensions or self._width)

    @property
    def pooling(self) -> list[str]:
        """How it pools its tokens. It is empty if that is built into an ONNX file."""
        return self._steps.poolings

    async def embed(
        self,
        texts: Iterable[Text],
        *,
        truncate: bool = False,
        prompt_name: str | None = None,
        dimensions: int | None = None,
    ) -> Array:
        """A float32 row for each text, which is a str or a list of this model's token ids.

        One of over `max_length` tokens is an `InputError`, or with `truncate` is cut. `prompt_name`
        picks one of the model's prompts. `dimensions` keeps so many of each row's first elements,
        at unit length if the whole row has that.
        """
        self.check_dimensions(dimensions)
        return await self.embed_tokens(
            await self.tokenize(texts, truncate, prompt_name), dimensions
        )

    def check_dimensions(self, dimensions: object) -> None:
        is_whole = type(dimensions) is int or isinstance(dimensions, np.integer)
        if dimensions is not None and not (
            is_whole and dimensions in range(1, self.dimensions + 1)
        ):
            raise InputError(f"dimensions is from 1 to {self.dimensions}, but got {dimensions!r}")

    async def tokenize(
        self, texts: Iterable[Text], truncate: Truncate, prompt_name: str | None = None
    ) -> list[Tokens]:
        if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
            raise InputError(f"expected a list of texts, but got {type(texts).__name__}")
        if not isinstance(prompt_name, str | None) or prompt_name not in self._prompts:
            names = list(self._prompts)[1:]
            raise InputError(f"prompt_name is one of {names}, but got {prompt_name!r:.100}")
        texts = list(texts)
        if prompt_name is not None and not all(isinstance(text, str) for text in texts):
            raise InputError("prompt_name goes with texts, and not with token ids")
        return await self._reader.read(texts, truncate, *self._prompts[prompt_name])

    async def embed_tokens(
        self, texts: Sequence[Tokens], dimensions: int | None = None, unit: bool | None = None
    ) -> Array:
        """`unit` says whether to give the rows unit length, in place of what the model says."""
        steps = self._steps
        if unit is False and self._is_unit:
            if self._unnormalized is None:
                raise InputError("this ONNX file gives only vectors that are normalised")
            steps = self._unnormalized
        count = dimensions or self.dimensions
        vectors = (await self._run(texts, steps)).reshape(-1, self._width)[:, :count]
        if unit is None:
            unit = self._is_unit and count < self.dimensions
        is_done = self._is_unit and count == self._width
        return normalize(vectors) if unit and not is_done else np.ascontiguousarray(vectors)


def _usual_pooling(config: ModelConfig) -> str:
    """What sentence-transformers does with a checkpoint that is not one of its own."""
    is_causal = config.settings.get("is_causal", bool, True)
    return "lasttoken" if config.architecture.endswith("ForCausalLM") and is_causal else "mean"


def _leaves_out_prompt(recipe: Recipe) -> bool:
    folders = (module.folder for module in recipe.modules if module.kind == "Pooling")
    configs = (recipe.files.settings(f"{folder}/config.json") for folder in folders)
    has_prompts = any(recipe.prompts.values())
    return has_prompts and not all(c.get("include_prompt", bool, True) for c in configs)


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
