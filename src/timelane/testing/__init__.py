"""Tools for testing concurrent code: a deterministic device, and a search over its schedules."""

from .device import SimDevice
from .exploration import explore
from .simulator import Deadlock, InjectedFailure, Livelock, Race

__all__ = ["Deadlock", "InjectedFailure", "Livelock", "Race", "SimDevice", "explore"]
