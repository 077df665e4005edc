"""Replays: plans for calls that come to one submission, found by a dry run of the VM's code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NoReturn

from ...errors import Error
from ...kernels.backend import SMALL_BYTES, Backend, Overwrite, Recording
from ...queues.memory.budget import Holding
from ...queues.memory.storage import Storage, storages_for
from ...queues.operation import ALONE
from ...queues.timeline.base import Points
from ...scheduler.ir.program import BYTE, DType
from ..vm.machine import Shapes, Types
from .plans import Plan, Routine, Start
from .wiring import Wiring

if TYPE_CHECKING:
    from ...frontends.numpy_api.helpers import HostFunction


class Replay(Plan):
    """Its `start` is straight-line Python, written from what the VM asked for in the dry run:

        new0 = allocate(values[0], values[1])
        (slab0,) = call.device_state.budget.lend_blocks(call.account, values[2])
        call.result = [new0], shapes
        return submission.executor((inputs[0], state[0], new0, slab0))

    That text holds no size, so it is compiled once for all the shapes of a function.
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
        submission = recording.prepare(sizes)
        self.claim = self.upfront = sum(tensor.nbytes for tensor in dry_run.allocated)
        slabs = [tensor for tensor in dry_run.allocated if tensor.pool is not None]
        self.is_small = submission.is_small and self.claim <= SMALL_BYTES and len(slabs) <= 1
        self.shapes, self.gives_arrays = shapes, backend.allocator.shares_host_memory

        code = _StartWriter(wiring, dry_run)
        types = dict(zip(results, zip(shapes, wiring.dtypes, strict=False), strict=False))
        for tensor in dry_run.allocated:
            if tensor.pool is None:
                code.allocate(tensor, *types.get(tensor, ((tensor.nbytes,), BYTE)))
        for tensor in bindings:
            if tensor.memory is not None:
                code.names[tensor] = code.constant(tensor.memory)
        if self.is_small:
            code.names.update(dict.fromkeys(slabs, code.constant(backend.small_slab)))
        elif slabs:
            code.borrow(slabs)
        code.give(results)
        state = dry_run.loaded.values()
        undone = [each for each in overwrites if bindings[each.target] in state]
        code.submit(bindings, undone, submission.is_small)
        make = _compiled("\n        ".join(code.lines))
        self.start = make(backend.allocator.allocate, submission, shapes, tuple(code.values))


class _StartWriter:
    def __init__(self, wiring: Wiring, dry_run: DryRun) -> None:
        self._wiring, self._stored, arguments = wiring, dry_run.stored, wiring.arguments
        self.lines: list[str] = []
        self.values: list[object] = []
        self.names = {arguments[at]: f"inputs[{n}]" for at, n in wiring.from_inputs.items()}
        """The expression for each tensor's memory."""
        self.names.update((arguments[at], f"state[{n}]") for at, n in wiring.from_state.items())
        for name, tensor in dry_run.loaded.items():
            self.names[tensor] = f"state[{wiring.globals[name][0]}]"

    def constant(self, value: object) -> str:
        self.values.append(value)
        return f"values[{len(self.values) - 1}]"

    def _listed(self, tensors: Sequence[Storage]) -> str:
        return "".join([self.names[tensor] + ", " for tensor in tensors])

    def allocate(self, tensor: Storage, shape: Sequence[int], dtype: DType) -> None:
        self.names[tensor] = name = f"new{len(self.lines)}"
        self.lines.append(f"{name} = allocate({self.constant(shape)}, {self.constant(dtype)})")

    def borrow(self, slabs: Sequence[Storage]) -> None:
        self.names.update((tensor, f"slab{number}") for number, tensor in enumerate(slabs))
        sizes = self.constant([tensor.nbytes for tensor in slabs])
        lend = f"call.device_state.budget.lend_blocks(call.account, {sizes})"
        self.lines.append(f"({self._listed(slabs)}) = {lend}")

    def give(self, results: Sequence[Storage]) -> None:
        wiring = self._wiring
        self.lines.append(f"call.result = [{self._listed(results[: wiring.output_count])}], shapes")
        written = {wiring.globals[name][0]: tensor for name, tensor in self._stored.items()}
        written.update((number, results[at]) for number, at in wiring.replaced.items())
        if written or wiring.is_carrying:
            following = (
                self.names[written[number]] if number in written else f"state[{number}]"
                for number in range(wiring.variables)
            )
            self.lines.append(f"call.transaction.written = [{', '.join(following)}]")

    def submit(self, bindings: Sequence[Storage], undone: list[Overwrite], is_small: bool) -> None:
        memories = self._listed(bindings)
        if undone:
            log = f"call.transaction.log().add(executor, {self.constant(undone)}, bindings)"
            self.lines += [f"executor = submission.executor(bindings := ({memories}))", log]
            self.lines.append("return executor")
        elif is_small:
            self.lines.append(f"call.batch, run = {self.constant(ALONE)}, submission.run")
            self.lines.append(f"if not run({memories}): raise submission.last_fault()")
        else:
            self.lines.append(f"return submission.executor(({memories}))")


@lru_cache(1024)
def _compiled(body: str) -> Callable[..., Start]:
    source = f"""def make(allocate, submission, shapes, values):
    def start(call, inputs, state):
        {body}
    return start"""
    namespace: dict[str, Callable[..., Start]] = {}
    exec(compile(source, "<timelane replay>", "exec"), namespace)
    return namespace["make"]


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
        tensors = storages_for(nbytes, pooled)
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

    fetch = item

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
