"""Runs a decoder that has a key-value cache: from the tokens so far to the logits of the next."""

import contextlib
import math
from collections.abc import AsyncIterator

import anyio
import anyio.lowlevel
import numpy as np

from .. import CompileError, InputError, Module
from .inputs import TokenInputs, is_cache_input
from .tokens import Array, Tokens, TooLong

PROMPT_CHUNK = 128
"""Tokens of a prompt in one call."""
LOGITS_BYTES = 160 << 20
"""Most exports give logits for every token of a call. Those are results, which the device's memory
limit does not cover, so prompts take turns to keep them within this."""
_PROBE_TOKENS = 16


class _Budget:
    """Bytes that tasks hold for a while, in the order in which they ask. One alone always fits."""

    def __init__(self) -> None:
        self._held, self._first_in_line, self._freed = 0, anyio.Lock(), anyio.Event()

    @contextlib.asynccontextmanager
    async def holding(self, size: int) -> AsyncIterator[None]:
        async with self._first_in_line:
            while self._held and self._held + size > LOGITS_BYTES:
                self._freed = anyio.Event()
                await self._freed.wait()
            self._held += size
        try:
            yield
        finally:
            self._held -= size
            self._freed.set()


_budget = anyio.lowlevel.RunVar[_Budget]("timelane.text.logits")


def _loop_budget() -> _Budget:
    if (budget := _budget.get(None)) is None:
        _budget.set(budget := _Budget())
    return budget


def _token_bytes(module: Module) -> int:
    """An open size counts as 1."""
    return sum(
        math.prod(size for size in spec.shape if isinstance(size, int))
        * np.dtype(spec.dtype).itemsize
        for name, spec in module.inputs.items()
        if is_cache_input(name)
    )


class Decoder:
    """`long_rope_switch` is as `ModelConfig` has it."""

    def __init__(
        self, module: Module, name: str, vocabulary_size: int, long_rope_switch: int | None
    ) -> None:
        if "logits" not in module.outputs:
            raise CompileError(f"{name} gives {list(module.outputs)}, and no logits")
        self.module, self.switch = module, long_rope_switch
        self._inputs, self._vocabulary_size = TokenInputs(module, name), vocabulary_size
        # A model that gives only some tokens' logits cannot be judged, and needs no budget.
        gives_one_row = module.outputs["logits"].shape[1:-1] == (1,)
        self._takes_positions = "logit_positions" in module.inputs
        self._gives_few_rows = gives_one_row or self._takes_positions
        self._has_long_angles: bool | None = self._gives_few_rows or None
        self.gives_many_rows = not gives_one_row and "num_logits_to_keep" not in module.inputs
        self.is_reusable = self._is_reusable()
        """Whether its cache can be cut back, and gives the same logits however it was filled."""
        self.token_bytes = _token_bytes(module) if self.is_reusable else 0
        """The least that each token adds to a cache."""

    def _is_reusable(self) -> bool:
        """A file that quantises all the tokens of a call together, say, is not."""
        ids = np.arange(1, 5) * (self._vocabulary_size // 5)

        def last_row(instance: Module, start: int, end: int) -> Array:
            inputs = self._inputs.feed(Tokens(ids[start:end], np.zeros_like(ids[start:end])), start)
            logits: Array = instance(inputs, named=True)["logits"]
            return np.asarray(logits.reshape(-1, logits.shape[-1])[-1])

        with contextlib.closing(self.module.instance()) as whole:
            try:
                expected = last_row(whole, 0, len(ids))
                with contextlib.closing(whole.fork(length=len(ids) - 1)) as cut:
                    return np.array_equal(last_row(cut, len(ids) - 1, len(ids)), expected)
            except InputError:
                return False

    async def extend(self, instance: Module, start: int, ids: Array, rows: slice) -> Array:
        """Add `ids` to an instance that has `start` tokens, and keep only these rows of logits."""
        inputs = self._inputs.feed(Tokens(ids, np.zeros_like(ids)), start)
        if self._takes_positions:
            inputs["logit_positions"], rows = np.arange(len(ids))[rows], slice(None)
        size = 4 * len(ids) * self._vocabulary_size
        is_small = self._gives_few_rows or len(ids) == 1
        async with contextlib.nullcontext() if is_small else _loop_budget().holding(size):
            logits: Array = (await instance.invoke(inputs, named=True))["logits"]
            logits = logits.reshape(-1, logits.shape[-1])
            return logits[rows].copy() if len(logits) > 1 else logits

    async def check_long_angles(self, switch: int) -> None:
        """An export that was traced on a short text has lost the branch that changes the angles.

        If the branch is there, the logits of a text's first tokens depend on its length.
        """
        if self._has_long_angles is None:
            ids, count = np.arange(switch + 1) % self._vocabulary_size, min(switch, _PROBE_TOKENS)
            results = []
            for text in (ids[:count], ids):
                with contextlib.closing(self.module.instance()) as instance:
                    results.append(await self.extend(instance, 0, text, slice(count)))
            short, long = results
            is_same = len(short) > 1 and np.abs(short - long).max() <= 1e-5 * np.abs(short).max()
            self._has_long_angles = not is_same
        if not self._has_long_angles:
            raise TooLong(
                f"this ONNX file is right for only {switch} tokens, because it lacks the model's "
                "LongRoPE angles for longer texts. onnxruntime-genai's builder exports those"
            )
