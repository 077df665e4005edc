"""The simulated device."""

import random
from collections.abc import Callable, Mapping

from ..errors import InputError
from ..queues.device_state import DeviceLanes
from ..queues.timeline.critical_section import run_locked
from ..runtime.devices import Device, substitute_default
from .lanes import SimLanes
from .simulator import Simulator
from .watchdog import Watchdog

Cost = float | Mapping[str, float] | Callable[[str], float] | None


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
        self._choices = random.Random(seed)
        self._cost = _cost_function(cost)
        super().__init__("reference", lanes, memory_limit, max_pending)
        self.simulator = Simulator(seed, failure_rate, self._chance())
        self.problems = self.simulator.problems
        """The races and deadlocks that were found. Each also fails the work that it involves."""
        run_locked(self.simulator.attach, self.device_state)
        self._watch(patience)

    @property
    def now(self) -> float:
        """The virtual clock."""
        return self._lanes.now

    def __repr__(self) -> str:
        return f"<SimDevice, seed {self.seed}, at {self.now:g}>"

    def _make_lanes(self, width: int) -> DeviceLanes:
        choices = self._choices
        # A long tail, so that now and then one op outlasts a whole chain of others.
        cost = self._cost or (lambda name: choices.lognormvariate(0, 1.5))
        self._lanes = lanes = SimLanes(width, choices, cost)
        return DeviceLanes(width, lanes, lanes, lanes, kernels=None, before_loop=lanes)

    def _chance(self) -> Callable[[float], bool]:
        """What says whether a fault with a given rate strikes."""
        choices = self._choices
        return lambda rate: choices.random() < rate

    def _watch(self, patience: float) -> None:
        watchdog = Watchdog(self.device_state, self._lanes, self.problems, patience)
        run_locked(self.device_state.observers.append, watchdog)


def check_rate(name: str, rate: float) -> None:
    if not isinstance(rate, int | float) or not 0 <= rate <= 1:
        raise InputError(f"{name} must be from 0 to 1, but got {rate!r}")


def _cost_function(cost: Cost) -> Callable[[str], float] | None:
    if isinstance(cost, Mapping):
        return lambda name: cost.get(name.partition(" ")[0], 1.0)
    if cost is None or callable(cost):
        return cost
    if not isinstance(cost, int | float) or not cost >= 0:
        raise InputError(f"cost is a time from 0 up, a mapping, a function or None, not {cost!r}")
    return lambda name: cost
