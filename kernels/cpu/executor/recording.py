"""Records a command buffer as the tables that the native executor walks."""

import functools
from array import array
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from ....errors import OutOfMemory
from ....progress import report
from ....queues.memory.blocks import Block
from ....scheduler.ir import dims
from ....scheduler.ir.commands import bind_sizes, place_of, violation, work_of
from ....scheduler.ir.dims import MAX_WORD, Dim
from ....scheduler.ir.program import Array, Function, Op, Program, Value
from ...codegen.compiler import Library
from ...codegen.launch_args import MAX_WAVE, Argument, LaunchArgs
from ...codegen.levels import host
from ..emit.generate import strips_of
from ..emit.tiles import Strip
from ..emit.winograd import transform_weight
from ..passes.plan import Kind, Plan, main_op
from ..passes.products import weight_operands
from ..passes.titles import title_of
from .commands import CommandList, Wave
from .slots import Slots, compile_sizes
from .tables import Dispatch

WORK_PER_WEIGHT_BYTE = 8
"""Fetching a byte of a weight takes about as long as this much arithmetic, however few the rows."""


class Form:
    """A constant as kernels read it. It keeps its sources, whose addresses identify it."""

    def __init__(self, sources: Sequence[Array], strip: Strip | None, winograd: bool) -> None:
        if strip is None:
            form: Array | Block = np.ascontiguousarray(sources[0])
            memory = np.asarray(form)
        else:
            matrix = transform_weight(*sources) if winograd else sources[0]
            form = strip.pack(matrix, *sources[1:])
            memory = form.bytes
        self.address: int = memory.ctypes.data
        self.end = self.address + memory.nbytes
        self._held = sources, form


# Constants are never written, so a module shares these with one that it was inlined into.
_forms: WeakValueDictionary[tuple[object, ...], Form] = WeakValueDictionary()


class Weights:
    """The constants of one module, in the forms that its kernels read, each made once."""

    def __init__(self) -> None:
        self._held: set[Form] = set()

    def form(self, *arrays: Array, strip: Strip | None = None, winograd: bool = False) -> Form:
        """One array made contiguous, or else those of a weight packed in strips of one kind."""
        places = ((a.__array_interface__["data"][0], a.shape, a.strides, a.dtype) for a in arrays)
        key = (*places, strip, winograd)
        if (form := _forms.get(key)) is None:
            report("preparing weights")
            form = _forms[key] = Form(arrays, strip, winograd)
        self._held.add(form)
        return form


class _Step(NamedTuple):
    """One phase of a dispatch."""

    dispatch: Op
    phase: int
    first_check: int
    work: Dim


