"""Which word of a launch holds what."""

from collections.abc import Hashable, Sequence
from types import CodeType

from ....scheduler.ir import dims
from ....scheduler.ir.dims import Dim
from ...codegen.launch_args import LaunchArgs


class Slots:
    """The words from `LaunchArgs.VALUES` on."""

    def __init__(self) -> None:
        self.first_values: list[Dim] = []
        self._slots: dict[Hashable, int] = {}

    def of(self, key: Hashable, first_value: Dim = 0) -> int:
        """The word for a binding, or for something that commands change, such as a counter."""
        if key not in self._slots:
            self._slots[key] = LaunchArgs.VALUES + len(self.first_values)
            self.first_values.append(first_value)
        return self._slots[key]

    def of_size(self, size: Dim) -> int:
        return self.of(size, size)

    def share(self, key: Hashable, other: Hashable) -> None:
        self._slots[key] = self.of(other)


def compile_sizes(words: Sequence[Dim], sizes: Sequence[Dim]) -> CodeType:
    """A lambda from the values of the symbols `sizes` to those of `words`."""
    names = {dims.as_symbol(size): f"s{number}" for number, size in enumerate(sizes)}
    computed: dict[dims.Atom, str] = {}
    body = "".join(dims.to_python(word, names.__getitem__, computed) + ", " for word in words)
    return compile(f"lambda {', '.join(names.values())}: ({body})", "<timelane sizes>", "eval")
