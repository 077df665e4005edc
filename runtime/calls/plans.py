"""Plans: all that can be worked out about a call from the sizes of its inputs alone."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from ...errors import Error
from ...kernels.backend import SMALL_BYTES, Backend, Overwrite, Recording, SmallSubmission
from ...queues.memory.allocator import Memory
from ...queues.memory.budget import Account, Holding
from ...queues.memory.storage import Storage
from ...queues.operation import ALONE, Operation
from ...queues.ops.execution import Executor
from ...queues.timeline.base import Points
from ...queues.timeline.critical_section import requires_lock
from ...scheduler.ir.program import BYTE
from ..state.transaction import Transaction
from ..vm.machine import Frames, Shapes, Types
from .invocation import Caller, Invocation
from .wiring import Wiring

if TYPE_CHECKING:
    from ...frontends.numpy_api.helpers import HostFunction

Routine = Callable[..., Frames]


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

    @requires_lock
    def start(
        self,
        call: Operation,
        inputs: Sequence[Memory],
        state: Sequence[Memory],
        transaction: Transaction | None,
        account: Account | None,
        caller: Caller | None,
    ) -> Executor | None:
        """Gives None if it has already succeeded. By the time that it has, `call.result` is
        the memories of the outputs and the shapes of all results, and `transaction` is written.
        """
        raise NotImplementedError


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
        self.claim = claim
        self._routine, self._sizes, self._nbytes, self._wiring = routine, sizes, nbytes, wiring

    def start(
        self,
        call: Operation,
        inputs: Sequence[Memory],
        state: Sequence[Memory],
        transaction: Transaction | None,
        account: Account | None,
        caller: Caller | None,
    ) -> Executor:
        assert account is not None
        wiring, tensors = self._wiring, [Storage(nbytes) for nbytes in self._nbytes]
        for sources, indices in ((inputs, wiring.from_inputs), (state, wiring.from_state)):
            for position, index in indices.items():
                tensors[position].memory = sources[index]
        invocation = Invocation(call, account, wiring, state, transaction, caller)
        invocation.begin(self._routine, tensors, self._sizes)
        return invocation


class Replay(Plan):
    """The function is one submission, so what the VM would do has been worked out once for all.

    A call lists its memories: the state, its results and whatever else it allocates for good, what
    is the same for every call, slabs, and the inputs. Its bindings and the next state are picked
    from that list.
    """

    holding = Holding.FINAL

    def __init__(
        self,
        backend: Backend,
        dry_run: DryRun,
        results: Sequence[Storage],
        shapes: Shapes,
        wiring: Wiring,
    ) -> None:
        recording, sizes, bindings, overwrites = dry_run.submissions[0]
        self._submission = submission = recording.prepare(sizes)
        self.claim = self.upfront = sum(tensor.nbytes for tensor in dry_run.allocated)
        slabs = [tensor for tensor in dry_run.allocated if tensor.pool is not None]
        self.is_small = submission.is_small and self.claim <= SMALL_BYTES and len(slabs) <= 1
        fixed = {tensor: tensor.memory for tensor in bindings if tensor.memory is not None}
        if self.is_small:
            fixed.update(dict.fromkeys(slabs, backend.small_slab))
            slabs = []
        others = [t for t in dry_run.allocated if t.pool is None and t not in results]
        listed = [*results, *others, *fixed, *slabs]
        places = {tensor: place for place, tensor in enumerate(listed, wiring.state_size)}
        for position, index in wiring.from_inputs.items():
            places[wiring.arguments[position]] = wiring.state_size + len(listed) + index
        places.update((wiring.arguments[at], index) for at, index in wiring.from_state.items())
        places.update((tensor, wiring.globals[name][0]) for name, tensor in dry_run.loaded.items())

        self.shapes, self.gives_arrays = shapes, backend.allocator.shares_host_memory
        self._allocate = backend.allocator.allocate
        self._types = list(zip(shapes[: len(results)], wiring.dtypes, strict=False))
        self._types += [((tensor.nbytes,), BYTE) for tensor in others]
        self._outputs = slice(wiring.state_size, wiring.state_size + wiring.output_count)
        self._fixed = list(fixed.values())
        self._slabs = [tensor.nbytes for tensor in slabs]
        self._pick = _picker([places[tensor] for tensor in bindings])
        written = {wiring.globals[name][0]: tensor for name, tensor in dry_run.stored.items()}
        written.update((number, results[at]) for number, at in wiring.replaced.items())
        following = [places[written[n]] if n in written else n for n in range(wiring.variables)]
        self._pick_state = _picker(following) if written or wiring.is_carrying else None
        state = dry_run.loaded.values()
        self._overwrites = [each for each in overwrites if bindings[each.target] in state]
        small: SmallSubmission = submission  # type: ignore[assignment]
        self._run = small.run if submission.is_small and not self._overwrites else None

    def start(
        self,
        call: Operation,
        inputs: Sequence[Memory],
        state: Sequence[Memory],
        transaction: Transaction | None,
        account: Account | None,
        caller: Caller | None,
    ) -> Executor | None:
        memories = [*state]
        for shape, dtype in self._types:  # A comprehension or a map takes much longer.
            memories.append(self._allocate(shape, dtype))
        memories += self._fixed
        if account is not None and self._slabs:
            memories += call.device_state.budget.lend_blocks(account, self._slabs)
        memories += inputs
        call.result, bindings = (memories[self._outputs], self.shapes), self._pick(memories)
        if transaction is not None and self._pick_state is not None:
            transaction.written = self._pick_state(memories)
        if self._run is not None:
            call.batch = ALONE
            self._run(bindings)
            return None
        executor = self._submission.executor(bindings)
        if transaction is not None and self._overwrites:
            transaction.log().add(executor, self._overwrites, bindings)
        return executor


def _picker(places: Sequence[int]) -> Callable[[list[Memory]], Sequence[Memory]]:
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


class _NeedsTheVm(Exception):
    pass


class DryRun:
    """A `Machine` that runs nothing, and notes what a routine asks for. Every fence is reached."""

    def __init__(self) -> None:
        self.allocated: list[Storage] = []
        self.loaded: dict[str, Storage] = {}
        self.stored: dict[str, Storage] = {}
        self.submissions: list[
            tuple[Recording, Sequence[int], Sequence[Storage], Sequence[Overwrite]]
        ] = []

    def hold(self, *tensors: Storage | None) -> None:
        """Everything lasts as long as the one submission does."""

    release = hold

    def alloca(self, nbytes: Sequence[int], pooled: Sequence[bool], wait: Points) -> Sequence[Any]:
        tensors = [Storage(size, 0 if reused else None) for size, reused in zip(nbytes, pooled)]  # noqa: B905
        self.allocated += tensors
        return (*tensors, ())

    def execute(
        self,
        recording: Recording,
        sizes: Sequence[int],
        tensors: Sequence[Storage],
        wait: Points,
        overwrites: Sequence[Overwrite],
    ) -> Points:
        if self.submissions:
            raise _NeedsTheVm
        self.submissions.append((recording, sizes, tensors, overwrites))
        return ()

    def load(self, name: str) -> Storage:
        return self.loaded.setdefault(name, Storage(0))

    def store(self, name: str, tensor: Storage) -> None:
        self.stored[name] = tensor

    def host_call(
        self, fn: HostFunction, tensors: Sequence[Storage], wait: Points, takes: Types, gives: Types
    ) -> NoReturn:
        raise _NeedsTheVm

    def item(self, tensor: Storage, dtype: str) -> NoReturn:
        raise _NeedsTheVm

    def pace(self) -> NoReturn:
        raise _NeedsTheVm


def replay_of(
    backend: Backend, routine: Routine, sizes: Sequence[int], wiring: Wiring
) -> Replay | None:
    """The replay of a routine, if it has one for these sizes."""
    dry_run = DryRun()
    try:
        try:
            routine(dry_run, *wiring.arguments, *sizes).send(None)
        except StopIteration as stop:
            results, shapes = stop.value
        count = len(results) - len(wiring.owned)
        results, rooms = results[:count], results[count:]
        assert list(rooms) == [wiring.arguments[at] for at in wiring.owned]
        fresh = {tensor for tensor in dry_run.allocated if tensor.pool is None}
        if not dry_run.submissions or len(fresh.intersection(results)) < len(results):
            return None
        return Replay(backend, dry_run, results, shapes, wiring)
    except (_NeedsTheVm, Error):  # An error is the call's own, which the VM will raise in its turn.
        return None
