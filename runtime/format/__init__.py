"""The .tlm file format, and pickles."""
