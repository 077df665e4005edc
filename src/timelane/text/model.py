"""What all text models share, and what those share that read a whole text in one call."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, Self

import numpy as np

from .. import CompileError, Device, Module, compile, models
from ..models.checkpoint import ENDINGS, Width
from ..models.files import ModelFiles, Source
from ..models.tasks import Task
from .config import ModelConfig
from .exports import choose_file
from .inputs import TokenInputs, is_cache_input
from .pooling import Steps
from .scheduler import evicting
from .tasks import ARITHMETIC, concurrently, load_on_thread
from .tokens import Array, Tokens

Precision = Literal["highest", "high", "medium", "low"]

CALLS_AT_ONCE = 64
"""For one list of texts. That fills the batches, and a long list takes no more memory."""
OPERATIONS_ON_LOOP = 2**18
"""Pooling does this many in about the time that it takes to hand them to a thread."""
EXPORTED_AS = {"text-generation": "text-generation-with-past"}
"""optimum's names for tasks, where they differ."""
PER_TOKEN = ("last_hidden_state", "token_embeddings")


class TextModel:
    """A module and its tokenizer. It is tied to no event loop, and is safe from any thread."""

    module: Module
    max_length: int

    def __init__(
        self, files: ModelFiles, task: Task, precision: Precision, weights: Width | None
    ) -> None:
        self._task, self._precision, self._weights = task, precision, weights
        chosen = choose_file(files, EXPORTED_AS.get(task, task), weights is not None)
        self._model_file, self._is_export = files.source(chosen), not chosen.endswith(ENDINGS)

    def _compile(self, files: ModelFiles, device: Device | None) -> None:
        options: dict[str, Any] = {"device": device, "precision": self._precision}
        if self._is_export:
            carries = self._task == "text-generation"
            self.module = compile(self._model_file, carry="auto" if carries else None, **options)
        else:
            options |= {"weights": self._weights, "logit_positions": True}
            self.module = models.compile(files, self._task, **options)

    @classmethod
    async def load(
        cls, source: Source, file: str | None = None, device: Device | None = None, **options: Any
    ) -> Self:
        """Make one on another thread, so that the event loop goes on.

        Cancelling it returns at once, and the work stops at the end of the step that it is in.
        """
        make: Callable[..., Self] = cls
        return await load_on_thread(partial(make, source, file, device, **options))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._model_file}>"


class Encoder(TextModel):
    """Each text is a call of its own, so none is padded, and calls that are ready batch."""

    _output: str
    _steps: Steps
    """What is done to that output."""

    def _compile_encoder(
        self, files: ModelFiles, config: ModelConfig, device: Device | None
    ) -> None:
        self._compile(files, device)
        self._inputs = TokenInputs(self.module, files.name, config.padding_position)
        # An embedding model that is built on a decoder may be exported with inputs for a cache.
        self._empty_cache = {
            name: np.zeros([1, *(n if isinstance(n, int) else 0 for n in s.shape[1:])], s.dtype)
            for name, s in self.module.inputs.items()
            if is_cache_input(name)
        }

    def _per_token_output(self, files: ModelFiles) -> str:
        outputs = self.module.outputs
        found = [name for name in PER_TOKEN if name in outputs] or [
            name for name, spec in outputs.items() if len(spec.shape) == 3 and name != "logits"
        ]
        if not found:
            raise CompileError(
                f"{files.name} gives {list(outputs)[:3]}, and no vector for each token. "
                "Export it with --task feature-extraction"
            )
        return found[0]

    def _sample_result(self, files: ModelFiles) -> Array:
        """A file may leave sizes open, so one call finds them out."""
        token = np.zeros(1, np.int64)
        outputs = self.module(
            self._inputs.feed(Tokens(token, token)) | self._empty_cache, named=True
        )
        try:
            return self._steps(outputs[self._output][0], 0)
        except ValueError as error:
            raise CompileError(
                f"the modules of {files.name} do not fit together: {error}"
            ) from None

    async def _run(self, texts: Sequence[Tokens], steps: Steps) -> Array:
        """A float32 row for each text."""

        async def call(tokens: Tokens) -> Array:
            inputs = self._inputs.feed(tokens) | self._empty_cache
            invoke = partial(self.module.invoke, inputs, named=True)
            output = (await evicting(self.module.device, invoke))[self._output][0]
            return await ARITHMETIC.run(
                partial(steps, output, tokens.prompt_length),
                is_slow=steps.operations(output) > OPERATIONS_ON_LOOP,
            )

        return np.array(await concurrently(call, texts, CALLS_AT_ONCE), np.float32)
