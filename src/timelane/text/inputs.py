"""From tokens to the inputs that exporters give a text model."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .. import CompileError, Module
from .tokens import Array, Tokens

_INPUTS: dict[str, Callable[[Tokens, int], Any]] = {
    "input_ids": lambda tokens, start: tokens.ids[None],
    "token_type_ids": lambda tokens, start: tokens.type_ids[None],
    "attention_mask": lambda tokens, start: np.ones((1, start + len(tokens.ids)), np.int64),
    "position_ids": lambda tokens, start: np.arange(start, start + len(tokens.ids))[None],
    "cache_position": lambda tokens, start: np.arange(start, start + len(tokens.ids)),
    "num_logits_to_keep": lambda tokens, start: 1,
    "logit_positions": lambda tokens, start: [len(tokens.ids) - 1],
}


def is_cache_input(name: str) -> bool:
    return name.startswith("past") or name == "use_cache_branch"


class TokenInputs:
    """All of a module's inputs but its cache. A model that needs others is refused.

    `padding_position` is as `ModelConfig` has it.
    """

    def __init__(self, module: Module, model: str, padding_position: int | None = None) -> None:
        names = [name for name in module.inputs if not is_cache_input(name)]
        if "input_ids" not in names or not set(names) <= set(_INPUTS):
            raise CompileError(
                f"{model} takes {names}, but a text model takes input_ids "
                f"and any of {[*_INPUTS][1:]}"
            )
        self._dtypes = {name: module.inputs[name].dtype for name in names}
        self._padding = padding_position if "position_ids" in names else None

    def feed(self, tokens: Tokens, start: int = 0) -> dict[str, Array]:
        """The inputs for one text, of which `start` earlier tokens are in the model's cache."""
        values = {name: _INPUTS[name](tokens, start) for name in self._dtypes}
        if self._padding is not None:
            counts = tokens.ids != self._padding  # The padding token's id is also its position.
            values["position_ids"] = (counts * counts.cumsum() + self._padding)[None]
        return {name: np.asarray(values[name], dtype) for name, dtype in self._dtypes.items()}
