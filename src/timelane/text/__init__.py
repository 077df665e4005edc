"""Embeddings, reranking, classification and text generation. Needs the `text` extra."""

from .classifier import Classifier
from .embedder import Embedder
from .generator import Generator
from .reranker import Reranker

__all__ = ["Classifier", "Embedder", "Generator", "Reranker"]
