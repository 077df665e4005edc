"""Converts string labels and maps to and from tensors, and supplies random keys."""

import copy
import random
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...errors import CompileError, InputError
from ...frontends.capture.spec import Spec
from ...scheduler.ir.program import Array

_SYSTEM = random.SystemRandom()


class Labels:
    """A program holds each string as its place in a vocabulary, and a list of dicts as a matrix."""

    def __init__(self, attrs: Mapping[str, Any]) -> None:
        """`attrs` are those of a public function."""
        words = attrs.get("vocabulary", ())
        self._codes = {word: code for code, word in enumerate(words)}
        self._words = np.array([*words, ""], object)
        self._maps = {name: tuple(keys) for name, keys in attrs.get("maps", ())}
        self.inputs = frozenset(attrs.get("text_inputs", ()))
        self.outputs = frozenset((*attrs.get("text_outputs", ()), *self._maps))

    def describe(self, name: str, spec: Spec, is_input: bool) -> Spec:
        """`spec` as the caller sees it."""
        if name not in (self.inputs if is_input else self.outputs):
            return spec
        seen = copy.copy(spec)
        shape = spec.shape[:1] if name in self._maps and not is_input else spec.shape
        vars(seen).update(shape=shape, dtype=np.dtype(object))
        return seen

    def encode(self, name: str, item: Any) -> Array:
        strings = as_strings(name, item)
        codes = [self._codes.get(word, -1) for word in strings.flat]
        return np.array(codes, np.int64).reshape(strings.shape)

    def decode(self, name: str, array: Any) -> Any:
        if name not in self.outputs:
            return array
        if not isinstance(array, np.ndarray):
            raise CompileError(
                f"the output {name!r} holds strings or dicts, which a traced function cannot: "
                "load its module with `outputs=` that leave it out"
            )
        if (keys := self._maps.get(name)) is not None:
            return [dict(zip(keys, row.tolist(), strict=True)) for row in array]
        return self._words.take(array.reshape(-1), mode="clip").reshape(array.shape)


def as_strings(name: str, item: Any) -> Array:
    strings = np.asarray(item, object)
    for word in strings.flat:
        if not isinstance(word, str):
            raise InputError(f"input {name!r} must hold strings, but holds {type(word).__name__}")
    return strings


class Keys:
    """The keys that the calls of a function draw their random numbers with."""

    def __init__(self, seed: int | None) -> None:
        self._stream = None if seed is None else np.random.PCG64(seed)

    def draw(self) -> np.uint64:
        """Without a seed it asks the system each time, so that forked processes differ."""
        return np.uint64(
            _SYSTEM.getrandbits(64) if self._stream is None else self._stream.random_raw()
        )
