"""Recordings of command buffers, and the native lanes that run them."""
