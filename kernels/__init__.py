"""Kernels for scheduled programs: native ones through LLVM, and a reference in NumPy."""
