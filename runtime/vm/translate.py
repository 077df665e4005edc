"""The VM. It translates each routine once into a Python generator, whose locals are the registers.

A generator's frame is the VM's resumable frame: `fence.await` yields the fence, and a `call` to
another routine passes that up. The source holds only numbers and register names. Everything else,
the user's text included, is reached through a table of constants.
"""

from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from ...errors import InputError
from ...frontends.numpy_api.helpers import HostFunction
from ...kernels.backend import Overwrite, Recording
from ...queues.memory.allocator import Allocator
from ...queues.memory.storage import Storage
from ...queues.timeline.base import Points, are_reached
from ...scheduler.ir import dims
from ...scheduler.ir.dims import MAX_WORD, Expr
from ...scheduler.vm_code import Instruction, Routine

Shapes = tuple[tuple[int, ...], ...]
Types = Sequence[tuple[tuple[int, ...], str]]
Frames = Generator[Points, None, tuple[tuple[Storage, ...], Shapes]]
"""A running routine. It yields what it waits for, and ends with its results and their shapes."""


class Machine(Protocol):
    """What a routine acts on. A tensor is a `Storage`, and a fence is some points."""

    def hold(self, *tensors: Storage) -> None:
        """One more register has each of these."""

    def release(self, *tensors: Storage | None) -> None: ...

    def alloca(self, nbytes: Sequence[int], pooled: Sequence[bool], wait: Points) -> Sequence[Any]:
        """Gives the tensors, each held once, and the fence at which they have memory."""

    def execute(
        self,
        recording: Recording,
        sizes: Sequence[int],
        tensors: Sequence[Storage],
        wait: Points,
        overwrites: Sequence[Overwrite],
    ) -> Points: ...

    def host_call(
        self, fn: HostFunction, tensors: Sequence[Storage], wait: Points, takes: Types, gives: Types
    ) -> Sequence[Any]:
        """Gives the results, each held once, and their fence."""

    def item(self, tensor: Storage, dtype: str) -> int: ...

    def load(self, name: str) -> Storage: ...

    def store(self, name: str, tensor: Storage) -> None:
        """Takes effect only if the whole call succeeds."""

    def pace(self) -> Points:
        """Once an iteration: what to wait for, so as not to run far ahead or hog the thread."""


def translate(
    routines: Mapping[str, Routine], recordings: Mapping[str, Recording], allocator: Allocator
) -> dict[str, Callable[..., Frames]]:
    """`routines` must come callees first. No cycle holds the result, so it frees its weights.

    Each function takes a `Machine`, and then the routine's parameters.
    """
    functions: dict[str, Callable[..., Frames]] = {}
    for name, routine in routines.items():
        translator = _Translator(routine, functions, recordings, allocator)
        exec(compile("\n".join(translator.lines()), "<timelane vm>", "exec"), translator.names)
        functions[name] = translator.names.pop("routine")
    return functions


def _violated(*message: object) -> InputError:
    return InputError("".join(map(str, message)))


def _join(*fences: Points) -> Points:
    return tuple({p: None for points in fences for p in points if p[0].value < p[1]})


def _overwrites(writes: Sequence[Sequence[Any]]) -> list[Overwrite]:
    made = []
    for wave, (target, saved, *indices), shape, part, dtype, attrs in writes:
        place = {key: attr for key, attr in attrs if key != "combine"}
        made.append(
            Overwrite(wave, target, saved, tuple(indices), shape, part, np.dtype(dtype), place)
        )
    return made


