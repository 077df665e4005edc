"""Writes WGSL: scopes, numbers, memory, and the elements of fused values."""
