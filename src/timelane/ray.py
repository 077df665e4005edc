"""Modules on a Ray cluster. Needs the `ray` extra."""

from .runtime.integrations.ray import deployment, map_batches, replica_device

__all__ = ["deployment", "map_batches", "replica_device"]
