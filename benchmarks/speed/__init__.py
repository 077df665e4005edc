"""Timelane beside its peers, on the same cores in one run. See docs/performance.md."""
