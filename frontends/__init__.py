"""Ways to make a program: tracing NumPy code, and importing ONNX models."""
