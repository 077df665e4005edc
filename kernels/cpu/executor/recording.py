"""Records a command buffer as the tables that the native executor walks."""

from array import array
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from ....errors import OutOfMemory
from ....queues.memory.blocks import Block
from ....scheduler.ir import dims
from ....scheduler.ir.commands import place_of, waves_of
from ....scheduler.ir.dims import Dim
from ....scheduler.ir.program import Array, Function, Op, Program, Value
from ...codegen.launch_args import MAX_WAVE, Dispatch, LaunchArgs, Wave
from ..emit.generate import load_kernel, packed_matmul, strip_of
from ..emit.tiles import Strip, pack
from ..emit.winograd import transform_weight

WORK_PER_WEIGHT_BYTE = 8
"""Fetching a byte of a weight takes about as long as this much arithmetic, however few the rows."""


class _Form:
    """A constant as kernels read it. It keeps its source, whose address is what identifies it."""

    def __init__(self, source: Array, strip: Strip | None, winograd: bool) -> None:
        lines = transform_weight(source) if winograd else source
        form = pack(lines, strip) if strip else np.ascontiguousarray(lines)
        self.address: int = form.address if isinstance(form, Block) else form.ctypes.data
        self._held = source, form


# Constants are never written, so a module shares these with one that it was inlined into.
_forms: WeakValueDictionary[tuple[object, ...], _Form] = WeakValueDictionary()


class Weights:
    """The constants of one module, in the forms that its kernels read, each made once."""

    def __init__(self) -> None:
        self._held: set[_Form] = set()

    def address(self, value: Array, strip: Strip | None = None, winograd: bool = False) -> int:
        """Where `value` is: contiguous, or packed for a matmul in strips of one kind."""
        start = value.__array_interface__["data"][0]
        key = (start, value.shape, value.strides, value.dtype, strip, winograd)
        if (form := _forms.get(key)) is None:
            form = _forms[key] = _Form(value, strip, winograd)
        self._held.add(form)
        return form.address


class NativeRecording:
    def __init__(self, commands: Function, program: Program, weights: Weights) -> None:
        self.checks: list[str] = []
        self.dispatches: dict[int, tuple[str, str]] = {}
        """The kernel and source location of each dispatch, by the address of its record."""
        self.fixed_work = 0
        self._program, self._weights = program, weights
        self._held: list[object] = []
        self._bindings = {v: LaunchArgs.VALUES + n for n, v in enumerate(commands.body.arguments)}
        self._slots: dict[Dim, int] = {}
        words: list[int] = []
        for number, wave in enumerate(waves_of(commands)):
            for part in (wave[start : start + MAX_WAVE] for start in range(0, len(wave), MAX_WAVE)):
                before = self.fixed_work
                records = [word for dispatch in part for word in self._record(dispatch)]
                words += [len(part), table := self._table(records), number, -before]
                for place, dispatch in enumerate(part):
                    address = table + 8 * Dispatch.WORDS * place
                    self.dispatches[address] = (dispatch.attrs["entry"], dispatch.location)
        for place in range(Wave.FETCHING, len(words), Wave.WORDS):
            words[place] += self.fixed_work
        header: list[Dim] = [0] * LaunchArgs.VALUES
        header[LaunchArgs.RECORDING] = self._table([*words, *[0] * Wave.WORDS])
        header[LaunchArgs.WORK], header[LaunchArgs.PROGRESS] = commands.attrs["work"], -1
        launch = [*header, *[0] * len(self._bindings), *self._slots]
        self._words = _compile(launch, commands.attrs["sizes"])

    def launch_args(self, sizes: Sequence[int]) -> "array[int]":
        """The words of a launch for one submission, but for its bindings."""
        try:
            return array("q", self._words(*sizes))
        except OverflowError:
            raise OutOfMemory(
                f"with the sizes {list(sizes)}, the work of this call cannot be counted in 64 bits"
            ) from None

    def _table(self, words: Sequence[int]) -> int:
        table = array("q", words)
        self._held.append(table)
        return table.buffer_info()[0]

    def _slot(self, dim: Dim) -> int:
        return self._slots.setdefault(
            dim, LaunchArgs.VALUES + len(self._bindings) + len(self._slots)
        )

    def _address(self, operand: Value) -> list[int]:
        base, offset = place_of(operand)
        if base.op is not None:
            assert isinstance(offset, int)
            return [
                LaunchArgs.ZERO,
                LaunchArgs.ZERO,
                self._weights.address(base.op.attrs["value"]) + offset,
            ]
        return [self._bindings[base], self._slot(offset), 0]

    def _record(self, dispatch: Op) -> list[int]:
        executable = self._program.functions[dispatch.attrs["entry"]]
        body, attrs = executable.body, executable.attrs
        kernel = load_kernel(executable, self._program.functions)
        self._held.append(kernel)
        operands = dict(zip(body.arguments, dispatch.operands, strict=True))
        grain = columns = 1
        packed = 0
        if (matmul := packed_matmul(executable)) is not None:
            loaded = matmul.operands[1]
            assert loaded.op is not None
            binding = loaded.op.operands[0]
            constant = place_of(operands[binding])[0].op
            assert constant is not None
            weight = constant.attrs["value"]
            packed = self._weights.address(weight, strip_of(executable), "winograd" in attrs)
            grain, columns = attrs["block"][0], attrs["workgroups"][1]
            self.fixed_work += weight.nbytes * WORK_PER_WEIGHT_BYTE
            if sum(op.operands.count(loaded) + op.operands.count(binding) for op in body.ops) == 2:
                del operands[binding]  # Only its packed form is read.
        arguments = [len(self.checks), packed]
        for binding in body.arguments:
            unread = [int(LaunchArgs.ZERO)] * 3
            arguments += self._address(operands[binding]) if binding in operands else unread
        arguments += [self._slot(size) for size in dispatch.attrs["sizes"]]
        self.checks += dispatch.attrs.get("checks", ())
        return [
            kernel.addresses["units"],
            kernel.addresses["run"],
            grain,
            columns,
            self._table(arguments),
        ]


def _compile(words: Sequence[Dim], sizes: Sequence[Dim]) -> Any:
    names = {dims.as_symbol(size): f"s{number}" for number, size in enumerate(sizes)}
    body = ", ".join(dims.to_python(word, names.__getitem__) for word in words)
    return eval(f"lambda {', '.join(names.values())}: ({body})")
