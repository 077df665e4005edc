"""Passes that the CPU and the GPU both list among their own."""
