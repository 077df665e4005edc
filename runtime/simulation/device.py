"""The simulated device."""

import random
from collections.abc import Callable, Mapping

from ...errors import InputError
from ...queues.ledger import DeviceLanes
from ...queues.timeline.steps import step
from ..devices import Device
from .lanes import SimLanes
from .simulator import Simulator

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
        if not isinstance(failure_rate, int | float) or not 0 <= failure_rate <= 1:
            raise InputError(f"failure_rate must be from 0 to 1, but got {failure_rate!r}")
        self.seed = seed
        self._choices = random.Random(seed)
        self._cost = _cost_function(cost, self._choices)
        super().__init__("reference", lanes, memory_limit, max_pending)
        self.simulator = Simulator(seed, self._choices, self._lanes, failure_rate, patience)
        self.problems = self.simulator.problems
        """The races and deadlocks that were found. Each also fails the work that it involves."""
        step(self.simulator.attach, self.ledger)

    @property
    def now(self) -> float:
        """The virtual clock."""
        return self._lanes.now

    def __repr__(self) -> str:
        return f"<SimDevice, seed {self.seed}, at {self.now:g}>"

    def _make_lanes(self, width: int) -> DeviceLanes:
        self._lanes = lanes = SimLanes(width, self._choices, self._cost)
        return DeviceLanes(width, lanes, lanes, lanes, kernels=None, before_loop=lanes)


def _cost_function(cost: Cost, choices: random.Random) -> Callable[[str], float]:
    if cost is None:
        # A long tail, so that now and then one op outlasts a whole chain of others.
        return lambda name: choices.lognormvariate(0, 1.5)
    if isinstance(cost, Mapping):
        return lambda name: cost.get(name.partition(" ")[0], 1.0)
    if callable(cost):
        return cost
    if not isinstance(cost, int | float) or not cost >= 0:
        raise InputError(f"cost is a time from 0 up, a mapping, a function or None, not {cost!r}")
    return lambda name: cost
