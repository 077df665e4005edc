"""Counters that only rise, and callbacks on them. Nothing here knows an event loop."""
