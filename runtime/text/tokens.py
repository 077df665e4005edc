"""From text to token ids, and from those to a model's inputs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import anyio.to_thread
import numpy as np
from tokenizers import CompiledTokenizer, Encoding, Tokenizer, Truncation

from ...errors import CompileError, InputError
from ...frontends.capture.spec import Spec
from ...frontends.carry import PAST_FLAG
from ...scheduler.ir.program import Array, DType
from .files import ModelFiles

T = TypeVar("T")

MAX_CHARACTERS_ON_LOOP = 2000
"""Tokenising fewer takes less time than handing them to a thread."""
DEFAULT_LENGTH = 512
_NO_LENGTH = 10**9
"""transformers writes a larger number than this for a length that it does not know."""
_POSITIONS_AFTER_PADDING = ("roberta", "xlm-roberta", "camembert", "mpnet")
"""These number their positions from 2, so they take two tokens fewer than they have positions."""


class TooLong(InputError):
    """A text has more tokens than the model takes."""


class Tokens(NamedTuple):
    ids: Array
    type_ids: Array


def load_tokenizer(files: ModelFiles) -> CompiledTokenizer:
    if (text := files.text("tokenizer.json")) is None:
        raise CompileError(f"{files.name} has no tokenizer.json")
    try:
        return Tokenizer.from_str(text).compile()
    except ValueError as error:
        raise CompileError(f"cannot read tokenizer.json of {files.name}: {error}") from error


def model_length(files: ModelFiles) -> int:
    """The most tokens that the model takes: the lowest of the limits in its files."""
    config = files.settings("config.json")
    positions = config.get("max_position_embeddings", config.get("n_positions"))
    if isinstance(positions, int) and config.get("model_type") in _POSITIONS_AFTER_PADDING:
        positions -= 2
    limits = (
        positions,
        files.settings("tokenizer_config.json").get("model_max_length"),
        files.settings("genai_config.json").get("model", {}).get("context_length"),
    )
    known = (int(n) for n in limits if isinstance(n, int | float) and 0 < n < _NO_LENGTH)
    return min(known, default=DEFAULT_LENGTH)


def encode(
    tokenizer: CompiledTokenizer,
    text: str | tuple[str, str],
    cut: Truncation,
    add_special_tokens: bool = True,
) -> Encoding:
    """With no padding, whatever tokenizer.json says."""
    try:
        return tokenizer.encode(
            text, add_special_tokens=add_special_tokens, padding=None, truncation=cut
        )
    except TypeError:  # How the library says that a string is not valid Unicode.
        raise InputError("a text holds half of a surrogate pair, which is no character") from None
    except ValueError as error:
        raise InputError(f"a text cannot be tokenised: {error}") from None


def checked_ids(ids: object, vocabulary_size: int) -> Array:
    if isinstance(ids, np.ndarray):
        ids = ids.tolist()
    if not isinstance(ids, Sequence) or isinstance(ids, bytes):
        raise InputError(f"a text is a str or a list of token ids, but got {type(ids).__name__}")
    for each in ids:
        is_integer = isinstance(each, int | np.integer) and not isinstance(each, bool)
        if not (is_integer and 0 <= each < vocabulary_size):
            raise InputError(
                f"this model's token ids are from 0 to {vocabulary_size - 1}, but got {each!r:.40}"
            )
    return np.array(ids, np.int64)


async def off_loop_if_long(characters: int, work: Callable[[], T]) -> T:
    if characters <= MAX_CHARACTERS_ON_LOOP:
        return work()
    return await anyio.to_thread.run_sync(work)


_INPUTS: dict[str, Callable[[Tokens, int], Any]] = {
    "input_ids": lambda tokens, start: tokens.ids[None],
    "token_type_ids": lambda tokens, start: tokens.type_ids[None],
    "attention_mask": lambda tokens, start: np.ones((1, start + len(tokens.ids)), np.int64),
    "position_ids": lambda tokens, start: np.arange(start, start + len(tokens.ids))[None],
    "cache_position": lambda tokens, start: np.arange(start, start + len(tokens.ids)),
    "num_logits_to_keep": lambda tokens, start: 1,
}


def is_cache_input(name: str) -> bool:
    return name.startswith("past") or name == PAST_FLAG


def token_inputs(inputs: Mapping[str, Spec], model: str) -> dict[str, DType]:
    """The inputs that `feed` makes. A model that needs others is refused."""
    names = [name for name in inputs if not is_cache_input(name)]
    if "input_ids" not in names or not set(names) <= set(_INPUTS):
        raise CompileError(
            f"{model} takes {names}, but a text model takes input_ids and any of {[*_INPUTS][1:]}"
        )
    return {name: inputs[name].dtype for name in names}


def feed(inputs: Mapping[str, DType], tokens: Tokens, start: int = 0) -> dict[str, Array]:
    """The inputs for one text, of which `start` earlier tokens are in the model's cache."""
    return {name: np.asarray(_INPUTS[name](tokens, start), dtype) for name, dtype in inputs.items()}
