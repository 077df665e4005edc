"""Pipelines: items go through overlapping stages, a bounded number at a time."""
