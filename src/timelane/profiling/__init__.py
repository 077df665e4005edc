"""Traces of what devices do."""
