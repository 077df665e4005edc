"""The simulated device."""

from collections.abc import Mapping

from ..errors import ExecutionError, InputError
from ..queues.device_state import DeviceLanes
from ..queues.timeline.counter import signal_observers
from ..queues.timeline.critical_section import run_locked
from ..runtime.devices import Device, substitute_default
from .deadlock import DeadlockTimer
from .failures import FailureInjector
from .lanes import CostFunction, SimLanes
from .races import RaceDetector
from .standalone import StandaloneLanes

Cost = float | Mapping[str, float] | CostFunction | None


class SimDevice(Device):
    """A device whose every choice comes from `seed`. Its kernels are NumPy, and it has no threads.

    `cost` is the virtual time that a workgroup or host call takes: a number; a mapping from kinds
    ("dispatch", "transfer", "fill", "update", "copy", "call") to numbers; a function of the op's
    name; or None, for random times. Each fails with probability `failure_rate`. Work that is
    blocked while the whole process is idle for `patience` real seconds fails as a deadlock.
    """

    def __init__(
        self,
        seed: int = 0,
        lanes: int = 4,
        cost: Cost = None,
        failure_rate: float = 0.0,
        *,
        memory_limit: int | None = None,
        max_pending: int = 100_000,
        patience: float = 1.0,
    ) -> None:
        check_rate("failure_rate", failure_rate)
        self.seed = seed
        self.made_under = substitute_default.get()
        """The device of the seed during which this one was made, if any."""
        self.problems: list[ExecutionError] = []
        """The races and deadlocks that were found. Each also fails the work that it involves."""
        self._cost = _cost_function(cost)
        super().__init__("reference", lanes, memory_limit, max_pending)
        self.failure_injector = FailureInjector(seed, failure_rate, self._lanes)
        run_locked(self._observe, patience)

    @property
    def now(self) -> float:
        """The virtual clock."""
        return self._lanes.now()

    def __repr__(self) -> str:
        return f"<SimDevice, seed {self.seed}, at {self.now:g}>"

    def _make_lanes(self, width: int) -> DeviceLanes:
        self._lanes = self._simulate_lanes(width, self._cost)
        return self._lanes.device_lanes()

    def _simulate_lanes(self, width: int, cost: CostFunction | None) -> SimLanes:
        return StandaloneLanes(width, cost, self.seed)

    def _observe(self, patience: float) -> None:
        observers, races = self.device_state.observers, RaceDetector(self.problems)
        observers += [races, self.failure_injector]
        if isinstance(self._lanes, StandaloneLanes):
            observers.append(DeadlockTimer(self._lanes, self.problems, patience))
        signal_observers[races.signalled] = None
        self._lanes.on_close = lambda: signal_observers.pop(races.signalled, None)


def check_rate(name: str, rate: float) -> None:
    if not isinstance(rate, int | float) or not 0 <= rate <= 1:
        raise InputError(f"{name} must be from 0 to 1, but got {rate!r}")


def _cost_function(cost: Cost) -> CostFunction | None:
    if isinstance(cost, Mapping):
        return lambda name: cost.get(name.partition(" ")[0], 1.0)
    if cost is None or callable(cost):
        return cost
    if not isinstance(cost, int | float) or not cost >= 0:
        raise InputError(f"cost is a time from 0 up, a mapping, a function or None, not {cost!r}")
    return lambda name: cost
