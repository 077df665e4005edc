"""The caches of imported and scheduled models."""
