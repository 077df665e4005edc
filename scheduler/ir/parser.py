"""Reading the text form of the IR."""

import functools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ...errors import CompileError
from . import dims
from .dims import Dim
from .op_rules import first_level
from .program import (
    BFLOAT16,
    ELEMENT_TYPES,
    LEVEL_ORDER,
    MAX_RANK,
    Array,
    Block,
    Function,
    Handle,
    Op,
    Program,
    TensorType,
    Type,
    Value,
    walk,
)
from .source import verify_source
from .verifier import VerifyError, verify

T = TypeVar("T")

KINDS = ("public", "private", "executable", "commands")
MAX_NESTING = 64
MAX_TERMS = 100
MAX_SIZE_TEXT = 1 << 20

_STRING = r'"(?:[^"\\\n]|\\.)*"'
_WORD = r"[A-Za-z_][A-Za-z0-9_.]*"
_TOKEN = re.compile(
    rf"""(?P<space>(?:\s|//[^\n]*)*+)
    (?:(?P<number>[0-9]+(?:\.[0-9]*)?(?:e[-+]?[0-9]+)?)
    |(?P<word>{_WORD})
    |(?P<string>{_STRING})
    |(?P<symbol>\${_STRING})
    |(?P<name>@(?:{_WORD}|{_STRING}))
    |(?P<value>%[A-Za-z0-9_.]+)
    |(?P<mark>[-+*=:,()\[\]{{}}<>])
    |(?P<stray>.)
    |(?P<end>\Z))""",
    re.VERBOSE,
)
_PLAIN_TYPE = re.compile(rf"\w+\[(?:[^]$/]|\${_STRING})*+\]")
"""One with no comment in it."""
_HANDLES = {handle.value: handle for handle in Handle}
_LITERALS = {"true": True, "false": False, "none": None}


class Token(NamedTuple):
    kind: str
    text: str
    offset: int


def parse(text: str, source: str = "<text>") -> Program:
    """Read and verify a program of any level. Each weight gets a stand-in of zeros."""
    return Parser(text, source).program()


def parse_source(text: str, source: str, weights: Mapping[str, Array]) -> Program:
    """Read a program that has not been scheduled, and make sure that it is safe to run."""
    return Parser(text, source, weights).program(verify_source)


