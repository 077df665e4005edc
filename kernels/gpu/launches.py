"""The command buffers of a scheduled program, and their runs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache

from ...errors import CompileError, InputError
from ...queues.memory.storage import Storage
from ...queues.operation import Operation
from ...scheduler.ir.commands import place_of
from ...scheduler.ir.program import Function, Op, Program, Value, walk
from ..backend import Recording
from ..command_walk import Condition, Script, Walk
from ..host import out_of_range
from .batch import Batch, Run
from .emit.generate import lacking
from .heap import GpuMemory
from .queue import Command, Encoded, Flight, GpuQueue
from .segments import CompiledKernel, Segment
from .uploads import Weights

MAX_LISTED_PLACES = 3


def record(program: Program, queue: GpuQueue) -> dict[str, Recording]:
    _check_kernels(program, queue)
    gpu, may_halve = queue.gpu, program.precision in ("medium", "low")
    weights = Weights(gpu)

    @cache
    def kernel(name: str) -> CompiledKernel:
        return CompiledKernel(gpu, program.functions[name], may_halve)

    def recording(commands: Function) -> _Recording:
        checks: list[str | None] = []

        def prepare(waves: list[list[Op]]) -> list[Segment]:
            return [Segment(waves, lambda op: kernel(op.attrs["entry"]), weights, checks)]

        return _Recording(queue, Script(commands, prepare), checks, _written(commands, program))

    with gpu.working():
        return {each.name: recording(each) for each in program.of_kind("commands")}


def _check_kernels(program: Program, queue: GpuQueue) -> None:
    places: dict[str, dict[str, None]] = {}
    for executable in program.of_kind("executable"):
        for op, problem in lacking(executable.body, queue.gpu.target):
            places.setdefault(problem, {})[op.location] = None
    if places:
        lines = [
            "\n  ".join([f"- {problem}", *[*filter(None, found)][:MAX_LISTED_PLACES]])
            for problem, found in places.items()
        ]
        raise CompileError("\n".join([f"{queue.gpu.name} has no kernel for:", *lines]))


def _written(commands: Function, program: Program) -> set[int]:
    """The bindings that it may write."""
    operands: list[Value] = []
    for op in walk(commands.body):
        if op.name == "dispatch":
            access = zip(op.operands, program.functions[op.attrs["entry"]].attrs["access"])  # noqa: B905
            operands += (operand for operand, how in access if how != "read")
        elif op.name != "view":  # A loop may write what it carries.
            operands += op.operands
    bases = {place_of(operand)[0] for operand in operands}
    return {n for n, binding in enumerate(commands.body.arguments) if binding in bases}


class _Recording:
    def __init__(
        self, queue: GpuQueue, script: Script[Segment], checks: list[str | None], written: set[int]
    ) -> None:
        self.queue, self.script, self.checks, self.written = queue, script, checks, written

    def prepare(self, sizes: Sequence[int]) -> _Submission:
        return _Submission(self, sizes)


class _Submission:
    is_small = False

    def __init__(self, recording: _Recording, sizes: Sequence[int]) -> None:
        self._recording, self._sizes = recording, sizes

    def executor(self, memories: Sequence[GpuMemory], storages: Sequence[Storage] = ()) -> _Launch:
        return _Launch(self._recording, self._sizes, memories)


def _steps(
    script: Script[Segment], sizes: Sequence[int], memories: Sequence[GpuMemory]
) -> Iterator[tuple[Run, int] | Condition]:
    """A run comes with the number of outermost waves in it."""
    walk = Walk(script, sizes)
    for step in walk:
        if isinstance(step, Condition):
            yield step
            continue
        segment = step.commands
        sized = segment.sized(*map(walk.sizes.__getitem__, segment.symbols))
        places = [(memories[binding], at) for binding, at in map(walk.place, segment.bases)]
        yield Run(segment, sized, places), 0 if step.is_inner else segment.wave_count


class _Launch(Command):
    """One run of a recording, and the executor of that.

    A fault does not stop the kernels after it. They stay in bounds, and their results are dropped.
    """

    def __init__(
        self, recording: _Recording, sizes: Sequence[int], memories: Sequence[GpuMemory]
    ) -> None:
        super().__init__(memories, [memories[number] for number in recording.written])
        self.progress = self._last_wave = -1
        self._recording, self._steps = recording, _steps(recording.script, sizes, memories)
        self._next: tuple[Run, int] | Condition | None = None
        self._operation: Operation | None = None
        self._is_over = False

    def proceed(self, operation: Operation) -> bool:
        if self._operation is None and not self._is_over:
            self._operation, self.priority = operation, operation.priority
            self._recording.queue.put(self, operation.awaiting_loop())
            operation.note_queued()
        if self._is_over and self.error is not None:
            raise self.error
        return self._is_over

    def encode(self, batch: Batch) -> Encoded:
        if isinstance(self._next, Condition) and self.received:
            self._next.holds, self._next = bool(self.received.pop().any()), None
        step = self._next or next(self._steps, None)
        if isinstance(step, Condition):
            self._next = step
            batch.read(self, self.reads[step.place.binding], step.place.offset, 1)
            return Encoded.QUESTION
        if step is not None:
            batch.run(self, step[0])
            self._last_wave += step[1]
            self._next = next(self._steps, None)
        return Encoded.ALL if self._next is None else Encoded.PART

    def submitted(self) -> None:
        self.progress = self._last_wave

    def note_fault(self, check: int, index: int, size: int) -> None:
        if (where := self._recording.checks[check]) is not None:
            self.error = out_of_range(where, index, size)
        else:
            self.error = InputError(
                "a kernel needs more than the 65,535 steps of loops that llvmpipe allows a thread: "
                "use smaller inputs, or another adapter"
            )

    def finish(self, flight: Flight | None) -> None:
        if (operation := self._operation) is not None:
            operation.wake()
            if flight is not None and flight.started:
                operation.batch = flight.started, flight.batch.launch_count
                is_first = next(iter(flight.commands)) is self
                for observer in operation.device_state.observers if is_first else ():
                    observer.performed(operation, "GPU submission", flight.started, flight.ended)
        self._steps, self._next = iter(()), None
        self.orphan()

    def stop(self) -> bool:
        self.is_cancelled = True
        if not self.is_in_flight:
            self.orphan()
        return self._is_over

    def is_reading(self) -> bool:
        """Its kernels read only the GPU's own copies."""
        return False

    def orphan(self) -> None:
        self._is_over, self._operation = True, None
