"""Tools for testing concurrent code: a deterministic device, and a search over its schedules."""

from .runtime.simulation.device import SimDevice
from .runtime.simulation.explore import explore
from .runtime.simulation.simulator import Deadlock, InjectedFailure, Livelock, Race

__all__ = ["Deadlock", "InjectedFailure", "Livelock", "Race", "SimDevice", "explore"]
