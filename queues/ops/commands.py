"""Command buffers that users record."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from inspect import iscoroutinefunction
from typing import Any, Self

import numpy as np

from ...errors import InputError
from ..memory.blocks import Bytes
from .buffer import Buffer, access_of, overlap, pinned
from .python_executor import Dispatch

Target = Buffer | int
PATTERN_SIZES = (1, 2, 4, 8)
CHUNK = 1 << 20
"""Transfers run as workgroups of this many bytes, so that they can be shared and cancelled."""


@dataclass(frozen=True)
class Command:
    name: str
    operands: tuple[Target, ...]
    check: Callable[..., None]
    """Raises if the command cannot run on these buffers. A slot that is not bound yet is None."""
    plan: Callable[..., tuple[int, Callable[[int], object]]]
    """From the buffers, the number of workgroups and the function that runs one."""

    def dispatch(self, buffers: Sequence[Buffer]) -> Dispatch:
        return Dispatch(self.name, *self.plan(*buffers), [access_of(each) for each in buffers])


@dataclass
class Recording:
    """What a `CommandBuffer` holds. None stands for a barrier."""

    is_reusable: bool
    commands: list[Command | None] = field(default_factory=list)
    has_ended: bool = False
    was_submitted: bool = False


class CommandBuffer:
    """A list of commands for `queue.execute`. Commands with no barrier between them may overlap.

    A reusable one can be in flight many times at once, and takes an int in place of a buffer: a
    slot, filled from the `bindings` of each submission.
    """

    def __init__(self, reusable: bool = False) -> None:
        self.recording = Recording(reusable)

    def fill(self, target: Target, pattern: int | bytes | np.generic) -> None:
        """Repeat a pattern: an int from 0 to 255, or bytes or a NumPy scalar of 1, 2, 4 or 8."""
        unit = _pattern(pattern)

        def check(target: Buffer | None) -> None:
            _check_writable("fill", target)
            if target is not None and (len(target) % unit.size or target.offset % unit.size):
                raise InputError(
                    f"a fill pattern of {unit.size} bytes does not tile {len(target)} bytes "
                    f"at offset {target.offset}"
                )

        def plan(target: Buffer) -> tuple[int, Callable[[int], object]]:
            memory, word = _bytes_of(target), unit.view(f"u{unit.size}")
            return _in_chunks(len(target), lambda span: memory[span].view(word.dtype).fill(word[0]))

        self._record(Command("fill", (target,), check, plan))

    def update(self, target: Target, data: Any) -> None:
        """Write bytes or an array, copied now, to the start of `target`."""
        if isinstance(data, np.ndarray) and data.dtype.hasobject:
            raise InputError("device memory cannot hold Python objects")
        try:
            raw = data.tobytes() if isinstance(data, np.generic) else memoryview(data).tobytes()
        except (TypeError, ValueError):
            raise InputError(
                f"update takes bytes or an array, but got {type(data).__name__}"
            ) from None
        source = np.frombuffer(raw, np.uint8)

        def check(target: Buffer | None) -> None:
            _check_writable("update", target)
            _check_room("update", source.size, target)

        def plan(target: Buffer) -> tuple[int, Callable[[int], object]]:
            return _copying(source, _bytes_of(target))

        self._record(Command("update", (target,), check, plan))

    def copy(self, source: Target, target: Target) -> None:
        """Copy all of `source` to the start of `target`. They must not overlap."""

        def check(source: Buffer | None, target: Buffer | None) -> None:
            _check_writable("copy", target)
            if source is not None and target is not None:
                _check_room("copy", len(source), target)
                if overlap(source, target[: len(source)]):
                    raise InputError("the source and the target of a copy overlap")

        def plan(source: Buffer, target: Buffer) -> tuple[int, Callable[[int], object]]:
            return _copying(_bytes_of(source), _bytes_of(target))

        if isinstance(source, int) and source == target:
            raise InputError("the source and the target of a copy overlap: they are one slot")
        self._record(Command("copy", (source, target), check, plan))

    def dispatch(
        self, fn: Callable[..., object], *buffers: Target, workgroups: Sequence[int] = (1,)
    ) -> None:
        """Call `fn(group_id, *buffers)` once for each point of a grid, on any lanes, in any order.

        `group_id` is a tuple with one index for each of the one to three counts in `workgroups`.
        """
        if not callable(fn) or iscoroutinefunction(fn):
            raise InputError(f"dispatch takes a plain function, but got {fn!r}")
        grid = _grid(workgroups)

        def plan(*buffers: Buffer) -> tuple[int, Callable[[int], object]]:
            views = [pinned(buffer) for buffer in buffers]

            def run(index: int) -> None:
                fn(tuple(int(part) for part in np.unravel_index(index, grid)), *views)

            return math.prod(grid), run

        name = f"dispatch {getattr(fn, '__name__', type(fn).__name__)}"
        self._record(Command(name, buffers, lambda *buffers: None, plan))

    def barrier(self) -> None:
        """Make later commands wait for all earlier ones."""
        self._record(None)

    def end(self) -> Self:
        """Finish recording. Only then can the buffer be submitted."""
        self._check_open()
        self.recording.has_ended = True
        return self

    def _check_open(self) -> None:
        if self.recording.has_ended:
            raise InputError("this command buffer has ended, so nothing more can be recorded")

    def _record(self, command: Command | None) -> None:
        self._check_open()
        if command is not None:
            for operand in command.operands:
                if isinstance(operand, Buffer):
                    continue
                if not isinstance(operand, int) or operand < 0:
                    raise InputError(f"expected a Buffer or a binding slot, but got {operand!r}")
                if not self.recording.is_reusable:
                    raise InputError("binding slots need CommandBuffer(reusable=True)")
            command.check(*(None if isinstance(o, int) else o for o in command.operands))
        self.recording.commands.append(command)


Bound = tuple[Command, list[Buffer]]


def bind(recorded: Sequence[CommandBuffer], bindings: Sequence[Buffer]) -> list[list[Bound]]:
    """Check one submission, and give its commands in waves with their slots filled."""
    for binding in bindings:
        if not isinstance(binding, Buffer):
            raise InputError(f"bindings must be Buffers, but got {type(binding).__name__}")
    waves: list[list[Bound]] = [[]]
    for commands in recorded:
        if not isinstance(commands, CommandBuffer):
            raise InputError(f"execute takes CommandBuffers, but got {type(commands).__name__}")
        recording = commands.recording
        if not recording.has_ended:
            raise InputError("a command buffer cannot be submitted before its end() is called")
        for command in recording.commands:
            if command is None:
                waves.append([])
                continue
            buffers = [_resolve(operand, bindings) for operand in command.operands]
            command.check(*buffers)
            if command.name == "copy":
                buffers = [buffers[0].readonly(), buffers[1][: len(buffers[0])]]
            waves[-1].append((command, buffers))
    return [wave for wave in waves if wave]


def check_unused(recorded: Sequence[CommandBuffer]) -> None:
    """Call in the critical section that submits them."""
    for position, commands in enumerate(recorded):
        again = commands.recording.was_submitted or commands in recorded[:position]
        if again and not commands.recording.is_reusable:
            raise InputError("a one-shot command buffer runs once: record it with reusable=True")


def _resolve(operand: Target, bindings: Sequence[Buffer]) -> Buffer:
    if isinstance(operand, Buffer):
        return operand
    if operand >= len(bindings):
        raise InputError(f"slot {operand} is used, but only {len(bindings)} bindings were given")
    return bindings[operand]


def _pattern(pattern: object) -> np.ndarray[Any, np.dtype[np.uint8]]:
    if isinstance(pattern, np.generic):
        pattern = pattern.tobytes()
    elif isinstance(pattern, int) and 0 <= pattern <= 255:
        pattern = bytes([pattern])
    if not isinstance(pattern, bytes | bytearray) or len(pattern) not in PATTERN_SIZES:
        raise InputError(
            "a fill pattern is an int from 0 to 255, or bytes or a NumPy scalar of 1, 2, 4 or 8 "
            f"bytes, but got {pattern!r}"
        )
    return np.frombuffer(bytes(pattern), np.uint8)


def _grid(workgroups: Sequence[int]) -> tuple[int, ...]:
    counts = tuple(workgroups) if isinstance(workgroups, Sequence) else (workgroups,)
    if not 1 <= len(counts) <= 3 or not all(
        isinstance(count, int | np.integer) and 0 <= count < 2**32 for count in counts
    ):
        raise InputError(f"workgroups is one to three counts below 2**32, but got {workgroups!r}")
    return tuple(int(count) for count in counts)


def _check_writable(name: str, target: Buffer | None) -> None:
    if target is not None and not target.writable:
        raise InputError(f"the target of {name} is read-only")


def _check_room(name: str, nbytes: int, target: Buffer | None) -> None:
    if target is not None and nbytes > len(target):
        raise InputError(
            f"{name} of {nbytes} bytes is out of bounds for a target of {len(target)} bytes"
        )


def _bytes_of(buffer: Buffer) -> Bytes:
    memory: Bytes = buffer.storage.memory
    return memory[buffer.offset : buffer.offset + len(buffer)]


def _in_chunks(
    nbytes: int, transfer: Callable[[slice], object]
) -> tuple[int, Callable[[int], object]]:
    """Workgroups that each call `transfer` with their chunk."""

    def run(index: int) -> None:
        transfer(slice(index * CHUNK, min(index * CHUNK + CHUNK, nbytes)))

    return -(-nbytes // CHUNK), run


def _copying(source: Bytes, target: Bytes) -> tuple[int, Callable[[int], object]]:
    return _in_chunks(source.size, lambda span: np.copyto(target[span], source[span]))