class NativeRecording:
    def __init__(
        self, commands: Function, program: Program, weights: Weights, kernels: Mapping[str, Library]
    ) -> None:
        self.checks: list[str] = []
        self._dispatches: dict[int, Op] = {}
        self._program, self._weights, self._kernels = program, weights, kernels
        self._held: list[object] = []
        self._fetching = 0
        self._sizes, self._slots = commands.attrs["sizes"], Slots()
        for binding in commands.body.arguments:
            self._slots.of(binding)
        listed = CommandList(self._slots, self._address, self._waves)
        work = listed.block(commands.body, is_outermost=True)
        self._requires = listed.requires
        self._all_work = compile_sizes([work], self._sizes) if listed.is_bounded else None
        header: list[Dim] = [0] * LaunchArgs.VALUES
        header[LaunchArgs.RECORDING] = header[LaunchArgs.COMMAND] = self._table(listed.words())
        header[LaunchArgs.WORK], header[LaunchArgs.PROGRESS] = commands.attrs["work"], -1
        self._words = compile_sizes([*header, *self._slots.first_values], self._sizes)

    @functools.cached_property
    def dispatches(self) -> dict[int, tuple[str, str]]:
        """The title and source location of each dispatch, by the address of its record."""
        return {
            at: (title_of(op, self._program), op.location) for at, op in self._dispatches.items()
        }

    def launch_args(self, sizes: Sequence[int]) -> "array[int]":
        """The words of a launch for one submission, but for its bindings."""
        words = self._words(*sizes)
        if words[LaunchArgs.WORK] > MAX_WORD:
            raise OutOfMemory(
                f"with the sizes {list(sizes)}, the work of this call cannot be counted in 64 bits"
            )
        try:
            return array("q", words)
        except OverflowError:  # Such words belong to a branch that these sizes rule out.
            return array("q", [word if abs(word) <= MAX_WORD else 0 for word in words])

    def takes_less_than(self, work: int, sizes: Sequence[int]) -> bool:
        """Whether a launch surely does, with all the steps of its loops."""
        return self._all_work is not None and self._all_work(*sizes)[0] < work

    def violation(self, number: int, sizes: Sequence[int]) -> Exception:
        return violation(self._requires[number], bind_sizes(self._sizes, sizes))

    def _table(self, words: Sequence[int]) -> int:
        table = array("q", words)
        self._held.append(table)
        return table.buffer_info()[0]

    def _address(self, operand: Value) -> list[int]:
        base, offset = place_of(operand)
        if base.op is not None and base.op.name == "constant":
            assert isinstance(offset, int)
            return [
                LaunchArgs.ZERO,
                LaunchArgs.ZERO,
                self._weights.form(base.op.attrs["value"]).address + offset,
            ]
        return [self._slots.of(base), self._slots.of_size(offset), 0]

    def _waves(self, wave: list[Op]) -> Iterator[Wave]:
        for rounds, steps in self._steps(wave):
            self._fetching = 0
            table = self._table([word for step in steps for word in self._record(step)])
            for place, (dispatch, *_) in enumerate(steps):
                self._dispatches[table + 8 * Dispatch.WORDS * place] = dispatch
            work = dims.total(step.work for step in steps if step.phase == 0)
            yield Wave(len(steps), table, work, self._fetching, rounds)

    def _steps(self, wave: list[Op]) -> Iterator[tuple[Dim, list[_Step]]]:
        """A wave as the executor's waves: one for each phase and number of rounds, or several."""
        phases: dict[tuple[int, Dim], list[_Step]] = {}
        for dispatch in wave:
            executable = self._program.functions[dispatch.attrs["entry"]]
            plan = Plan.of(executable)
            pairs = zip(executable.attrs["sizes"], dispatch.attrs["sizes"], strict=True)
            rounds = dims.substitute(plan.rounds, {s: n for dim, n in pairs for s in dim.symbols})
            work = work_of(dispatch, self._program)
            for phase in range(plan.phases):
                # The last phases are the ones that always have work, so they run together.
                phases.setdefault((phase - plan.phases, rounds), []).append(
                    _Step(dispatch, phase, len(self.checks), work)
                )
            self.checks += dispatch.attrs.get("checks", ())
        for (_, rounds), steps in sorted(phases.items(), key=lambda item: item[0][0]):
            for start in range(0, len(steps), MAX_WAVE):
                yield rounds, steps[start : start + MAX_WAVE]

    def _record(self, step: _Step) -> list[int]:
        executable = self._program.functions[step.dispatch.attrs["entry"]]
        body, plan = executable.body, Plan.of(executable)
        kernel = self._kernels[executable.name]
        operands = dict(zip(body.arguments, step.dispatch.operands, strict=True))
        arguments = [0] * Argument.BINDINGS
        arguments[Argument.FIRST_CHECK], arguments[Argument.PHASE] = step.first_check, step.phase
        grain = columns = 1
        if plan.kind in (Kind.PACKED, Kind.WINOGRAD, Kind.BYTEWISE):
            grain, columns = plan.block[0], dims.evaluate(plan.workgroups[1], {})
            for unread in self._pack(executable, operands, arguments):
                del operands[unread]
        headers = self._stage_headers(executable, operands) if plan.kind is Kind.BLOCK else []
        for binding in body.arguments:
            nowhere = [int(LaunchArgs.ZERO)] * 3
            arguments += self._address(operands[binding]) if binding in operands else nowhere
        arguments += [self._slots.of_size(size) for size in step.dispatch.attrs["sizes"]]
        entries = kernel.addresses["units"], kernel.addresses["run"]
        work = self._slots.of_size(step.work)
        return [*entries, grain, columns, self._table(arguments + headers), work]

    def _stage_headers(self, block: Function, operands: dict[Value, Value]) -> list[int]:
        """The words before `BINDINGS`, for each stage. Its small weight stays bound too."""
        words = []
        for stage in block.body.ops:
            executable, header = (
                self._program.functions[stage.attrs["entry"]],
                [0] * Argument.BINDINGS,
            )
            if Plan.of(executable).kind is Kind.PACKED:
                bound = zip(executable.body.arguments, stage.operands, strict=True)
                self._pack(executable, {inner: operands[outer] for inner, outer in bound}, header)
            words += header
        return words

    def _pack(
        self, executable: Function, operands: dict[Value, Value], words: list[int]
    ) -> set[Value]:
        """Put the packed weight in `words`. Gives the bindings that are read only in that form."""
        body, product = executable.body, main_op(executable.body)
        assert product is not None
        source, arrays, unread = product.operands[0], [], set()
        for loaded in weight_operands(product):
            assert loaded.op is not None
            binding = loaded.op.operands[0]
            constant = place_of(operands[binding])[0].op
            assert constant is not None
            arrays.append(constant.attrs["value"])
            if sum(op.operands.count(loaded) + op.operands.count(binding) for op in body.ops) == 2:
                unread.add(binding)
        winograd = Plan.of(executable).kind is Kind.WINOGRAD
        form = self._weights.form(
            *arrays, strip=strips_of(executable, host())[0], winograd=winograd
        )
        words[Argument.PACKED], words[Argument.PACKED_END] = form.address, form.end
        if product.name == "conv":
            self._held.append(zeros := np.zeros(dims.evaluate(source.shape[-1], {}), source.dtype))
            words[Argument.ZEROS] = zeros.ctypes.data
        self._fetching += (form.end - form.address) * WORK_PER_WEIGHT_BYTE
        return unread
