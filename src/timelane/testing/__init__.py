"""Tools for testing concurrent code: a deterministic device, and a search over its schedules."""

from .deadlock import Deadlock, Livelock
from .device import SimDevice
from .exploration import explore
from .failures import InjectedFailure
from .races import Race

__all__ = ["Deadlock", "InjectedFailure", "Livelock", "Race", "SimDevice", "explore"]
