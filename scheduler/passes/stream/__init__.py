"""Passes that order dispatches and give them memory."""
