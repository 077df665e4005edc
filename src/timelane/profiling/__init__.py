"""Seeing what devices do: traces and metrics."""
