"""The IR, and the passes that take it from tensor operations down to VM code."""
