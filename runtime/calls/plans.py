"""Plans: all that can be worked out about a call from the sizes of its inputs alone."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from itertools import starmap
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from ...errors import Error
from ...kernels.backend import SMALL_BYTES, Backend, Overwrite, Recording, SmallSubmission
from ...queues.memory.allocator import Memory
from ...queues.memory.budget import Account, Holding
from ...queues.memory.storage import Storage
from ...queues.operation import Operation
from ...queues.ops.execution import Executor
from ...queues.timeline.base import Points
from ...scheduler.ir.program import BYTE, Array, DType
from ..vm.machine import Frames, Shapes, Types
from .invocation import Caller, Invocation
from .transaction import Transaction

if TYPE_CHECKING:
    from ...frontends.numpy_api.helpers import HostFunction

E = TypeVar("E", bound=Executor)


class Plan:
    claim: int
    """The most memory that the call holds at once, beside copies of its inputs."""
    upfront = 0
    """How much of that it takes before it starts."""
    holding = Holding.PARTIAL
    is_small = False
    """Whether it ends in the step that starts it, and so only borrows its memory."""
    shapes: Shapes | None = None
    """Those of its results, if they are known before it runs."""
    nested = 0
    """The largest claim that a call made from one of its host calls has had."""

    def start(
        self,
        call: Operation,
        inputs: Sequence[Memory],
        transaction: Transaction | None,
        account: Account | None,
        caller: Caller | None,
    ) -> Executor:
        """In a step. By the time that the executor succeeds, `call.result` is the memories and the
        shapes of the outputs, and `transaction` has its stores.
        """
        raise NotImplementedError

    def run(self, inputs: Sequence[Memory], transaction: Transaction | None) -> list[Array]:
        """If it `is_small`: all of the work, in this step. Gives the outputs on the host."""
        raise NotImplementedError


class Interpretation(Plan):
    """The VM runs the function."""

    def __init__(
        self,
        routine: Callable[..., Frames],
        sizes: Sequence[int],
        nbytes: Sequence[int],
        claim: int,
    ) -> None:
        """`nbytes` are those of the inputs."""
        self.claim = claim
        self._routine, self._sizes, self._nbytes = routine, sizes, nbytes

    def start(
        self,
        call: Operation,
        inputs: Sequence[Memory],
        transaction: Transaction | None,
        account: Account | None,
        caller: Caller | None,
    ) -> Executor:
        assert account is not None
        invocation = Invocation(call, account, transaction, caller)
        tensors = [Storage(n, None, each) for n, each in zip(self._nbytes, inputs, strict=True)]
        invocation.begin(self._routine, tensors, self._sizes)
        return invocation


class Replay(Plan):
    """The function is one submission, so what the VM would do has been worked out once for all.

    A call lists its memories: the inputs, the outputs, what is the same for every call, slabs,
    other results, and the state. The submission's bindings are picked from that list.
    """

    holding = Holding.FINAL

    def __init__(
        self,
        backend: Backend,
        rehearsal: Rehearsal,
        inputs: Sequence[Storage],
        outputs: Sequence[Storage],
        shapes: Shapes,
        dtypes: Sequence[DType],
        owned: Sequence[int],
    ) -> None:
        """The results are `outputs`, and then the inputs at the positions `owned`."""
        recording, sizes, bindings, overwrites = rehearsal.submissions[0]
        self._submission = recording.prepare(sizes)
        self.claim = self.upfront = sum(tensor.nbytes for tensor in rehearsal.allocated)
        slabs = [tensor for tensor in rehearsal.allocated if tensor.pool is not None]
        self.is_small = self._submission.is_small and self.claim <= SMALL_BYTES and len(slabs) <= 1
        fixed = {tensor: tensor.memory for tensor in bindings if tensor.memory is not None}
        if self.is_small:
            fixed.update(dict.fromkeys(slabs, backend.small_slab))
            slabs = []
        others = [t for t in rehearsal.allocated if t.pool is None and t not in outputs]
        listed = [*inputs, *outputs, *fixed, *slabs, *others, *rehearsal.loaded.values()]
        places = {tensor: place for place, tensor in enumerate(listed)}

        allocator = backend.allocator
        self._allocate = allocator.allocate
        self._download = None if allocator.shares_host_memory else allocator.download
        self._outputs, self.shapes = list(zip(shapes, dtypes, strict=True))[: len(outputs)], shapes
        self._owned = owned
        self._fixed = list(fixed.values())
        self._loaded = list(rehearsal.loaded)
        self._others = [((tensor.nbytes,), BYTE) for tensor in others]
        self._slabs = [tensor.nbytes for tensor in slabs]
        self._pick = _picker([places[tensor] for tensor in bindings])
        self._stored = list(rehearsal.stored)
        self._pick_stores = _picker([places[tensor] for tensor in rehearsal.stored.values()])
        self._is_extended = bool(self._others or self._loaded or self._stored)
        state = rehearsal.loaded.values()
        self._overwrites = [each for each in overwrites if bindings[each.target] in state]

    def start(
        self,
        call: Operation,
        inputs: Sequence[Memory],
        transaction: Transaction | None,
        account: Account | None,
        caller: Caller | None,
    ) -> Executor:
        blocks = () if account is None else call.ledger.budget.lend_blocks(account, self._slabs)
        outputs = self._new_outputs()
        memories = [*inputs, *outputs, *self._fixed, *blocks]
        if self._owned:
            outputs += map(inputs.__getitem__, self._owned)
        call.result = outputs, self.shapes
        if self._is_extended:
            self._extend(memories, transaction)
        executor = self._submission.executor(bindings := self._pick(memories))
        return self._logged(executor, bindings, transaction) if self._overwrites else executor

    def run(self, inputs: Sequence[Memory], transaction: Transaction | None) -> list[Array]:
        submission: SmallSubmission = self._submission  # type: ignore[assignment]
        outputs = self._new_outputs()
        memories = [*inputs, *outputs, *self._fixed]
        if self._is_extended:
            self._extend(memories, transaction)
        bindings = self._pick(memories)
        if self._overwrites:
            self._logged(submission.executor(bindings), bindings, transaction).run()
        else:
            submission.run(bindings)
        if self._download is None:
            return outputs
        return [self._download(each, *type) for each, type in zip(outputs, self._outputs)]  # noqa: B905

    def _new_outputs(self) -> list[Memory]:
        outputs = []
        for shape, dtype in self._outputs:  # A comprehension or a map takes much longer.
            outputs.append(self._allocate(shape, dtype))
        return outputs

    def _extend(self, memories: list[Memory], transaction: Transaction | None) -> None:
        if self._others:
            memories += starmap(self._allocate, self._others)
        if transaction is not None:
            memories += map(transaction.instance.memories.__getitem__, self._loaded)
            transaction.stores = self._stored, self._pick_stores(memories)

    def _logged(
        self, executor: E, bindings: Sequence[Memory], transaction: Transaction | None
    ) -> E:
        if transaction is not None:
            transaction.log().add(executor, self._overwrites, bindings)
        return executor


def _picker(places: Sequence[int]) -> Callable[[list[Memory]], Sequence[Memory]]:
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


class _NeedsTheVm(Exception):
    pass


class Rehearsal:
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


def rehearse(
    backend: Backend,
    routine: Callable[..., Frames],
    inputs: Sequence[Storage],
    sizes: Sequence[int],
    dtypes: Sequence[DType],
    owned: Sequence[int],
) -> Replay | None:
    """The replay of a routine, if it has one for these sizes. `inputs` stand for the real ones.

    Its last results are the inputs at the positions `owned`, unless it has had to copy one.
    """
    rehearsal = Rehearsal()
    try:
        try:
            routine(rehearsal, *inputs, *sizes).send(None)
        except StopIteration as stop:
            outputs, shapes = stop.value
        if list(outputs[len(outputs) - len(owned) :]) != [inputs[at] for at in owned]:
            return None
        outputs = outputs[: len(outputs) - len(owned)]
        fresh = {tensor for tensor in rehearsal.allocated if tensor.pool is None}
        are_own = len(fresh.intersection(outputs)) == len(outputs)
        if not rehearsal.submissions or not are_own:
            return None
        return Replay(backend, rehearsal, inputs, outputs, shapes, dtypes, owned)
    except (_NeedsTheVm, Error):  # An error is the call's own, which the VM will raise in its turn.
        return None
