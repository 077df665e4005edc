"""Flattens a command buffer, with its branches and loops, into one list of commands."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from ....scheduler.ir import dims
from ....scheduler.ir.commands import miss_of, steps_of
from ....scheduler.ir.dims import Dim
from ....scheduler.ir.offloaded import possible_regions
from ....scheduler.ir.program import Block, Op, Value, carried
from ...codegen.launch_args import LaunchArgs
from .slots import Slots
from .tables import Command, Opcode

DISPATCH_WORK = 10_000
"""Starting a kernel takes about as long as this much arithmetic."""

_ZERO = int(LaunchArgs.ZERO)
_NOTHING = _ZERO, _ZERO, 0


class Wave(NamedTuple):
    """Dispatches that have been recorded, and that need no barrier between them."""

    size: int
    table: int
    work: Dim
    fetching: int
    rounds: Dim = 1
    """How often it runs."""


class CommandList:
    def __init__(
        self,
        slots: Slots,
        address: Callable[[Value], Sequence[int]],
        record: Callable[[list[Op]], Iterable[Wave]],
    ) -> None:
        """`address` gives the terms of an operand's address. `record` may split a wave."""
        self.requires: list[Op] = []
        self.is_bounded = True
        """Whether the sizes of a call tell how many steps its loops take."""
        self._slots, self._address, self._record = slots, address, record
        self._commands: list[list[int]] = []
        self._number = -1

    def words(self) -> list[int]:
        """The finished list."""
        self._add(Opcode.END)
        commands = self._commands
        for position in reversed(range(len(commands) - 1)):
            command, following = commands[position], [position + 1]
            if command[Command.OPCODE] in (Opcode.JUMP, Opcode.JUMP_IF_FALSE):
                target = position + command[Command.TARGET]
                terms = tuple(command[Command.TERMS :][:3])
                is_sure = command[Command.OPCODE] == Opcode.JUMP and terms == _NOTHING
                if target > position:
                    following = [target] if is_sure else [*following, target]
            later = max(commands[each][Command.FETCHING] for each in following)
            command[Command.FETCHING] = command[Command.OWN_FETCHING] + later
        return [word for command in commands for word in command]

    def block(self, block: Block, is_outermost: bool = False) -> Dim:
        """Add the commands of `block`. Gives all the work that they take, if that `is_bounded`."""
        for op in block.ops:
            if op.name == "require":
                broken = self._slots.of_size(dims.minimum(miss_of(op), 1))
                self._add(Opcode.CHECK, len(self.requires), (broken, _ZERO, 0))
                self.requires.append(op)
        works: list[Dim] = []
        for step in steps_of(block):
            if isinstance(step, list):
                self._number += is_outermost
                works += map(self._wave, self._record(step))
            else:
                works.append(self._branch(step) if step.name == "if" else self._loop(step))
        return dims.total(works)

    def _add(self, opcode: Opcode, target: int = 0, terms: Sequence[int] = _NOTHING) -> int:
        """Gives the command's position."""
        command = [0] * Command.WORDS
        command[Command.OPCODE], command[Command.TARGET] = opcode, target
        command[Command.TERMS : Command.TERMS + 3] = terms
        self._commands.append(command)
        return len(self._commands) - 1

    def _land(self, jump: int) -> None:
        """Have a jump go to the next command that is added."""
        self._commands[jump][Command.TARGET] = len(self._commands) - jump

    def _wave(self, wave: Wave) -> Dim:
        left = int(LaunchArgs.ROUNDS_LEFT)
        if wave.rounds != 1:
            self._add(Opcode.SET, left, (self._slots.of_size(wave.rounds), _ZERO, -1))
        command = self._commands[self._add(Opcode.WAVE)]
        command[Command.COUNT], command[Command.DISPATCHES] = wave.size, wave.table
        command[Command.NUMBER], command[Command.OWN_FETCHING] = self._number, wave.fetching
        if wave.rounds != 1:
            self._add(Opcode.SET, left, (left, _ZERO, -1))
            self._add(Opcode.JUMP, -2, (left, _ZERO, 0))
        return wave.work + (wave.fetching + max(wave.size, 1) * DISPATCH_WORK)

    def _branch(self, op: Op) -> Dim:
        (first, first_is_possible), (second, second_is_possible) = possible_regions(op)
        to_second = self._add(Opcode.JUMP_IF_FALSE, terms=self._address(op.operands[0]))
        work = first_is_possible * self.block(first)
        to_end = self._add(Opcode.JUMP)
        self._land(to_second)
        work = dims.maximum(work, second_is_possible * self.block(second))
        self._land(to_end)
        return work

    def _loop(self, op: Op) -> Dim:
        ((body, is_possible),), slots = possible_regions(op), self._slots
        for argument, first in zip(body.arguments, carried(op, op.operands), strict=True):
            self._add(Opcode.SET, slots.of(argument), self._address(first))
        if op.name == "for":
            control, steps = slots.of(op.binds[0].dim), dims.maximum(op.attrs["count"], 0)
            self._add(Opcode.SET, control)
            head = self._add(Opcode.JUMP, terms=(control, slots.of_size(-steps), 0))
        else:
            control, steps, self.is_bounded = slots.of(op), 1, False
            self._add(Opcode.SET, control, self._address(op.operands[0]))
            head = self._add(Opcode.JUMP_IF_FALSE, terms=(control, _ZERO, 0))
        work = self.block(body)
        # Only at a wave can a lane turn to other work, so every step has to come to one.
        if not any(isinstance(step, list) for step in steps_of(body)):
            work += self._wave(Wave(0, 0, 0, 0))
        ending = body.ops[-1].operands
        following = (control, _ZERO, 1) if op.name == "for" else self._address(ending[0])
        self._add(Opcode.SET, control, following)
        self._pass_on(carried(op, ending), body.arguments)
        self._add(Opcode.JUMP, head - len(self._commands))
        self._land(head)
        for result, argument in zip(op.results, body.arguments, strict=True):
            slots.share(result, argument)
        return is_possible * steps * work

    def _pass_on(self, buffers: Sequence[Value], arguments: Sequence[Value]) -> None:
        """All at once, because the buffers are the same arguments in another order."""
        held = [self._slots.of(("held", number)) for number in range(len(buffers))]
        for slot, buffer in zip(held, buffers, strict=True):
            self._add(Opcode.SET, slot, self._address(buffer))
        for slot, argument in zip(held, arguments, strict=True):
            self._add(Opcode.SET, self._slots.of(argument), (slot, _ZERO, 0))
