"""Tools for testing concurrent code: a deterministic device, and a search over its schedules."""

from .runtime.simulation.device import SimDevice
from .runtime.simulation.simulator import Deadlock, InjectedFailure, Race
from .runtime.simulation.explore import explore

__all__ = ["Deadlock", "InjectedFailure", "Race", "SimDevice", "explore"]
