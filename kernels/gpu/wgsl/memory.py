"""How a kernel reads and writes its bindings.

Each lies somewhere in a large buffer of words, which is bound to a *slot*. If a kernel has more
bindings than the adapter has slots, those that it only reads share the rest, and each read
chooses among them.
"""

from collections.abc import Collection, Sequence

from ....scheduler.ir.dims import Dim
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


class Memory:
    def __init__(
        self,
        shader: Shader,
        bindings: Sequence[Value],
        written: Collection[Value],
        atomic: Collection[Value],
        max_slots: int,
    ) -> None:
        """Threads may share the words of an `atomic` binding, as they do those of a narrow one."""
        self._shader, self._bindings = shader, list(bindings)
        self._atomic = {*atomic, *(each for each in written if each.dtype.itemsize < 4)}
        self.slot_count = min(len(bindings), max_slots)
        self.fixed = [b for b in bindings if b in written or len(bindings) <= max_slots]
        """Those with a slot of their own, in the order of the slots."""
        for slot in range(self.slot_count):
            is_atomic = slot < len(self.fixed) and self.fixed[slot] in self._atomic
            type = f"array<{'atomic<u32>' if is_atomic else 'u32'}>"
            line = f"@group(0) @binding({slot}) var<storage, read_write> slot{slot}: {type};"
            shader.declarations[line] = None
        if shared := range(len(self.fixed), self.slot_count):
            cases = "".join(f"if slot == {n} {{ return slot{n}[at]; }} " for n in shared[1:])
            last = f"return slot{shared[0]}[at];"
            shader.declarations[f"fn read(slot: i32, at: i32) -> u32 {{ {cases}{last} }}"] = None

    def _address(self, binding: Value, word: str) -> str:
        return f"{self._shader.row_word(Row.WORDS + self._bindings.index(binding))} + {word}"

    def cell(self, binding: Value, word: str) -> str:
        """A word of a binding that the kernel writes."""
        return f"slot{self.fixed.index(binding)}[{self._address(binding, word)}]"

    def _read(self, binding: Value, word: str) -> str:
        if binding not in self.fixed:
            slot = f"word({Header.WORDS + self._bindings.index(binding)})"
            return f"read({slot}, {self._address(binding, word)})"
        cell = self.cell(binding, word)
        return f"atomicLoad(&{cell})" if binding in self._atomic else cell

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
        shader, (words, shift) = self._shader, self.words_of(offset, dtype)
        for word, bits in zip(words, to_words(value, dtype), strict=True):
            cell = self.cell(binding, word)
            if dtype.itemsize < 4:
                # Other threads change only the other bits of the word.
                old = shader.let(f"atomicLoad(&{cell})")
                new = f"insertBits({old}, {bits}, {shift}, {8 * dtype.itemsize}u)"
                shader.add(f"atomicXor(&{cell}, {old} ^ {new});")
            elif binding in self._atomic:
                shader.add(f"atomicStore(&{cell}, {bits});")
            else:
                shader.add(f"{cell} = {bits};")

    def report(self, check: int, size: str, index: Sequence[str]) -> None:
        """Fail the launch. `index` is the two words of an int64."""
        self._shader.declarations[_REPORT] = None
        self._shader.add(f"report(launch, {check}, {size}, vec2({', '.join(index)}));")