class Parser:
    def __init__(self, text: str, source: str, weights: Mapping[str, Array] | None = None) -> None:
        self._starts: dict[Op | Function | None, Token] = {}
        self._text, self._source, self._given = text, source, weights
        self._go_to(0)
        self._starts[None] = self._next
        self._depth = 0
        self._weights: dict[str, Array] = {}
        self._values: dict[str, Value] = {}
        # The sizes deep in a network are long, and stand in its text again and again.
        self._types: dict[str, TensorType] = {}
        self._apply = functools.cache(lambda name, left, right: dims.SYMBOLIC[name](left, right))

    def program(self, *checks: Callable[[Program], None]) -> Program:
        """The program, once it has passed the verifier and `checks`."""
        try:
            program = self._program()
            for check in (verify, *checks):
                check(program)
        except VerifyError as error:
            raise self.error_at(error.subject, error.reason) from None
        except dims.TooComplicated as error:
            raise self.error(str(error), self._next) from None
        return program

    def error_at(self, subject: Op | Function | None, message: str) -> CompileError:
        """An error at the text of `subject`, or at the first word if it has none."""
        return self.error(message, self._starts.get(subject, self._starts[None]))

    def error(self, message: str, token: Token) -> CompileError:
        line = self._text.count("\n", 0, token.offset) + 1
        column = token.offset - self._text.rfind("\n", 0, token.offset)
        return CompileError(f"{self._source}:{line}:{column}: {message}")

    def _go_to(self, offset: int) -> None:
        self._tokens = (
            Token(match.lastgroup or "", match[match.lastindex or 0], match.end("space"))
            for match in _TOKEN.finditer(self._text, offset)
        )
        self._next = next(self._tokens)

    def _advance(self) -> None:
        self._next = next(self._tokens, self._next)

    def _unexpected(self, wanted: str) -> CompileError:
        found = repr(self._next.text[:40]) if self._next.text else "the end of the file"
        return self.error(f"expected {wanted}, but found {found}", self._next)

    def _accept(self, text: str) -> bool:
        if found := self._next.text == text:
            self._advance()
        return found

    def _expect(self, text: str) -> None:
        if not self._accept(text):
            raise self._unexpected(repr(text))

    def _take(self, kind: str, wanted: str) -> Token:
        token = self._next
        if token.kind != kind:
            raise self._unexpected(wanted)
        self._advance()
        return token

    def _nested(self, read: Callable[[], T]) -> T:
        self._depth += 1
        if self._depth > MAX_NESTING:
            raise self.error(f"nested more than {MAX_NESTING} deep", self._next)
        result = read()
        self._depth -= 1
        return result

    def _several(self, read: Callable[[], T]) -> list[T]:
        items = [self._nested(read)]
        while self._accept(","):
            items.append(self._nested(read))
        return items

    def _list(self, brackets: str, read: Callable[[], T]) -> list[T]:
        self._expect(brackets[0])
        items = [] if self._next.text == brackets[1] else self._several(read)
        self._expect(brackets[1])
        return items

    def _unquote(self, kind: str, wanted: str) -> str:
        token = self._take(kind, wanted)
        text = token.text if kind == "string" else token.text[1:]
        try:
            return str(json.loads(text)) if text.startswith('"') else text
        except ValueError:
            raise self.error("this string has a bad escape or character", token) from None

    def _program(self) -> Program:
        program = Program()
        while (start := self._next).kind != "end":
            if start.text not in (*KINDS, "weight", "global"):
                raise self._unexpected(f"one of {', '.join(KINDS)}, weight or global")
            self._advance()
            name = self._unquote("name", "a name such as @main")
            tables: dict[str, Mapping[str, object]] = {
                "weight": self._weights,
                "global": program.globals,
            }
            if name in tables.get(start.text, program.functions):
                raise self.error(f"@{name} is defined twice", start)
            if start.text == "weight":
                self._weights[name] = self._weight(name, start)
            elif start.text == "global":
                program.globals[name] = self._array() if self._accept("=") else None
            else:
                self._values = {}
                arguments = self._list("()", self._argument)
                attrs = self._attrs()
                function = Function(name, start.text, self._block(arguments), attrs)
                self._starts[program.add(function)] = start
        # The text does not say, so it is the earliest level that has all of its operations.
        levels = (first_level(op) for f in program.functions.values() for op in walk(f.body))
        program.level = max(levels, key=LEVEL_ORDER.index, default="input")
        return program

    def _weight(self, name: str, start: Token) -> Array:
        self._expect(":")
        dtype, shape = self._static_type()
        if self._given is None:
            try:
                return np.broadcast_to(np.zeros((), dtype), shape)
            except ValueError:
                raise self.error("this weight is too large", start) from None
        if (array := self._given.get(name)) is None:
            raise self.error(f"the data of @{name} is missing", start)
        if dtype == BFLOAT16 and array.dtype == np.uint16:  # A file has the bits.
            array = array.view(dtype)
        if (array.dtype, array.shape) != (dtype, shape):
            raise self.error(f"the data of @{name} has another type", start)
        return array

    def _static_type(self) -> tuple[np.dtype[Any], Any]:
        start = self._next
        type = self._type()
        if not isinstance(type, TensorType) or not all(isinstance(d, int) for d in type.shape):
            raise self.error("an array needs a tensor type with fixed sizes", start)
        return type.dtype, type.shape

    def _define(self, token: Token, value: Value) -> Value:
        if token.text in self._values:
            raise self.error(f"{token.text} is defined twice", token)
        self._values[token.text] = value
        return value

    def _argument(self) -> Value:
        token = self._take("value", "a value such as %0")
        self._expect(":")
        return self._define(token, Value(self._type()))

    def _operand(self) -> Value:
        token = self._take("value", "a value such as %0")
        if token.text not in self._values:
            raise self.error(f"{token.text} is not defined here", token)
        return self._values[token.text]

    def _block(self, arguments: list[Value]) -> Block:
        self._expect("{")
        block = Block(arguments)
        while not self._accept("}"):
            block.ops.append(self._op())
        return block

    def _region(self) -> Block:
        outside = len(self._values)
        block = self._block(self._list("()", self._argument) if self._next.text == "(" else [])
        while len(self._values) > outside:
            self._values.popitem()
        return block

    def _op(self) -> Op:
        start = self._next
        names = []
        if start.kind == "value":
            names = self._several(lambda: self._take("value", "a value such as %0"))
            self._expect("=")
        name = self._take("word", "an operation or '}'").text
        operands, attrs = self._list("()", self._operand), self._attrs()
        op = Op(name, operands, self._several(self._type) if self._accept(":") else [], attrs)
        if len(names) != len(op.results):
            raise self.error(f"{len(names)} results have {len(op.results)} types", start)
        if self._accept("loc"):
            self._expect("(")
            op.location = self._unquote("string", "a string")
            self._expect(")")
        while self._next.text in ("(", "{"):
            op.regions.append(self._nested(self._region))
        for token, result in zip(names, op.results, strict=True):
            self._define(token, result)
        self._starts[op] = start
        return op

    def _type(self) -> Type:
        start = self._next
        if start.text not in ELEMENT_TYPES and start.text not in _HANDLES:
            raise self._unexpected("a type such as f32[2, n]")
        if start.text in _HANDLES:
            self._advance()
            return _HANDLES[start.text]
        if (plain := _PLAIN_TYPE.match(self._text, start.offset)) is None:
            return self._tensor_type()
        if plain[0] in self._types:
            self._go_to(plain.end())
        else:
            self._types[plain[0]] = self._tensor_type()
        return self._types[plain[0]]

    def _tensor_type(self) -> TensorType:
        start = self._take("word", "a type")
        shape = tuple(self._list("[]", self._dim))
        if len(shape) > MAX_RANK or any(isinstance(d, int) and not 0 <= d < 2**62 for d in shape):
            raise self.error(f"a tensor has up to {MAX_RANK} sizes, from 0 to 2**62", start)
        return TensorType(shape, ELEMENT_TYPES[start.text])

    def _attrs(self) -> dict[str, Any]:
        def pair() -> tuple[str, Any]:
            key = self._take("word", "the name of an attribute").text
            self._expect("=")
            return key, self._attr()

        return dict(self._list("<>", pair)) if self._next.text == "<" else {}

    def _attr(self) -> Any:
        token = self._next
        if token.text in _LITERALS:
            self._advance()
            return _LITERALS[token.text]
        if token.kind == "string":
            return self._unquote("string", "a string")
        if token.text == "[":
            return tuple(self._list("[]", self._attr))
        return self._array() if token.kind == "name" or token.text == "dense" else self._dim()

    def _array(self) -> Array:
        start = self._next
        if not self._accept("dense"):
            name = self._unquote("name", "a weight or a dense array")
            if name not in self._weights:
                raise self.error(f"the weight @{name} is not declared", start)
            return self._weights[name]
        dtype, shape = self._static_type()

        def item() -> Any:
            sign = "-" if self._accept("-") else ""
            token = self._next
            if token.kind not in ("number", "word"):
                raise self._unexpected("a number")
            self._advance()
            if dtype.kind == "b":
                return bool(("false", "true").index(sign + token.text))
            return float(sign + token.text) if dtype.kind == "f" else int(sign + token.text)

        try:
            with np.errstate(over="ignore"):
                return np.array(self._list("()", item), dtype).reshape(shape)
        except (ValueError, OverflowError):
            raise self.error("these elements do not fit the array's type", start) from None

    def _dim(self) -> Dim:
        parts = [-self._term() if self._accept("-") else self._term()]
        while self._next.text in ("+", "-"):
            sign = 1 if self._next.text == "+" else -1
            self._advance()
            parts.append(sign * self._term())
        return parts[0] if len(parts) == 1 else dims.total(parts)

    def _term(self) -> Dim:
        result, factors = self._factor(), 1
        while self._accept("*"):
            result, factors = result * self._factor(), factors + 1
            if max(len(dims.terms(result)), factors) > MAX_TERMS:
                raise self.error(f"a size has more than {MAX_TERMS} terms or factors", self._next)
        return result

    def _factor(self) -> Dim:
        token = self._next
        if token.kind == "symbol":
            return dims.symbol(self._unquote("symbol", "a symbol"))
        if token.kind == "number" and token.text.isdigit() and len(token.text) <= 40:
            self._advance()
            return int(token.text)
        name = self._take("word", "a size").text
        if name not in dims.SYMBOLIC:
            return dims.symbol(name)
        arguments = self._list("()", self._dim)
        if len(arguments) != 2:
            raise self.error(f"{name} takes two sizes", token)
        if any(len(str(argument)) > MAX_SIZE_TEXT for argument in arguments):
            raise self.error(f"a size is longer than {MAX_SIZE_TEXT} characters", token)
        return self._apply(name, *arguments)
