"""Saved modules, and the cache of imported ONNX models."""
