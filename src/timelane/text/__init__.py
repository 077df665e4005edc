"""Embeddings, reranking and text generation. Needs the `text` extra."""

from .embedder import Embedder
from .generator import Generator
from .reranker import Reranker

__all__ = ["Embedder", "Generator", "Reranker"]
