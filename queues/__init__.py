"""Timelines, buffers and the queues that order work by them."""
