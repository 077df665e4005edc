"""The `timelane` command."""
