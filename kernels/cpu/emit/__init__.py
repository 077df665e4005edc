"""The CPU's kernels, one kind to a module."""
