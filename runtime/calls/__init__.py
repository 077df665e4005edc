"""The life of a call, from its inputs to its results."""
