"""Strings as labels and categories. A program holds only their numbers, so it cannot edit them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..capture.builder import refuse
from ..capture.tracer import lift
from .values import MOVERS, Maps, Text, Vocabulary

_PASS_ON = (MOVERS - {"Shape", "Size"}) | {"Where"}
_ENCODERS = {f"ai.onnx.ml.{name}" for name in ("LabelEncoder", "CategoryMapper", "OneHotEncoder")}
_TAKE_TEXT = MOVERS | _PASS_ON | _ENCODERS | {"Equal", "Cast", "CastLike"}


def _is_text(item: Any) -> bool:
    return isinstance(item, Text) or (isinstance(item, np.ndarray) and item.dtype.kind in "OU")


def encoded(item: Any, vocabulary: Vocabulary) -> Any:
    """`item`, as `Text` if it is an array of strings."""
    if isinstance(item, Text) or not _is_text(item):
        return item
    return Text(lift(vocabulary.encode(item.ravel().tolist()).reshape(item.shape)))


def check_text_use(name: str, inputs: Sequence[Any]) -> None:
    if name != "Identity" and any(isinstance(item, Maps) for item in inputs):
        raise refuse("the result of a ZipMap can only be an output")
    foreign = sum(isinstance(item, Text) and item.foreign for item in inputs)
    if (any(map(_is_text, inputs)) and name not in _TAKE_TEXT) or (name, foreign) == ("Equal", 2):
        raise refuse(
            "strings can only be labels and categories that the model lists; do this step in "
            "Python, and export the rest"
        )


def on_text(name: str, operands: Sequence[Any], lower: Callable[[], list[Any]]) -> list[Any]:
    """The results of `lower`, as `Text` if the operator passes on the strings that it is given."""
    texts = [item for item in operands if isinstance(item, Text)]
    if not texts or name not in _PASS_ON:
        return lower()
    return [Text(result, any(text.foreign for text in texts)) for result in lower()]
