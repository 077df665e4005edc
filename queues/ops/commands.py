"""Command buffers that users record."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from inspect import iscoroutinefunction
from typing import Any, Self

import numpy as np

from ...errors import InputError
from .buffer import Buffer
from .execution import Step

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

    def step(self, buffers: Sequence[Buffer]) -> Step:
        accesses = [buffer._access() for buffer in buffers]
        return Step(self.name, *self.plan(*(buffer._pin() for buffer in buffers)), accesses)


class CommandBuffer:
    """A list of commands for `queue.execute`. Commands with no barrier between them may overlap.

    A reusable one can be in flight many times at once, and takes an int in place of a buffer: a
    slot, filled from the `bindings` of each submission.
    """

    def __init__(self, reusable: bool = False) -> None:
        self._reusable = reusable
        self._commands: list[Command | None] = []
        self._ended = False
        self._submitted = False

    def fill(self, target: Target, pattern: int | bytes | np.generic) -> None:
        """Repeat a pattern: an int from 0 to 255, or bytes or a NumPy scalar of 1, 2, 4 or 8."""
        unit = _pattern(pattern)

        def check(target: Buffer | None) -> None:
            _check_writable("fill", target)
            if target is not None and (len(target) % unit.size or target._offset % unit.size):
                raise InputError(
                    f"a fill pattern of {unit.size} bytes does not tile {len(target)} bytes "
                    f"at offset {target._offset}"
                )

        def plan(target: Buffer) -> tuple[int, Callable[[int], object]]:
            word = unit.view(f"u{unit.size}")
            return _chunks(target), lambda index: _chunk(target, index).view(word.dtype).fill(*word)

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
            return _transfer(source, target)

        self._record(Command("update", (target,), check, plan))

    def copy(self, source: Target, target: Target) -> None:
        """Copy all of `source` to the start of `target`. They must not overlap."""

        def check(source: Buffer | None, target: Buffer | None) -> None:
            _check_writable("copy", target)
            if source is not None and target is not None:
                _check_room("copy", len(source), target)
                if source._overlaps(target[: len(source)]):
                    raise InputError("the source and the target of a copy overlap")

        def plan(source: Buffer, target: Buffer) -> tuple[int, Callable[[int], object]]:
            return _transfer(source.numpy(), target)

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
            def run(index: int) -> None:
                fn(tuple(int(part) for part in np.unravel_index(index, grid)), *buffers)

            return math.prod(grid), run

        name = f"dispatch {getattr(fn, '__name__', type(fn).__name__)}"
        self._record(Command(name, buffers, lambda *buffers: None, plan))

    def barrier(self) -> None:
        """Make later commands wait for all earlier ones."""
        self._record(None)

    def end(self) -> Self:
        """Finish recording. Only then can the buffer be submitted."""
        self._check_open()
        self._ended = True
        return self

    def _check_open(self) -> None:
        if self._ended:
            raise InputError("this command buffer has ended, so nothing more can be recorded")

    def _record(self, command: Command | None) -> None:
        self._check_open()
        if command is not None:
            for operand in command.operands:
                if isinstance(operand, Buffer):
                    continue
                if not isinstance(operand, int) or operand < 0:
                    raise InputError(f"expected a Buffer or a binding slot, but got {operand!r}")
                if not self._reusable:
                    raise InputError("binding slots need CommandBuffer(reusable=True)")
            command.check(*(None if isinstance(o, int) else o for o in command.operands))
        self._commands.append(command)


Bound = tuple[Command, list[Buffer]]


def bind(recorded: Sequence[CommandBuffer], bindings: Sequence[Buffer]) -> list[list[Bound]]:
    """Check one submission, and give its commands in waves with their slots filled."""
    for binding in bindings:
        if not isinstance(binding, Buffer):
            raise InputError(f"bindings must be Buffers, but got {type(binding).__name__}")
    waves: list[list[Bound]] = [[]]
    for position, commands in enumerate(recorded):
        if not isinstance(commands, CommandBuffer):
            raise InputError(f"execute takes CommandBuffers, but got {type(commands).__name__}")
        if not commands._ended:
            raise InputError("a command buffer cannot be submitted before its end() is called")
        if not commands._reusable and (commands._submitted or commands in recorded[:position]):
            raise InputError("a one-shot command buffer runs once: record it with reusable=True")
        for command in commands._commands:
            if command is None:
                waves.append([])
                continue
            buffers = [_resolve(operand, bindings) for operand in command.operands]
            command.check(*buffers)
            if command.name == "copy":
                buffers = [buffers[0].readonly(), buffers[1][: len(buffers[0])]]
            waves[-1].append((command, buffers))
    return [wave for wave in waves if wave]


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
    if target is not None and not target._writable:
        raise InputError(f"the target of {name} is read-only")


def _check_room(name: str, nbytes: int, target: Buffer | None) -> None:
    if target is not None and nbytes > len(target):
        raise InputError(
            f"{name} of {nbytes} bytes is out of bounds for a target of {len(target)} bytes"
        )


def _chunks(buffer: Buffer) -> int:
    return -(-len(buffer) // CHUNK)


def _chunk(buffer: Buffer, index: int) -> np.ndarray[Any, Any]:
    return buffer.numpy()[index * CHUNK : (index + 1) * CHUNK]


def _transfer(source: np.ndarray[Any, Any], target: Buffer) -> tuple[int, Callable[[int], object]]:
    target = target[: source.size]

    def run(index: int) -> None:
        _chunk(target, index)[:] = source[index * CHUNK : (index + 1) * CHUNK]

    return _chunks(target), run
