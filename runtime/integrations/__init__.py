"""Thin layers over other systems."""
