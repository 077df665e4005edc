"""Straight runs of dispatches, and the rows of their launch tables for a call's sizes."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ...errors import CompileError, InputError, OutOfMemory
from ...scheduler.ir import dims
from ...scheduler.ir.commands import place_of
from ...scheduler.ir.dims import Dim, Symbol
from ...scheduler.ir.program import Array, Function, Op, Value, symbols_of
from .adapters import Gpu
from .emit.generate import generate
from .heap import GpuMemory
from .launch_table import Row
from .uploads import Weights

MAX_EXTENT = 2**31 - 1
MAX_CACHED_SIZES = 256


def _evaluator(sizes: Sequence[Dim], symbols: Sequence[Symbol]) -> Callable[..., list[int]]:
    names, computed = {name: f"s{n}" for n, name in enumerate(symbols)}, dict[dims.Atom, str]()
    values = ", ".join(dims.to_python(size, names.__getitem__, computed) for size in sizes)
    function: Callable[..., list[int]] = eval(f"lambda {', '.join(names.values())}: [{values}]")
    return function


class CompiledKernel:
    def __init__(self, gpu: Gpu, executable: Function, may_halve: bool) -> None:
        self.code = code = generate(executable, gpu.target, may_halve)
        if code.slot_count > gpu.target.max_slots:
            raise CompileError(
                f"the kernel {executable.name} needs {code.slot_count} bindings for its large "
                f"tensors, but this adapter has {gpu.target.max_slots}"
            )
        self.pipeline = gpu.pipeline(code.source, code.slot_count)
        self.bindings = executable.body.arguments
        self.row_words = Row.WORDS + len(code.pieces) + len(code.parameters)
        symbols = [name for size in executable.attrs["sizes"] for name in size.symbols]
        self._name, self._max_bytes = executable.name, gpu.target.max_piece_bytes
        self._parts = [
            _evaluator(part, symbols)
            for part in (
                code.plan.phases,
                code.parameters,
                code.extents,
                [piece.nbytes for piece in code.pieces],
                [code.plan.work],
            )
        ]
        self.sized = lru_cache(MAX_CACHED_SIZES)(self._sized)

    def _sized(self, *sizes: int) -> tuple[list[int], list[int], int]:
        """The items of each phase, the parameters, and the work."""
        items, parameters, extents, nbytes, (work,) = (part(*sizes) for part in self._parts)
        if any(items) and max(nbytes) > self._max_bytes:
            raise OutOfMemory(
                f"the kernel {self._name} needs a tensor of {max(nbytes)} bytes, but the largest "
                f"that this adapter can bind has {self._max_bytes}"
            )
        if any(items) and max(extents) > MAX_EXTENT:
            raise InputError(
                f"the kernel {self._name} would count to {max(extents)}, but a GPU's kernels "
                f"count only to {MAX_EXTENT}"
            )
        return items, [value % 2**32 for value in parameters], work


class Dispatch(NamedTuple):
    kernel: CompiledKernel
    words: slice
    """Its row, among the segment's words."""
    operands: slice
    """Among the segment's."""
    phases: range
    """Among the segment's counts of items."""
    first_check: int


class Sized(NamedTuple):
    words: Array
    """The rows. An address is still in bytes, and unless it is a weight's, from its base."""
    items: Array
    work: int


class Segment:
    """`bases` are the bindings and loop variables that its operands lie in."""

    def __init__(
        self,
        waves: Sequence[Sequence[Op]],
        kernel_of: Callable[[Op], CompiledKernel],
        weights: Weights,
        checks: list[str | None],
    ) -> None:
        """It adds its `checks`. None stands for that of a driver's limit on loops."""
        ops, self.wave_count = [op for wave in waves for op in wave], len(waves)
        self.symbols = sorted({*symbols_of(ops), *self._offset_symbols(ops)})
        self.dispatches: list[Dispatch] = []
        self._weights: list[GpuMemory] = []
        bases: dict[Value, int] = {}
        sizes: list[Dim] = []
        operands: list[tuple[int, int, int]] = []
        words = phases = 0
        for op in ops:
            kernel, first = kernel_of(op), len(operands)
            sizes += op.attrs["sizes"]
            for number, (binding, start, _) in enumerate(kernel.code.pieces):
                operand = op.operands[kernel.bindings.index(binding)]
                (base, offset), word = place_of(operand), words + Row.WORDS + number
                if (constant := base.made_by("constant")) is None:
                    operands.append((word, bases.setdefault(base, len(bases)), 0))
                else:
                    is_halved = binding is kernel.code.plan.half_weight
                    columns = dims.evaluate(operand.shape[-1], {}) if is_halved else 0
                    memory = weights.memory_of(constant.attrs["value"], columns)
                    self._weights.append(memory)
                    assert memory.chunk is not None
                    operands.append((word, -1, memory.chunk.number))
                    offset += memory.offset
                sizes.append(offset + start)
            row, count = slice(words, words + kernel.row_words), len(kernel.code.plan.phases)
            own = slice(first, len(operands)), range(phases, phases + count)
            self.dispatches.append(Dispatch(kernel, row, *own, len(checks)))
            checks += (*op.attrs.get("checks", ()), None)
            words, phases = row.stop, phases + count
        self.bases = list(bases)
        self.address_words, self.base_numbers, self.weight_chunks = (
            np.array(operands, np.int64).reshape(-1, 3).T
        )
        """For each operand. A weight has the base -1, and any other the chunk 0."""
        self._size_counts = [len(op.attrs["sizes"]) for op in ops]
        self._evaluate = _evaluator(sizes, self.symbols)
        self.sized = lru_cache(MAX_CACHED_SIZES)(self._sized)

    @staticmethod
    def _offset_symbols(ops: Sequence[Op]) -> set[Symbol]:
        return {name for op in ops for v in op.operands for name in dims.symbols(place_of(v)[1])}

    def _sized(self, *sizes: int) -> Sized:
        values, at = self._evaluate(*sizes), 0
        words, items, work = list[int](), list[int](), 0
        for dispatch, count in zip(self.dispatches, self._size_counts, strict=True):
            counts, parameters, more = dispatch.kernel.sized(*values[at : at + count])
            stop = at + count + len(dispatch.kernel.code.pieces)
            words += (*[0] * Row.WORDS, *values[at + count : stop], *parameters)
            items += counts
            work, at = work + more, stop
        return Sized(np.array(words, np.int64), np.array(items, np.int64), work)
