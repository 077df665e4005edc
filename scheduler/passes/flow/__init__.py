"""Passes from tensor operations to dispatches of kernels."""
