"""The .tlm file format."""
