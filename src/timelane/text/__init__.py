"""Embeddings, reranking, classification and text generation. Needs the `text` extra."""

from typing import TYPE_CHECKING

from .classifier import Classifier
from .embedder import Embedder
from .reranker import Reranker

if TYPE_CHECKING:
    from .generator import Generator
else:

    def __getattr__(name: str) -> object:
        """A program that only embeds starts sooner without Jinja and llguidance."""
        if name != "Generator":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from .generator import Generator

        return Generator

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = ["Classifier", "Embedder", "Generator", "Reranker"]
