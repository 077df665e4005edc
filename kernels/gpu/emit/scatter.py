"""Scatters. Where indices collide, the result is that of writing the elements in order."""

import numpy as np

from ....scheduler.ir import dims
from ....scheduler.ir.dims import Dim, ceildiv
from ....scheduler.ir.indexing import (
    Index,
    delinearize,
    linearize,
    symbols_in,
    through_views,
    variables,
)
from ....scheduler.ir.program import Block, DType
from ..launch_table import Header
from ..wgsl.elements import Elements
from ..wgsl.numbers import apply, to_words
from .kernel import Kernel, is_at_most

FEW_COLLISIONS = 64
_WORD = np.dtype(np.uint32)


def scatter_kernel(body: Block) -> Kernel:
    serial, store = SerialScatter(body), body.ops[-1]
    combine, dtype = store.attrs.get("combine"), store.operands[0].dtype
    if is_at_most(serial.turns, FEW_COLLISIONS):
        return serial
    if combine is None:
        return LastWins(body)
    return AtomicSum(body) if combine == "add" and _has_atomic_add(dtype) else serial


def _has_atomic_add(dtype: DType) -> bool:
    return dtype.kind in "iu" and dtype.itemsize >= 4


class SerialScatter(Kernel):
    """Elements that differ along an axis which the target follows cannot collide, and get threads
    of their own. Each thread goes through the other axes in order.
    """

    def __init__(self, body: Block) -> None:
        super().__init__(body)
        shape, followed = self.store.operands[1].shape, self.store.attrs["axes"]
        self._apart = [size if axis in followed else 1 for axis, size in enumerate(shape)]
        self._in_turn = [1 if axis in followed else size for axis, size in enumerate(shape)]
        self.turns = dims.product(self._in_turn)
        self.phases = [ceildiv(dims.product(self._apart), self.threads)]

    def write(self, elements: Elements, workgroup: Dim) -> None:
        (target, patch, *_), shader = self.store.operands, elements.shader
        item, conditions = self.own_item(elements, workgroup, dims.product(self._apart))
        with shader.when(*conditions), shader.loop(self.turns) as turn:
            parts = delinearize(item, self._apart), delinearize(turn, self._in_turn)
            index = tuple(a + b for a, b in zip(*parts, strict=True))
            value, (at, inside) = (
                elements.element(patch, index),
                elements.positions(self.store, index),
            )
            with shader.when(*inside):
                offset = linearize(at, target.shape)
                if (combine := self.store.attrs.get("combine")) is not None:
                    old = elements.memory.load(target, offset, target.dtype)
                    value = shader.let(apply(combine, target.dtype, [old, value]))
                elements.memory.store(target, offset, target.dtype, value)


class _ParallelScatter(Kernel):
    """A thread for each element."""

    def __init__(self, body: Block) -> None:
        super().__init__(body)
        self.target, self.patch, *self.lookups = self.store.operands
        self.phases = [ceildiv(self.patch.tensor.size, self.threads)]

    def write(self, elements: Elements, workgroup: Dim) -> None:
        item, conditions = self.own_item(elements, workgroup, self.patch.tensor.size)
        with elements.shader.when(*conditions):
            index = delinearize(item, self.patch.shape)
            value = elements.element(self.patch, index)
            at, inside = elements.positions(self.store, index)
            with elements.shader.when(*inside):
                self.put(elements, index, at, value)

    def put(self, elements: Elements, index: Index, at: Index, value: str) -> None:
        raise NotImplementedError


class AtomicSum(_ParallelScatter):
    """Integers add up to the same in any order."""

    def __init__(self, body: Block) -> None:
        super().__init__(body)
        self.atomic = [self.target]

    def put(self, elements: Elements, index: Index, at: Index, value: str) -> None:
        memory, dtype = elements.memory, self.target.dtype
        words, _ = memory.words_of(linearize(at, self.target.shape), dtype)
        carry = "0u"
        for word, bits in zip(words, to_words(value, dtype), strict=True):
            old = memory.atomically("Add", self.target, word, f"{bits} + {carry}")
            carry = f"u32({old} + {bits} < {old})"


class LastWins(_ParallelScatter):
    """Three phases clear a mark for each place that is named, raise it to the number of the last
    element that names it, and let that element write.
    """

    def __init__(self, body: Block) -> None:
        super().__init__(body)
        index, followed = variables("i", self.patch.shape), self.store.attrs["axes"]
        varying = symbols_in([d for each in self.lookups for d in through_views(each, index)[1]])
        # Places that differ only along an axis that no index depends on share their mark.
        self._marked = [
            axis
            for axis, source in enumerate(followed)
            if source < 0 or not varying.isdisjoint(dims.symbols(index[source]))
        ]
        self.workspace = dims.product(self.target.shape[a] for a in self._marked) * _WORD.itemsize
        self.phases = [*self.phases] * 3

    def put(self, elements: Elements, index: Index, at: Index, value: str) -> None:
        shader, memory, target = elements.shader, elements.memory, self.target
        place = linearize([at[a] for a in self._marked], [target.shape[a] for a in self._marked])
        order = [0 if axis in self.store.attrs["axes"] else each for axis, each in enumerate(index)]
        number = f"u32({shader.number(linearize(order, self.patch.shape))})"
        marks, phase = self.body.arguments[-1], f"word({Header.PHASE})"
        with shader.when(f"{phase} == 0"):
            memory.store(marks, place, _WORD, "0u")
        with shader.when(f"{phase} > 0"):
            last = memory.atomically("Max", marks, shader.number(place), number)
            with shader.when(f"{phase} == 2", f"{last} == {number}"):
                memory.store(target, linearize(at, target.shape), target.dtype, value)
