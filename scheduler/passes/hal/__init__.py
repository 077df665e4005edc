"""Passes that lower regions to command buffers and queue operations."""
