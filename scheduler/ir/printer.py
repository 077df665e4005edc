"""The text form of the IR."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from .program import DTYPE_NAMES, Array, Block, Function, Op, Program, TensorType, Value

INLINE_ELEMENTS = 16
"""Larger arrays are weights: the text names them and gives their type, but not their contents."""

_PLAIN_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.]*")


def quote_name(name: str) -> str:
    return "@" + (name if _PLAIN_NAME.fullmatch(name) else json.dumps(name))


class Printer:
    def __init__(self, locations: bool = True) -> None:
        self.weights: dict[int, tuple[str, Array]] = {}
        self._locations = locations
        self._names: dict[Value, str] = {}

    def program(self, program: Program) -> str:
        header = [
            f"global {quote_name(name)}" + ("" if first is None else f" = {self.attr(first)}")
            for name, first in program.globals.items()
        ]
        functions = [self.function(function) for function in program.functions.values()]
        weights = [
            f"weight @{name} : {TensorType(array.shape, array.dtype)}"
            for name, array in self.weights.values()
        ]
        return "\n\n".join(filter(None, ["\n".join(weights + header), *functions])) + "\n"

    def function(self, function: Function) -> str:
        self._names = {}
        arguments = self._declare(function.body.arguments)
        head = f"{function.kind} {quote_name(function.name)}({arguments})"
        lines = [f"{head}{self.attrs(function.attrs)} {{", *self._ops(function.body, "  "), "}"]
        return "\n".join(lines)

    def _name(self, value: Value) -> str:
        return self._names.setdefault(value, f"%{len(self._names)}")

    def _declare(self, values: Iterable[Value]) -> str:
        return ", ".join(f"{self._name(value)}: {value.type}" for value in values)

    def _ops(self, block: Block, indent: str) -> list[str]:
        return [line for op in block.ops for line in self._op(op, indent)]

    def _op(self, op: Op, indent: str) -> list[str]:
        text = indent
        if op.results:
            text += ", ".join(map(self._name, op.results)) + " = "
        text += f"{op.name}({', '.join(map(self._name, op.operands))}){self.attrs(op.attrs)}"
        if op.results:
            text += " : " + ", ".join(str(result.type) for result in op.results)
        if op.location and self._locations:
            text += f" loc({json.dumps(op.location)})"
        lines = [text]
        for region in op.regions:
            lines[-1] += f" ({self._declare(region.arguments)}) {{" if region.arguments else " {"
            lines += [*self._ops(region, indent + "  "), indent + "}"]
        return lines

    def attrs(self, attrs: Mapping[str, Any]) -> str:
        pairs = [f"{key} = {self.attr(attr)}" for key, attr in attrs.items()]
        return f" <{', '.join(pairs)}>" if pairs else ""

    def attr(self, attr: Any) -> str:
        if attr is None or isinstance(attr, bool):
            return str(attr).lower()
        if isinstance(attr, str):
            return json.dumps(attr)
        if isinstance(attr, tuple):
            return f"[{', '.join(map(self.attr, attr))}]"
        if callable(attr):
            return json.dumps(getattr(attr, "__qualname__", type(attr).__qualname__))
        if not isinstance(attr, np.ndarray):
            return str(attr)
        if attr.size > INLINE_ELEMENTS or attr.dtype not in DTYPE_NAMES:
            return "@" + self.weights.setdefault(id(attr), (f"w{len(self.weights)}", attr))[0]
        shape = ", ".join(map(str, attr.shape))
        items = ", ".join(str(item).lower() for item in attr.flat)
        return f"dense {DTYPE_NAMES[attr.dtype]}[{shape}] ({items})"


def to_text(program: Program, locations: bool = True) -> str:
    return Printer(locations).program(program)
