"""Tensors that remember more than their elements, for the nodes that read them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...scheduler.ir.program import Array
from ..capture.tracer import Tracer

MOVERS = frozenset(
    (
        *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile"),
        *("Concat", "Split", "Slice", "Gather", "GatherElements", "GatherND", "Compress"),
        *("Shape", "Size", "ai.onnx.ml.ArrayFeatureExtractor"),
    )
)
"""Operators that only move elements about, whatever those mean."""


class Rounded(Tracer):
    """A float16 tensor, with the float32 one that it is rounded from.

    The next node computes on the float32 one, so rounding happens only where a tensor is stored.
    """

    __slots__ = ("by_cast", "wide")

    def __init__(self, wide: Any, by_cast: bool = False) -> None:
        super().__init__(wide.astype(np.float16).value)
        self.wide = wide if isinstance(wide, Dequantized) else Tracer(wide.astype(np.float32).value)
        self.by_cast = by_cast
        """Whether the model asked for the rounding, so that casting back must not undo it."""


@dataclass(frozen=True)
class Levels:
    """Integers that stand for `(levels - zero) * scale`, with a scale for each place on `axis`."""

    levels: Any
    scale: Any
    zero: Any
    axis: int | None = None
    """None if the whole tensor has one scale."""
    block: int = 0
    """If not 0, there is a scale for each run of this many elements along `axis`."""


class Dequantized(Tracer):
    """A float tensor, with the bytes that it came from. A product can multiply those instead."""

    __slots__ = ("source",)

    def __init__(self, real: Any, source: Levels) -> None:
        super().__init__(real.value)
        self.source = source


class Text(Tracer):
    """A tensor of strings, each as its number in the model's vocabulary."""

    __slots__ = ("foreign",)

    def __init__(self, codes: Any, foreign: bool = False) -> None:
        super().__init__(codes.value)
        self.foreign = foreign
        """Whether it comes from an input, where any string that the model lacks is -1."""


class Vocabulary(dict[str, int]):
    """Numbers the strings that a model mentions."""

    def encode(self, strings: Iterable[str]) -> Array:
        return np.array([self.setdefault(each, len(self)) for each in strings], np.int64)


class Maps(Tracer):
    """A matrix that stands for a dict for each row, whose keys name the columns."""

    __slots__ = ("keys",)

    def __init__(self, rows: Any, keys: Sequence[int | str]) -> None:
        super().__init__(rows.value)
        self.keys = tuple(keys)
