"""The kinds of queue operation."""
