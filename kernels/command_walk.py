"""Follows the branches and loops of a command buffer, for a backend that does so in Python."""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from ..scheduler.ir import dims
from ..scheduler.ir.commands import bind_sizes, miss_of, place_of, steps_of, violation
from ..scheduler.ir.program import Block, Function, Op, Value, carried, walk

T = TypeVar("T")


class Place(NamedTuple):
    binding: int
    offset: int


@dataclass
class Condition:
    """Whoever is given this looks at its byte, and sets `holds` before asking for the next step."""

    place: Place
    holds: bool = False


class Straight(NamedTuple, Generic[T]):
    commands: T
    is_inner: bool
    """Whether it is inside a branch or a loop."""


class Script(Generic[T]):
    """A command buffer whose straight parts a backend has put in a form of its own."""

    def __init__(self, commands: Function, prepare: Callable[[list[list[Op]]], Iterable[T]]):
        """`prepare` takes waves that follow each other. A loop's body that has none still gets one
        empty wave, so that each of its steps can be stopped.
        """
        self.commands = commands
        self.requirements: dict[Block, list[Op]] = {}
        self.steps: dict[Block, list[T | Op]] = {}
        for block in (commands.body, *(each for op in walk(commands.body) for each in op.regions)):
            self.requirements[block] = [op for op in block.ops if op.name == "require"]
            steps = self.steps[block] = []
            found = steps_of(block)
            if block is not commands.body and all(isinstance(step, Op) for step in found):
                found = [[], *found]
            for _, run in itertools.groupby(found, type):
                together = list(run)
                waves = [step for step in together if isinstance(step, list)]
                steps += prepare(waves) if waves else [s for s in together if isinstance(s, Op)]


class Walk(Generic[T]):
    """One run. Its `sizes` and places are those of the step that it gave last."""

    def __init__(self, script: Script[T], sizes: Sequence[int]) -> None:
        self._script, commands = script, script.commands
        self.sizes = bind_sizes(commands.attrs["sizes"], sizes)
        self._places = {each: Place(n, 0) for n, each in enumerate(commands.body.arguments)}
        """Those of the bindings, and of what loops carry."""

    def __iter__(self) -> Iterator[Straight[T] | Condition]:
        return self._block(self._script.commands.body)

    def place(self, operand: Value) -> Place:
        """For one that is no constant."""
        base, offset = place_of(operand)
        binding, start = self._places[base]
        return Place(binding, start + dims.evaluate(offset, self.sizes))

    def _block(self, block: Block) -> Iterator[Straight[T] | Condition]:
        for op in self._script.requirements[block]:
            if dims.evaluate(miss_of(op), self.sizes):
                raise violation(op, self.sizes)
        for step in self._script.steps[block]:
            if not isinstance(step, Op):
                yield Straight(step, block is not self._script.commands.body)
            elif step.name == "if":
                condition = yield from self._test(step.operands[0])
                yield from self._block(step.regions[0 if condition else 1])
            else:
                yield from self._loop(step)

    def _test(self, operand: Value) -> Generator[Condition, None, bool]:
        if (constant := place_of(operand)[0].made_by("constant")) is not None:
            return bool(constant.attrs["value"].any())
        yield (condition := Condition(self.place(operand)))
        return condition.holds

    def _loop(self, loop: Op) -> Iterator[Straight[T] | Condition]:
        (body,), operands = loop.regions, loop.operands
        for counter in itertools.count():
            if loop.name == "for":
                goes_on = counter < dims.evaluate(loop.attrs["count"], self.sizes)
                self.sizes[loop.binds[0]] = counter
            else:
                goes_on = yield from self._test(operands[0])
            buffers = [self.place(value) for value in carried(loop, operands)]
            names = body.arguments if goes_on else loop.results
            self._places.update(zip(names, buffers, strict=True))
            if not goes_on:
                return
            yield from self._block(body)
            operands = body.ops[-1].operands
