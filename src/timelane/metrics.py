"""A prometheus_client collector for a device. It needs the `metrics` extra."""

from .runtime.profiling.metrics import Collector

__all__ = ["Collector"]
