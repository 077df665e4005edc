"""ONNX models, imported by running each node as NumPy code on traced values."""
