"""The kinds of GPU kernel."""
