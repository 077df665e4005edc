"""Embeddings, reranking and text generation, from the files that a model is published with."""
