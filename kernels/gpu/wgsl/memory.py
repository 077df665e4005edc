"""How a kernel reads and writes its bindings.

Each lies somewhere in a large buffer of words, which is bound to a *slot*. One of a fixed size that
is more than a slot can show has several *pieces*. If a kernel has more pieces than the adapter has
slots, those that it only reads share the rest, and each read chooses among them.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from ....scheduler.ir.dims import Dim, ceildiv
from ....scheduler.ir.program import DType, Value
from ..launch_table import Fault, Header, Row
from .numbers import from_words, to_words
from .shader import Shader

_REPORT = f"""@group(1) @binding(1) var<storage, read_write> faults: array<atomic<i32>>;
fn report(launch: i32, check: i32, size: i32, index: vec2<u32>) {{
    let fault = word(launch + {Row.FAULT});
    let number = word({Header.FIRST_CHECK}) + check + 1;
    if atomicOr(&faults[fault + {Fault.CLAIMED}], 1) == 0 {{
        atomicStore(&faults[fault + {Fault.CHECK}], number);
        atomicStore(&faults[fault + {Fault.SIZE}], size);
        atomicStore(&faults[fault + {Fault.INDEX_LOW}], i32(index.x));
        atomicStore(&faults[fault + {Fault.INDEX_HIGH}], i32(index.y));
    }}
}}"""


class Piece(NamedTuple):
    binding: Value
    start: int
    nbytes: Dim


def pieces_of(binding: Value, max_bytes: int) -> list[Piece]:
    if not isinstance(nbytes := binding.tensor.nbytes, int) or not max_bytes < nbytes < 2**31:
        return [Piece(binding, 0, nbytes)]
    return [Piece(binding, at, min(nbytes - at, max_bytes)) for at in range(0, nbytes, max_bytes)]


class Memory:
    def __init__(
        self,
        shader: Shader,
        pieces: Sequence[Piece],
        written: Collection[Value],
        atomic: Collection[Value],
        max_slots: int,
    ) -> None:
        """Threads may share the words of an `atomic` binding, as they do those of a narrow one."""
        self._shader, self._pieces = shader, pieces
        self._atomic = {*atomic, *(each for each in written if each.dtype.itemsize < 4)}
        fits = len(pieces) <= max_slots
        self.fixed = [n for n, piece in enumerate(pieces) if fits or piece.binding in written]
        """The pieces with a slot of their own, in the order of the slots."""
        self.slot_count = len(pieces) if fits else max(max_slots, len(self.fixed) + 1)
        for slot in range(self.slot_count):
            is_atomic = slot < len(self.fixed) and pieces[self.fixed[slot]].binding in self._atomic
            type = f"array<{'atomic<u32>' if is_atomic else 'u32'}>"
            line = f"@group(0) @binding({slot}) var<storage, read_write> slot{slot}: {type};"
            shader.declarations[line] = None
        if shared := range(len(self.fixed), self.slot_count):
            cases = "".join(f"if slot == {n} {{ return slot{n}[at]; }} " for n in shared[1:])
            last = f"return slot{shared[0]}[at];"
            shader.declarations[f"fn read(slot: i32, at: i32) -> u32 {{ {cases}{last} }}"] = None

    def _cells(self, binding: Value, word: str) -> Iterator[str]:
        """A word of a binding, inside a branch for each piece that it may be in."""
        shader = self._shader
        for number, (owner, start, nbytes) in enumerate(self._pieces):
            if owner is not binding:
                continue
            first = shader.row_word(Row.WORDS + number)
            own = f"{word} - {start // 4}" if start else word
            if number in self.fixed:
                cell = f"slot{self.fixed.index(number)}[{first} + {own}]"
            else:
                cell = f"read(word({Header.WORDS + number}), {first} + {own})"
            if nbytes == binding.tensor.nbytes:
                yield cell
            else:
                with shader.when(f"u32({own}) < u32({shader.number(ceildiv(nbytes, 4))})"):
                    yield cell

    def _read(self, binding: Value, word: str) -> str:
        result = self._shader.var("0u")
        for cell in self._cells(binding, word):
            bits = f"atomicLoad(&{cell})" if binding in self._atomic else cell
            self._shader.add(f"{result} = {bits};")
        return result

    def atomically(self, operation: str, binding: Value, word: str, bits: str) -> str:
        """Do one of WGSL's atomic operations, and give the word as it was."""
        old = self._shader.var("0u")
        for cell in self._cells(binding, word):
            self._shader.add(f"{old} = atomic{operation}(&{cell}, {bits});")
        return old

    def words_of(self, offset: Dim, dtype: DType) -> tuple[list[str], str]:
        """The words that hold an element, and its first bit."""
        if dtype.itemsize >= 4:
            count = dtype.itemsize // 4
            return [self._shader.number(offset * count + n) for n in range(count)], "0u"
        at, in_word = self._shader.number(offset), 4 // dtype.itemsize
        shift = f"(u32({at}) & {in_word - 1}u) * {8 * dtype.itemsize}u"
        return [f"({at} >> {in_word // 2}u)"], shift

    def load(self, binding: Value, offset: Dim, dtype: DType) -> str:
        words, shift = self.words_of(offset, dtype)
        return self._shader.let(from_words([self._read(binding, w) for w in words], shift, dtype))

    def store(self, binding: Value, offset: Dim, dtype: DType, value: str) -> None:
        words, shift = self.words_of(offset, dtype)
        for word, bits in zip(words, to_words(value, dtype), strict=True):
            if dtype.itemsize < 4:
                # Other threads change only the other bits of the word.
                old = self._read(binding, word)
                new = f"insertBits({old}, {bits}, {shift}, {8 * dtype.itemsize}u)"
                self.atomically("Xor", binding, word, f"{old} ^ {new}")
            elif binding in self._atomic:
                self.atomically("Exchange", binding, word, bits)
            else:
                for cell in self._cells(binding, word):
                    self._shader.add(f"{cell} = {bits};")

    def report(self, check: int, size: str, index: Sequence[str]) -> None:
        """Fail the launch. `index` is the two words of an int64."""
        self._shader.declarations[_REPORT] = None
        self._shader.add(f"report(launch, {check}, {size}, vec2({', '.join(index)}));")
