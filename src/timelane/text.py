"""Embeddings, reranking and text generation. Needs the `text` extra."""

from .runtime.text.embedder import Embedder
from .runtime.text.generator import Generator
from .runtime.text.reranker import Reranker

__all__ = ["Embedder", "Generator", "Reranker"]
