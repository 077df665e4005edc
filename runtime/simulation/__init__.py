"""A deterministic device, for testing concurrent code."""