def _tuple(items: Sequence[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


class _Translator:
    def __init__(
        self,
        routine: Routine,
        callees: Mapping[str, object],
        recordings: Mapping[str, Recording],
        allocator: Allocator,
    ) -> None:
        self.names: dict[str, Any] = {
            "violated": _violated,
            "reached": are_reached,
            "join": _join,
            "overwrites": _overwrites,
        }
        self._routine = routine
        self._callees = callees
        self._recordings = recordings
        self._allocator = allocator

    def _text(self, item: Any) -> str:
        """Source for an attribute, with its sizes computed from registers."""
        if isinstance(item, Expr) or type(item) is int:
            return dims.to_python(item, lambda register: f"r{int(register.name[1:])}")
        if isinstance(item, tuple):
            return _tuple([self._text(part) for part in item])
        name = f"constant{len(self.names)}"
        self.names[name] = item
        return name

    def _on_tensors(self, method: str, registers: Sequence[int]) -> list[str]:
        tensors = [f"r{number}" for number in registers if number in self._routine.tensors]
        return [f"machine.{method}({', '.join(tensors)})"] if tensors else []

    def lines(self) -> list[str]:
        routine, parameters = self._routine, range(self._routine.parameters)
        moved = {n for each in routine.code if each.opcode == "move" for n in each.results}
        lines = [
            f"def routine(machine{''.join(f', r{number}' for number in parameters)}):",
            *(f" {line}" for line in self._on_tensors("hold", parameters)),
            *(f" r{number} = None" for number in sorted(moved & routine.tensors)),
            " at = 0",
            " while True:",
        ]
        lines += ["  if at == 0:", "   if False: yield"]
        for each in routine.code:
            if each.opcode == "label":
                label = int(each.attrs["label"])
                lines += [f"   at = {label}", f"  if at == {label}:"]
            else:
                lines += [f"   {line}" for line in self._instruction(each)]
        return lines

    def _instruction(self, instruction: Instruction) -> list[str]:
        attrs = instruction.attrs
        results = [f"r{number}" for number in instruction.results]
        operands = [f"r{number}" for number in instruction.operands]

        def attr(name: str) -> str:
            return self._text(attrs.get(name, ()))

        def give(expression: str) -> list[str]:
            return [f"{', '.join(results)} = {expression}"]

        def split(count: int) -> str:
            """The first `count` operands, and the fence after them."""
            return f"{_tuple(operands[:count])}, {[*operands[count:], '()'][0]}"

        match instruction.opcode:
            case "move":
                return [
                    *self._on_tensors("hold", instruction.operands),
                    *self._on_tensors("release", instruction.results),
                    *(give(", ".join(operands)) if results else ()),
                ]
            case "drop":
                forget = f"{' = '.join(operands)} = None"
                return [*self._on_tensors("release", instruction.operands), forget]
            case "size":
                return give(", ".join(self._text(value) for value in attrs["values"]))
            case "bind":
                sides = (f"{sign}{operands[0]}" for sign in "+-"[: len(results)])
                return give(", ".join(f"min(max({side}, 0), {MAX_WORD})" for side in sides))
            case "constant":
                array = np.ascontiguousarray(attrs["value"])
                return give(self._text(Storage(array.nbytes, None, self._allocator.upload(array))))
            case "item":
                return give(f"machine.item({operands[0]}, {attr('dtype')})")
            case "select":
                chosen = give(f"{operands[1]} if {operands[0]} else {operands[2]}")
                return [*chosen, *self._on_tensors("hold", instruction.results)]
            case "require":
                broken = {"==": "!=", ">=": "<"}[attrs["relation"]]
                return [f"if {attr('value')} {broken} 0: raise violated(*{attr('message')})"]
            case "jump":
                return [f"at = {attr('label')}; continue"]
            case "jump.zero":
                return [f"if not {operands[0]}: at = {attr('label')}; continue"]
            case "pace":
                return ["while fence := machine.pace(): yield fence"]
            case "call":
                arguments = ", ".join(["machine", *operands, *map(self._text, attrs["sizes"])])
                learnt = [f"shapes[{int(slot)}][{int(axis)}]" for slot, axis in attrs["learns"]]
                callee = self._text(self._callees[attrs["callee"]])
                return [
                    f"values, shapes = yield from {callee}({arguments})",
                    f"{_tuple(results)} = {_tuple(['*values', *learnt])}; values = None",
                ]
            case "return":
                given = instruction.operands
                repeated = [number for at, number in enumerate(given) if number in given[:at]]
                ending = f"return {_tuple(operands)}, {attr('shapes')}"
                return [*self._on_tensors("hold", repeated), ending]
            # A call starts only when its own waits are met and earlier calls on its state are over.
            case "fence.none" | "fence.import":
                return give("()")
            case "global.load":
                return give(f"machine.load({attr('name')}), ()")
            case "global.store":
                return [f"machine.store({attr('name')}, {operands[0]})"]
            case "fence.join":
                return give(f"join({', '.join(operands)})")
            case "fence.await":
                return [f"if not reached({operands[0]}): yield {operands[0]}"]
            case "queue.alloca":
                wait = operands[0] if operands else "()"
                return give(f"machine.alloca({attr('nbytes')}, {attr('pooled')}, {wait})")
            case "queue.dealloca":  # The memory goes when no register and no operation holds it.
                return give(operands[1] if len(operands) > 1 else "()")
            case "queue.execute":
                recording = self._text(self._recordings[attrs["commands"]])
                undo = f"overwrites({attr('undo')})" if "undo" in attrs else "()"
                bound = split(attrs["bindings"])
                return give(f"machine.execute({recording}, {attr('sizes')}, {bound}, {undo})")
            case "queue.host_call":
                types = f"{attr('takes')}, {attr('gives')}"
                made = f"machine.host_call({attr('fn')}, {split(len(attrs['takes']))}, {types})"
                return [f"{_tuple(results)} = {made}"]
        raise AssertionError(f"the VM has no instruction {instruction.opcode}")
