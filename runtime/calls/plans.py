"""Plans: all that can be worked out about a call from the sizes of its inputs alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...queues.memory.allocator import Memory
from ...queues.memory.budget import Account, Holding
from ...queues.memory.storage import Storage
from ...queues.operation import Operation
from ...queues.ops.execution import Executor
from ..state.transaction import Transaction
from ..vm.machine import Frames, Shapes
from .invocation import Caller, Invocation
from .wiring import Wiring

Routine = Callable[..., Frames]


class Starting(Operation):
    """What a plan needs of the call that it starts."""

    __slots__ = ("transaction", "account")

    transaction: Transaction | None
    account: Account | None
    caller: Caller | None = None


Start = Callable[[Starting, Sequence[Memory], Sequence[Memory]], Executor | None]
"""Takes a call, its inputs and its state, under the lock. Gives None if it has already succeeded.
Once it has, `call.result` is the outputs' memories and all results' shapes, and its transaction is
written."""


class Plan:
    claim: int
    """The most memory that the call holds at once, beside copies of its inputs."""
    upfront = 0
    """How much of that it takes before it starts."""
    holding = Holding.PARTIAL
    is_small = False
    """Whether it ends in the critical section that starts it, and so only borrows its memory."""
    shapes: Shapes | None = None
    """Those of its results, if they are known before it runs."""
    gives_arrays = False
    """Whether the memories of its outputs are arrays of their own shape and dtype."""
    nested = 0
    """The largest claim that a call made from one of its host calls has had."""
    start: Start


class Interpretation(Plan):
    """The VM runs the function."""

    def __init__(
        self,
        routine: Routine,
        sizes: Sequence[int],
        nbytes: Sequence[int],
        wiring: Wiring,
        claim: int,
    ) -> None:
        """`nbytes` are those of the arguments."""
        self.claim, self.start = claim, self._start
        self._routine, self._sizes, self._nbytes, self._wiring = routine, sizes, nbytes, wiring

    def _start(self, call: Starting, inputs: Sequence[Memory], state: Sequence[Memory]) -> Executor:
        assert call.account is not None
        wiring, tensors = self._wiring, [Storage(nbytes) for nbytes in self._nbytes]
        for sources, indices in ((inputs, wiring.from_inputs), (state, wiring.from_state)):
            for position, index in indices.items():
                tensors[position].memory = sources[index]
        invocation = Invocation(call, call.account, wiring, state, call.transaction, call.caller)
        invocation.begin(self._routine, tensors, self._sizes)
        return invocation
