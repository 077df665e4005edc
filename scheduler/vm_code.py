"""VM code: flat lists of instructions over registers, made from the HAL form of a program.

Sizes live in registers too. In an instruction's attributes, the symbol `r3` is register 3.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from .ir import dims
from .ir.dims import Dim, Symbol
from .ir.printer import Printer, quote_name
from .ir.program import (
    Block,
    Function,
    Op,
    Program,
    TensorType,
    Value,
    bind_shapes,
    last_uses,
    map_attrs,
    signature_symbols,
    types_of,
)
from .ir.verifier import callees_first


@dataclass(frozen=True)
class Instruction:
    opcode: str
    results: tuple[int, ...] = ()
    operands: tuple[int, ...] = ()
    attrs: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Routine:
    name: str
    parameters: int
    """The arguments, and after them the sizes that they define, arrive in the first registers."""
    code: list[Instruction]
    tensors: frozenset[int]
    """The registers that hold tensors. Each keeps its tensor's memory until it is dropped, written
    over or returned."""


def lower_to_vm(program: Program) -> dict[str, Routine]:
    return {each.name: _Lowering(program, each).routine for each in callees_first(program)}


def disassemble(routines: Iterable[Routine]) -> str:
    def registers(numbers: Iterable[int]) -> str:
        return ", ".join(f"r{number}" for number in numbers)

    printer, lines = Printer(), []
    for routine in routines:
        lines.append(f"routine {quote_name(routine.name)}({registers(range(routine.parameters))})")
        for each in routine.code:
            if each.opcode == "label":
                lines.append(f"label {each.attrs['label']}:")
            else:
                results = f"{registers(each.results)} = " if each.results else ""
                text = f"  {results}{each.opcode} {registers(each.operands)}".rstrip()
                lines.append(text + printer.attrs(each.attrs))
        lines.append("")
    return "\n".join(lines)


class _Lowering:
    def __init__(self, program: Program, function: Function) -> None:
        self._program = program
        self._numbers: dict[Value | Symbol, int] = {}
        self._code: list[Instruction] = []
        self._labels = 0
        self._renamed: dict[Symbol, Dim] = {}
        self._in_registers = dims.substitution(self._renamed)
        parameters = self._registers((*function.body.arguments, *signature_symbols(function)))
        held = self._block(function.body)
        ending = function.body.ops[-1].operands
        self._drop(value for value in held if value not in ending)
        shapes = tuple(value.shape if value.is_tensor else () for value in ending)
        self._emit("return", (), ending, shapes=shapes)
        tensors = (n for v, n in self._numbers.items() if isinstance(v, Value) and v.is_tensor)
        self.routine = Routine(function.name, len(parameters), self._code, frozenset(tensors))

    def _registers(self, items: Iterable[Value | Symbol]) -> tuple[int, ...]:
        return tuple(self._numbers.setdefault(item, len(self._numbers)) for item in items)

    def _rename(self, dim: Dim) -> Dim:
        names = sorted(dims.symbols(dim).difference(self._renamed))
        for name, number in zip(names, self._registers(names), strict=True):
            self._renamed[name] = dims.symbol(f"r{number}")
        return self._in_registers(dim)

    def _emit(
        self,
        opcode: str,
        results: Iterable[Value | Symbol] = (),
        operands: Iterable[Value | Symbol] = (),
        /,
        **attrs: Any,
    ) -> None:
        registers = self._registers(results), self._registers(operands)
        self._code.append(Instruction(opcode, *registers, map_attrs(attrs, self._rename)))

    def _new_labels(self) -> tuple[int, int]:
        self._labels += 2
        return self._labels - 1, self._labels

    def _drop(self, values: Iterable[Value]) -> None:
        """Let go of tensors, so that their memory returns when the work that uses them ends."""
        if tensors := [value for value in dict.fromkeys(values) if value.is_tensor]:
            self._emit("drop", (), tensors)

    def _block(self, block: Block) -> list[Value]:
        """Lower all but the last operation. Returns the block's own values that are still held."""
        dying = last_uses(block)
        for op in block.ops[:-1]:
            self._op(op)
            self._drop(dying.get(op, ()))
        return dying.get(block.ops[-1], [])

    def _pass(self, op: Op, targets: Sequence[Value], sources: Sequence[Value]) -> None:
        """Move `sources` to `targets`, with the sizes that `op` learns from them."""
        found = bind_shapes(types_of(targets), types_of(sources))
        learnt = op.binds[1:] if op.name == "for" else op.binds  # The first is the counter.
        if names := [name for name in learnt if name in found]:
            self._emit("size", names, values=tuple(found[name] for name in names))
        if targets:
            self._emit("move", targets, sources)

    def _op(self, op: Op) -> None:
        attrs = {key: attr for key, attr in op.attrs.items() if key != "binds"}
        types = [result.type for result in op.results if isinstance(result.type, TensorType)]
        match op.name:
            case "if":
                self._branch(op)
            case "while" | "for":
                self._loop(op)
            case "call":
                self._call(op)
            case "reshape":
                self._emit("move", op.results, op.operands)
            case "bind":
                self._emit("bind", op.binds, op.operands)
            case "define" | "index":
                self._emit("size", op.binds or op.results, values=(attrs["value"],))
            case "item":
                self._emit("item", op.results, op.operands, dtype=str(op.operands[0].dtype))
            case "queue.alloca":
                nbytes = tuple(type.nbytes for type in types)
                self._emit(op.name, op.results, op.operands, nbytes=nbytes, **attrs)
            case "queue.host_call":
                given = [operand.tensor for operand in op.operands if operand.is_tensor]
                attrs["takes"], attrs["gives"] = (
                    tuple((type.shape, str(type.dtype)) for type in each) for each in (given, types)
                )
                self._emit(op.name, op.results, op.operands, location=op.location, **attrs)
            case "queue.execute" | "queue.dealloca":
                tensors = sum(operand.is_tensor for operand in op.operands)
                self._emit(op.name, op.results, op.operands, bindings=tensors, **attrs)
            case _:
                self._emit(op.name, op.results, op.operands, **attrs)

    def _branch(self, op: Op) -> None:
        otherwise, end = self._new_labels()
        self._emit("jump.zero", (), op.operands, label=otherwise)
        for arm, label in zip(op.regions, (otherwise, end), strict=True):
            held = self._block(arm)
            self._pass(op, op.results, arm.ops[-1].operands)
            self._drop(held)
            if label == otherwise:
                self._emit("jump", label=end)
            self._emit("label", label=label)

    def _loop(self, op: Op) -> None:
        (body,) = op.regions
        start, end = self._new_labels()
        tested = op.name == "while"
        first = 1 if tested else 0  # A while loop's condition comes before what it carries.
        going = Symbol(f"#going{start}")
        self._pass(op, body.arguments, op.operands[first:])
        if tested:
            self._emit("move", [going], op.operands[:1])
        else:
            self._emit("size", [op.binds[0], going], values=(0, dims.maximum(op.attrs["count"], 0)))
        self._emit("label", label=start)
        self._emit("jump.zero", (), [going], label=end)
        held = self._block(body)
        following = body.ops[-1].operands
        if tested:
            self._emit("move", [going], following[:1])
        self._pass(op, body.arguments, following[first:])
        if not tested:
            self._emit("size", [op.binds[0], going], values=(op.binds[0].dim + 1, going.dim - 1))
        self._drop(value for value in held if value not in body.arguments)
        self._emit("pace")
        self._emit("jump", label=start)
        self._emit("label", label=end)
        self._emit("move", op.results, body.arguments)
        self._drop(body.arguments)

    def _call(self, op: Op) -> None:
        callee = self._program.functions[op.attrs["callee"]]
        sizes = bind_shapes(types_of(callee.body.arguments), types_of(op.operands))
        places: dict[Symbol | None, tuple[int, int]] = {}
        for slot, result in enumerate(op.results):
            for axis, dim in enumerate(result.shape if result.is_tensor else ()):
                places.setdefault(dims.as_symbol(dim), (slot, axis))
        self._emit(
            "call",
            (*op.results, *op.binds),
            op.operands,
            callee=callee.name,
            sizes=tuple(sizes.values()),
            learns=tuple(places[name] for name in op.binds),
        )
