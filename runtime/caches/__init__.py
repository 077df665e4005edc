"""The caches of imported and scheduled models, and pickles of earlier releases."""
