"""Writes a command buffer as the tables that the native executor walks."""

import math
from array import array
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ....scheduler.ir import dims
from ....scheduler.ir.commands import place_of, work_of
from ....scheduler.ir.dims import Dim
from ....scheduler.ir.program import Function, Op, Program, Value, walk
from ...codegen.launch_args import MAX_WAVE, Argument, LaunchArgs
from ...codegen.linking import Image
from ...codegen.sizes import ceildiv
from ...codegen.target import Target
from ..emit.generate import gemms_of
from ..gemm.quantized import QuantizedProduct
from ..packing import InPanels, InPlace
from ..passes.plan import KernelKind, KernelPlan, main_op
from ..passes.products import weight_operands, weight_shape
from .commands import CommandList, Wave
from .recording import CommandTable, End, Export, Place, Weight
from .slots import Slots, compile_sizes
from .tables import Dispatch

WORK_PER_WEIGHT_BYTE = 8
"""Fetching a byte of a weight takes about as long as this much arithmetic, however few the rows."""


class _Address(int):
    """So many bytes after a `place`."""

    place: Place


def _address_of(place: Place, offset: int = 0) -> int:
    address = _Address(offset)
    address.place = place
    return address


class _DispatchPhase(NamedTuple):
    """One phase of a dispatch."""

    dispatch: Op
    phase: int
    first_check: int
    work: Dim


class CommandTableWriter:
    def __init__(
        self, commands: Function, program: Program, target: Target, kernels: Mapping[str, Image]
    ) -> None:
        self._commands, self._program, self._target = commands, program, target
        self._kernels, self._slots, self._fetching = kernels, Slots(), 0
        self._words: list[int] = []
        self._checks: list[str] = []
        self._dispatches: dict[int, Op] = {}

    def write(self) -> CommandTable:
        commands, words = self._commands, self._words
        for binding in commands.body.arguments:
            self._slots.of(binding)
        listed = CommandList(self._slots, self._address, self._waves)
        work, sizes = listed.block(commands.body, is_outermost=True), commands.attrs["sizes"]
        first_command = self._table(listed.words()) // 8
        header: list[Dim] = [0] * LaunchArgs.VALUES
        header[LaunchArgs.WORK], header[LaunchArgs.PROGRESS] = commands.attrs["work"], -1
        numbers = {op: number for number, op in enumerate(walk(commands.body))}
        return CommandTable(
            name=commands.name,
            words=array("q", words),
            places=[(at, word.place) for at, word in enumerate(words) if type(word) is _Address],
            first_command=first_command,
            sizes=sizes,
            launch_words=compile_sizes([*header, *self._slots.first_values], sizes),
            all_work=compile_sizes([work], sizes) if listed.is_bounded else None,
            checks=self._checks,
            requires=listed.requires,
            dispatches={word: numbers[op] for word, op in self._dispatches.items()},
        )

    def _table(self, words: Sequence[int]) -> int:
        address = _address_of(None, 8 * len(self._words))
        self._words += words
        return address

    def _address(self, operand: Value) -> list[int]:
        base, offset = place_of(operand)
        if (constant := base.made_by("constant")) is not None:
            assert isinstance(offset, int)
            address = _address_of(Weight([constant.attrs["value"]]), offset)
            return [LaunchArgs.ZERO, LaunchArgs.ZERO, address]
        return [self._slots.of(base), self._slots.of_size(offset), 0]

    def _waves(self, wave: list[Op]) -> Iterator[Wave]:
        for rounds, steps in self._steps(wave):
            self._fetching = 0
            table = self._table([word for step in steps for word in self._record(step)])
            for place, (dispatch, *_) in enumerate(steps):
                self._dispatches[table // 8 + Dispatch.WORDS * place] = dispatch
            work = dims.total(step.work for step in steps if step.phase == 0)
            yield Wave(len(steps), table, work, self._fetching, rounds)

    def _steps(self, wave: list[Op]) -> Iterator[tuple[Dim, list[_DispatchPhase]]]:
        """A wave as the executor's waves: one for each phase and number of rounds, or several."""
        phases: dict[tuple[int, Dim], list[_DispatchPhase]] = {}
        for dispatch in wave:
            executable = self._program.functions[dispatch.attrs["entry"]]
            plan = KernelPlan.of(executable)
            pairs = zip(executable.attrs["sizes"], dispatch.attrs["sizes"], strict=True)
            rounds = dims.substitute(plan.rounds, {s: n for dim, n in pairs for s in dim.symbols})
            work = work_of(dispatch, self._program)
            for phase in range(plan.phases):
                # The last phases are the ones that always have work, so they run together.
                phases.setdefault((phase - plan.phases, rounds), []).append(
                    _DispatchPhase(dispatch, phase, len(self._checks), work)
                )
            self._checks += dispatch.attrs.get("checks", ())
        for (_, rounds), steps in sorted(phases.items(), key=lambda item: item[0][0]):
            for start in range(0, len(steps), MAX_WAVE):
                yield rounds, steps[start : start + MAX_WAVE]

    def _record(self, step: _DispatchPhase) -> list[int]:
        executable = self._program.functions[step.dispatch.attrs["entry"]]
        body, plan = executable.body, KernelPlan.of(executable)
        kernel = self._kernels[executable.name]
        operands = dict(zip(body.arguments, step.dispatch.operands, strict=True))
        arguments = [0] * Argument.BINDINGS
        arguments[Argument.FIRST_CHECK], arguments[Argument.PHASE] = step.first_check, step.phase
        grain = columns = 1
        if plan.kind in (KernelKind.PACKED, KernelKind.WINOGRAD, KernelKind.INT8):
            grain, columns = plan.block[0], dims.evaluate(plan.workgroups[1], {})
            for unread in self._pack(executable, operands, arguments):
                del operands[unread]
        headers = self._stage_headers(executable, operands) if plan.kind is KernelKind.BLOCK else []
        for binding in body.arguments:
            nowhere = [int(LaunchArgs.ZERO)] * 3
            arguments += self._address(operands[binding]) if binding in operands else nowhere
        arguments += [self._slots.of_size(size) for size in step.dispatch.attrs["sizes"]]
        entries = (_address_of(Export(kernel, name)) for name in ("units", "run"))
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
            if KernelPlan.of(executable).kind is KernelKind.PACKED:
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
        gemm = gemms_of(executable, self._target)[0]
        packing, (*taps, channels, columns) = gemm.packing, weight_shape(product)
        steps = gemm.k_steps(math.prod(taps) * channels)
        plan = KernelPlan.of(executable)
        if isinstance(packing, InPanels) and plan.kind is KernelKind.WINOGRAD:
            packing, steps = packing._replace(is_winograd=True), 16 * channels
        if quantized := QuantizedProduct.of(product, plan.panel, self._target):
            packing = quantized.packing
        if quantized or plan.kind is KernelKind.WINOGRAD:
            words[Argument.UNPACKED] = _address_of(Weight(arrays, InPlace()))
        weight = Weight(arrays, packing)
        words[Argument.PACKED] = _address_of(weight)
        words[Argument.PACKED_END] = _address_of(End(weight))
        if product.name == "conv":
            zeros = np.zeros(dims.evaluate(source.shape[-1], {}), source.dtype)
            words[Argument.ZEROS] = _address_of(Weight([zeros]))
        nbytes = ceildiv(columns, gemm.panel.width) * gemm.panel.nbytes(steps)
        self._fetching += nbytes * WORK_PER_WEIGHT_BYTE
        return unread
