"""Translates each routine of the VM into a Python generator, whose locals are the registers.

A generator's frame is the VM's resumable frame: `fence.await` yields the fence, and a `call` to
another routine passes that up. The source holds only numbers and register names. Everything else,
the user's text included, is reached through a table of constants.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from ...scheduler.ir import dims
from ...scheduler.ir.dims import MAX_WORD, Expr
from ...scheduler.vm_code import Instruction, Routine
from .machine import Callee, Commands, Constant, Translation


def translate(routines: Mapping[str, Routine]) -> dict[str, Translation]:
    return {name: _Translator(routine).translation() for name, routine in routines.items()}


def _tuple(items: Sequence[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


class _Translator:
    def __init__(self, routine: Routine) -> None:
        self._routine = routine
        self._names: dict[str, Any] = {}
        self._computed: dict[dims.Atom, str] = {}
        """The functions of sizes that are sure to be in a variable, at the line being written."""

    def translation(self) -> Translation:
        return Translation(compile("\n".join(self._lines()), "<timelane vm>", "exec"), self._names)

    def _text(self, item: Any, computed: dict[dims.Atom, str] | None = None) -> str:
        """Source for an attribute, with its sizes computed from registers."""
        computed = dict(self._computed) if computed is None else computed
        if isinstance(item, Expr) or type(item) is int:
            return dims.to_python(item, lambda register: f"r{int(register.name[1:])}", computed)
        if isinstance(item, tuple):
            return _tuple([self._text(part, computed) for part in item])
        return self._name(item)

    def _name(self, item: object) -> str:
        self._names[name := f"constant{len(self._names)}"] = item
        return name

    def _on_tensors(self, method: str, registers: Sequence[int]) -> list[str]:
        tensors = [f"r{number}" for number in registers if number in self._routine.tensors]
        return [f"machine.{method}({', '.join(tensors)})"] if tensors else []

    def _lines(self) -> list[str]:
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
        written = set(parameters)
        for each in routine.code:
            if each.opcode == "label":
                label = int(each.attrs["label"])
                lines += [f"   at = {label}", f"  if at == {label}:"]
            else:
                lines += [f"   {line}" for line in self._instruction(each)]
            if each.opcode == "label" or not written.isdisjoint(each.results):
                self._computed = {}
            written.update(each.results)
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
                return give(", ".join(self._text(size, self._computed) for size in attrs["values"]))
            case "bind":
                sides = (f"{sign}{operands[0]}" for sign in "+-"[: len(results)])
                return give(", ".join(f"min(max({side}, 0), {MAX_WORD})" for side in sides))
            case "constant":
                return give(self._name(Constant(attrs["value"])))
            case "item":
                tensor = f"{operands[0]}, {attr('dtype')}"
                fetch = f"if fence := machine.fetch({tensor}): yield fence"
                return [fetch, *give(f"machine.item({tensor})")]
            case "select":
                chosen = give(f"{operands[1]} if {operands[0]} else {operands[2]}")
                return [*chosen, *self._on_tensors("hold", instruction.results)]
            case "require":
                broken = {"==": "!=", ">=": "<"}[attrs["relation"]]
                value = self._text(attrs["value"], self._computed)
                return [f"if {value} {broken} 0: raise violated(*{attr('message')})"]
            case "jump":
                return [f"at = {attr('label')}; continue"]
            case "jump.zero":
                return [f"if not {operands[0]}: at = {attr('label')}; continue"]
            case "pace":
                return ["while fence := machine.pace(): yield fence"]
            case "call":
                arguments = ", ".join(["machine", *operands, *map(self._text, attrs["sizes"])])
                learnt = [f"shapes[{int(slot)}][{int(axis)}]" for slot, axis in attrs["learns"]]
                callee = self._name(Callee(attrs["callee"]))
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
                recording = self._name(Commands(attrs["commands"]))
                undo = f"overwrites({attr('undo')})" if "undo" in attrs else "()"
                bound = split(attrs["bindings"])
                return give(f"machine.execute({recording}, {attr('sizes')}, {bound}, {undo})")
            case "queue.host_call":
                types = f"{attr('takes')}, {attr('gives')}"
                made = f"machine.host_call({attr('fn')}, {split(len(attrs['takes']))}, {types})"
                return [f"{_tuple(results)} = {made}"]
        raise AssertionError(f"the VM has no instruction {instruction.opcode}")
