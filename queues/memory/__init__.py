"""Device memory, and the budget that it is taken from."""
