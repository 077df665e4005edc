"""A prometheus_client collector for a device. It needs the `metrics` extra."""

from .runtime.tracing.metrics import Collector

__all__ = ["Collector"]
