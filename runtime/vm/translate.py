"""The VM. It translates each routine once into a Python generator, whose locals are the registers.

A generator's frame is the VM's resumable frame: `fence.await` yields the fence, and a `call` to
another routine passes that up. The source holds only numbers and register names. Everything else,
the user's text included, is reached through a table of constants.
"""

from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

import numpy as np

from ...errors import InputError
from ...queues.fence import REACHED, Fence
from ...queues.memory.storage import Storage
from ...scheduler.ir import dims
from ...scheduler.ir.dims import MAX_WORD, Expr
from ...scheduler.vm_code import Instruction, Routine
from ..devices import Recorded

Frames = Generator[Fence, None, tuple[tuple[Any, ...], tuple[tuple[int, ...], ...]]]
"""A running routine. It ends with its results and their shapes."""


def translate(
    routines: Mapping[str, Routine], commands: Mapping[str, Recorded]
) -> dict[str, Callable[..., Frames]]:
    """`routines` must come callees first. No cycle holds the result, so it frees its weights."""
    functions: dict[str, Callable[..., Frames]] = {}
    for name, routine in routines.items():
        translator = _Translator(functions, commands)
        source = "\n".join(translator.routine(routine))
        exec(compile(source, "<timelane vm>", "exec"), translator.names)
        functions[name] = translator.names.pop("routine")
    return functions


def _violated(*message: object) -> InputError:
    return InputError("".join(map(str, message)))


def _item(storage: Storage, dtype: str) -> int:
    return int(storage.bytes().view(dtype)[0])


def _tuple(items: Sequence[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


class _Translator:
    def __init__(self, callees: Mapping[str, object], commands: Mapping[str, Recorded]) -> None:
        self.names: dict[str, Any] = {"REACHED": REACHED, "violated": _violated, "item": _item}
        self._callees = callees
        self._commands = commands

    def _text(self, item: Any) -> str:
        """Source for an attribute, with its sizes computed from registers."""
        if isinstance(item, Expr) or type(item) is int:
            return dims.to_python(item, lambda register: f"r{int(register.name[1:])}")
        if isinstance(item, tuple):
            return _tuple([self._text(part) for part in item])
        name = f"constant{len(self.names)}"
        self.names[name] = item
        return name

    def routine(self, routine: Routine) -> list[str]:
        parameters = "".join(f", r{number}" for number in range(routine.parameters))
        lines = [
            f"def routine(call{parameters}):",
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
            return f"{_tuple(operands[:count])}, {[*operands[count:], 'REACHED'][0]}"

        match instruction.opcode:
            case "move":
                return give(", ".join(operands)) if results else []
            case "drop":
                return [f"{' = '.join(operands)} = None"]
            case "size":
                return give(", ".join(self._text(value) for value in attrs["values"]))
            case "bind":
                sides = (f"{sign}{operands[0]}" for sign in "+-"[: len(results)])
                return give(", ".join(f"min(max({side}, 0), {MAX_WORD})" for side in sides))
            case "constant":
                return give(self._text(Storage.borrow(np.ascontiguousarray(attrs["value"]))))
            case "item":
                return give(f"item({operands[0]}, {attr('dtype')})")
            case "select":
                return give(f"{operands[1]} if {operands[0]} else {operands[2]}")
            case "require":
                broken = {"==": "!=", ">=": "<"}[attrs["relation"]]
                return [f"if {attr('value')} {broken} 0: raise violated(*{attr('message')})"]
            case "jump":
                return [f"at = {attr('label')}; continue"]
            case "jump.zero":
                return [f"if not {operands[0]}: at = {attr('label')}; continue"]
            case "pace":
                return ["if (fence := call.pace()) is not None: yield fence; call.paced()"]
            case "call":
                arguments = ", ".join(["call", *operands, *map(self._text, attrs["sizes"])])
                learnt = [f"shapes[{int(slot)}][{int(axis)}]" for slot, axis in attrs["learns"]]
                callee = self._text(self._callees[attrs["callee"]])
                return [
                    f"values, shapes = yield from {callee}({arguments})",
                    f"{_tuple(results)} = {_tuple(['*values', *learnt])}; values = None",
                ]
            case "return":
                return [f"return {_tuple(operands)}, {attr('shapes')}"]
            case "global.load":
                return give(f"call.load({attr('name')})")
            case "global.store":
                return [f"call.store({attr('name')}, {', '.join(operands)})"]
            case "fence.none":
                return give("REACHED")
            case "fence.import":
                return give("call.imported")
            case "fence.join":
                return give(f"call.join({_tuple(operands)})")
            case "fence.await":
                return [f"if not {operands[0]}.reached: yield {operands[0]}"]
            case "queue.alloca":
                wait = operands[0] if operands else "REACHED"
                return give(f"call.alloca({attr('nbytes')}, {attr('pooled')}, {wait})")
            case "queue.dealloca":
                return give(f"call.dealloca(*{split(1)})")
            case "queue.execute":
                commands = self._text(self._commands[attrs["commands"]])
                bound = split(attrs["bindings"])
                return give(f"call.execute({commands}, {attr('sizes')}, {bound}, {attr('undo')})")
            case "queue.host_call":
                types = f"{attr('takes')}, {attr('gives')}"
                made = f"call.host_call({attr('fn')}, {split(len(attrs['takes']))}, {types})"
                return [f"{_tuple(results)} = {made}"]
        raise AssertionError(f"the VM has no instruction {instruction.opcode}")
