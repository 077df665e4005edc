"""Makes device work fail at the rate that a test asks for."""

from ..errors import ExecutionError
from ..queues.operation import Observer, Operation
from ..queues.timeline.critical_section import run_locked
from .lanes import SimLanes


class InjectedFailure(ExecutionError):
    """A failure that `failure_rate` asked for."""


class FailureInjector(Observer):
    def __init__(self, seed: int, failure_rate: float, lanes: SimLanes) -> None:
        self.failure_rate = failure_rate
        self._seed, self._lanes = seed, lanes

    def performing(self, operation: Operation, name: str) -> None:
        if (error := run_locked(self.roll, name)) is not None:
            raise error

    def roll(self, name: str) -> InjectedFailure | None:
        fails = self.failure_rate and self._lanes.is_failure_due(self.failure_rate)
        return InjectedFailure(f"{name} was made to fail by seed {self._seed}") if fails else None
