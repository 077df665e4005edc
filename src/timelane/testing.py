"""Tools for testing concurrent code: a deterministic device, and a search over its schedules."""

from .runtime.simulation.device import Deadlock, InjectedFailure, Race, SimDevice
from .runtime.simulation.explore import explore

__all__ = ["Deadlock", "InjectedFailure", "Race", "SimDevice", "explore"]
