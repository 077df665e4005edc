"""Tools for testing concurrent code: a deterministic device, and a search over schedules."""
