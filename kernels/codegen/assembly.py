"""A writer of LLVM assembly with structured control flow.

Each loop or branch is written to a list of its own and spliced in when it closes. So while one is
open, code can still be added in front of it, which is how kernels hoist what a loop does not
change. llvmlite's own builder can do neither that nor vector intrinsics.

Arithmetic, branches and loops on integer constants are worked out here. Each line that is written
costs some 50 microseconds by the time that LLVM has removed it again.
"""

from __future__ import annotations

import functools
import operator
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import numpy as np

Operand: TypeAlias = "Register | int | float"

FLOAT_BITS = {"half": 16, "float": 32, "double": 64}

_FOLDED: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "icmp eq": operator.eq,
    "icmp ne": operator.ne,
    "icmp slt": operator.lt,
    "icmp sle": operator.le,
    "icmp sgt": operator.gt,
    "icmp sge": operator.ge,
    "smin": min,
    "smax": max,
}
"""On signed integers. A true i1 is -1."""
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "udiv": 1, "and": -1, "or": 0}
"""Right operands that change nothing."""
_COMMUTATIVE = ("add", "mul", "and", "or")


@functools.cache
def type_text(kind: str, vector_width: int) -> str:
    return f"<{vector_width} x {kind}>" if vector_width else kind


@functools.cache
def bits_of(kind: str) -> int:
    return FLOAT_BITS.get(kind) or int(kind[1:])


def _float_text(number: int | float, kind: str) -> str:
    exact = float(np.dtype(f"f{FLOAT_BITS[kind] // 8}").type(number))
    return "0x" + struct.pack(">d", exact).hex()


@functools.lru_cache(1024)
def _integer(number: int | float, kind: str) -> tuple[str, int]:
    """Its text, and its value as a signed integer of that kind."""
    if kind == "i1":
        return ("true", -1) if number else ("false", 0)
    half = 1 << (bits_of(kind) - 1)
    return str(value := (int(number) + half) % (2 * half) - half), value


class Register:
    """An LLVM value: a scalar if `vector_width` is 0, else a vector. Operators are signed."""

    __slots__ = ("code", "text", "kind", "vector_width", "type", "known")

    def __init__(
        self, code: Code, text: str, kind: str, vector_width: int = 0, known: int | None = None
    ) -> None:
        self.code, self.text, self.kind, self.vector_width = code, text, kind, vector_width
        self.type = type_text(kind, vector_width)
        self.known = known
        """The value of every element, if this is an integer constant."""

    @property
    def is_float(self) -> bool:
        return self.kind in FLOAT_BITS

    @property
    def suffix(self) -> str:
        """How the name of an intrinsic spells this type."""
        element = (
            "p0" if self.kind == "ptr" else f"{'f' if self.is_float else 'i'}{bits_of(self.kind)}"
        )
        return f"v{self.vector_width}{element}" if self.vector_width else element

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def binary(self, opcode: str, other: Operand) -> Register:
        if not isinstance(other, Register):
            other = self.like(other)
        left, right = self, other
        if left.vector_width != right.vector_width:
            left, right = left.widen(right.vector_width), right.widen(left.vector_width)
        kind = "i1" if "cmp" in opcode else left.kind
        if left.known is not None:
            if right.known is not None and opcode in _FOLDED:
                number = _FOLDED[opcode](left.known, right.known)
                return self.code.constant(number, kind, left.vector_width)
            if opcode in _COMMUTATIVE:
                left, right = right, left
        if right.known is not None:
            if right.known == _NEUTRAL.get(opcode):
                return left
            if right.known == 0 and opcode in ("mul", "and"):
                return right
        return self.code.emit(
            kind, left.vector_width, f"{opcode} {left.type} {left.text}, {right.text}"
        )

    def __add__(self, other: Operand) -> Register:
        return self.binary("fadd" if self.is_float else "add", other)

    def __sub__(self, other: Operand) -> Register:
        return self.binary("fsub" if self.is_float else "sub", other)

    def __mul__(self, other: Operand) -> Register:
        return self.binary("fmul" if self.is_float else "mul", other)

    def __truediv__(self, other: Operand) -> Register:
        return self.binary("fdiv", other)

    def __floordiv__(self, other: Operand) -> Register:
        """For operands that are not negative."""
        return self.binary("udiv", other)

    def __mod__(self, other: Operand) -> Register:
        """For operands that are not negative."""
        return self.binary("urem", other)

    def __and__(self, other: Operand) -> Register:
        return self.binary("and", other)

    def __or__(self, other: Operand) -> Register:
        return self.binary("or", other)

    def __xor__(self, other: Operand) -> Register:
        return self.binary("xor", other)

    def __lshift__(self, other: Operand) -> Register:
        return self.binary("shl", other)

    def __rshift__(self, other: Operand) -> Register:
        return self.binary("ashr", other)

    def __invert__(self) -> Register:
        return self ^ -1

    def __neg__(self) -> Register:
        if self.is_float:
            return self.code.emit(self.kind, self.vector_width, f"fneg {self}")
        return self.like(0) - self

    def __lt__(self, other: Operand) -> Register:
        return self.binary("fcmp olt" if self.is_float else "icmp slt", other)

    def __le__(self, other: Operand) -> Register:
        return self.binary("fcmp ole" if self.is_float else "icmp sle", other)

    def __gt__(self, other: Operand) -> Register:
        return self.binary("fcmp ogt" if self.is_float else "icmp sgt", other)

    def __ge__(self, other: Operand) -> Register:
        return self.binary("fcmp oge" if self.is_float else "icmp sge", other)

    def equals(self, other: Operand) -> Register:
        return self.binary("fcmp oeq" if self.is_float else "icmp eq", other)

    def differs(self, other: Operand) -> Register:
        return self.binary("fcmp une" if self.is_float else "icmp ne", other)

    def like(self, number: int | float) -> Register:
        return self.code.constant(number, self.kind, self.vector_width)

    def convert(self, opcode: str, kind: str) -> Register:
        if kind == self.kind:
            return self
        return self.code.emit(
            kind, self.vector_width, f"{opcode} {self} to {type_text(kind, self.vector_width)}"
        )

    def widen(self, vector_width: int) -> Register:
        """This value in each element of a vector."""
        if self.vector_width or not vector_width:
            return self
        vector, code = type_text(self.kind, vector_width), self.code
        if not self.text.startswith("%"):
            return Register(code, f"splat ({self})", self.kind, vector_width, self.known)
        first = code.emit(self.kind, vector_width, f"insertelement {vector} poison, {self}, i32 0")
        return first.shuffle(first, [0] * vector_width)

    def shuffle(self, other: Register, order: Sequence[int]) -> Register:
        mask = f"<{len(order)} x i32> <{', '.join(f'i32 {at}' for at in order)}>"
        return self.code.emit(self.kind, len(order), f"shufflevector {self}, {other}, {mask}")

    def element(self, number: int) -> Register:
        return self.code.emit(self.kind, 0, f"extractelement {self}, i32 {number}")

    def bits(self) -> Register:
        """A vector of up to 64 truths as one integer."""
        kind = f"i{self.vector_width}"
        return self.code.emit(kind, 0, f"bitcast {self} to {kind}").convert("zext", "i64")

    def select(self, yes: Operand, no: Operand) -> Register:
        code = self.code
        left, right = code.match(yes, no)
        vector_width = self.vector_width or left.vector_width
        if self.known is not None:
            return (left if self.known else right).widen(vector_width)
        return code.emit(
            left.kind,
            vector_width,
            f"select {self}, {left.widen(vector_width)}, {right.widen(vector_width)}",
        )

    def intrinsic(self, name: str, *others: Operand) -> Register:
        """Call an LLVM intrinsic whose operands and result all have one type."""
        operands = self.code.match(self, *others)
        first, last = operands[0], operands[-1]
        if first.known is not None and last.known is not None and name in _FOLDED:
            return first.like(_FOLDED[name](first.known, last.known))
        return self.code.call(
            f"llvm.{name}.{first.suffix}", first.kind, *operands, vector_width=first.vector_width
        )

    def min(self, other: Operand) -> Register:
        return self.intrinsic("smin", other)

    def max(self, other: Operand) -> Register:
        return self.intrinsic("smax", other)

    # An address is an i64, or a vector of them.

    def pointer(self) -> Register:
        return self.convert("inttoptr", "ptr")

    def load(self, kind: str = "i64", vector_width: int = 0) -> Register:
        text = f"load {type_text(kind, vector_width)}, {self.pointer()}, align 1"
        return self.code.emit(kind, vector_width, text)

    def store(self, value: Register) -> None:
        self.code.add(f"store {value}, {self.pointer()}, align 1")

    def prefetch(self) -> None:
        """A hint, which never faults: for reading, into the second level of the data cache."""
        flags = (self.code.constant(flag, "i32") for flag in (0, 2, 1))
        self.code.call("llvm.prefetch.p0", "void", self.pointer(), *flags)

    def word(self, slot: Register | int) -> Register:
        """The address of the 64-bit word number `slot` after this address."""
        return self + slot * 8

    def __getitem__(self, slot: Register | int) -> Register:
        return self.word(slot).load()

    def __setitem__(self, slot: Register | int, value: Operand) -> None:
        self.word(slot).store(self.code.match(self, value)[1])

    def load_shared(self) -> Register:
        return self.code.emit("i64", 0, f"load atomic i64, {self.pointer()} seq_cst, align 8")

    def store_shared(self, value: Operand) -> None:
        """Whoever loads this value with `load_shared` also sees all that came before it."""
        operand = self.code.match(self, value)[1]
        self.code.add(f"store atomic {operand}, {self.pointer()} release, align 8")

    def update_shared(self, opcode: str, value: Operand) -> Register:
        """Atomically "add" to or "xchg" the word here, and return what it was."""
        operand = self.code.match(self, value)[1]
        return self.code.emit("i64", 0, f"atomicrmw {opcode} {self.pointer()}, {operand} seq_cst")

    def swap_if(self, old: Operand, new: Operand) -> Register:
        """Atomically replace `old` here by `new`, and say whether that happened."""
        _, expected, wanted = self.code.match(self, old, new)
        pair = self.code.emit(
            "", 0, f"cmpxchg {self.pointer()}, {expected}, {wanted} seq_cst seq_cst"
        )
        return self.code.emit("i1", 0, f"extractvalue {{i64, i1}} {pair.text}, 1")


class Variable:
    """A mutable local. LLVM keeps it in a register."""

    def __init__(self, first: Register) -> None:
        self._like = first
        self._slot = first.code.reserve(first.type)
        self.set(first)

    def get(self) -> Register:
        like = self._like
        return like.code.emit(like.kind, like.vector_width, f"load {like.type}, {self._slot}")

    def set(self, value: Operand) -> None:
        code = self._like.code
        code.add(f"store {code.match(self._like, value)[1]}, {self._slot}")


class Code:
    """One LLVM module under construction."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._entry: list[str] = []
        self._functions: dict[str, str] = {}
        self._count = 0

    def text(self) -> str:
        wide = '"prefer-vector-width"="512" "min-legal-vector-width"="512"'
        return "\n".join([*self._functions.values(), f"attributes #0 = {{ nounwind {wide} }}"])

    def _fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def add(self, line: str) -> None:
        self.lines.append(line)

    def emit(self, kind: str, vector_width: int, instruction: str) -> Register:
        self._count += 1
        name = f"%v{self._count}"
        self.lines.append(f"{name} = {instruction}")
        return Register(self, name, kind, vector_width)

    def constant(self, number: int | float, kind: str = "i64", vector_width: int = 0) -> Register:
        text, known = (
            (_float_text(number, kind), None) if kind in FLOAT_BITS else _integer(number, kind)
        )
        text = f"splat ({kind} {text})" if vector_width else text
        return Register(self, text, kind, vector_width, known)

    def iota(self, vector_width: int, kind: str = "i64") -> Register:
        return Register(
            self, f"<{', '.join(f'{kind} {n}' for n in range(vector_width))}>", kind, vector_width
        )

    def match(self, *operands: Operand) -> list[Register]:
        """`operands` as registers of one type: numbers become constants, and scalars
        are widened.
        """
        kind, vector_width = "i64", 0
        for each in reversed(operands):
            if isinstance(each, Register):
                kind, vector_width = each.kind, each.vector_width or vector_width
        return [
            each.widen(vector_width)
            if isinstance(each, Register)
            else self.constant(each, kind, vector_width)
            for each in operands
        ]

    def variable(self, first: Operand) -> Variable:
        return Variable(self.match(first)[0])

    def reserve(self, type: str) -> Register:
        """A pointer to space on the stack."""
        slot = Register(self, self._fresh("%slot"), "ptr")
        self._entry.append(f"{slot.text} = alloca {type}")
        return slot

    def words(self, count: int) -> Register:
        """The address of `count` words on the stack."""
        return self.reserve(f"[{count} x i64]").convert("ptrtoint", "i64")

    def call(
        self, callee: str | Register, kind: str, *operands: Operand, vector_width: int = 0
    ) -> Register:
        """Call a function by name or by address. `kind` is that of its result, or "void"."""
        arguments = [self.match(operand)[0] for operand in operands]
        returns = type_text(kind, vector_width)
        if isinstance(callee, str):
            declaration = f"declare {returns} @{callee}({', '.join(a.type for a in arguments)})"
            self._functions.setdefault(callee, declaration)
        target = f"@{callee}" if isinstance(callee, str) else callee.pointer().text
        instruction = f"call {returns} {target}({', '.join(map(str, arguments))})"
        if kind != "void":
            return self.emit(kind, vector_width, instruction)
        self.add(instruction)
        return self.constant(0)

    @contextmanager
    def function(
        self, name: str, count: int, inline: bool = True, cold: bool = False
    ) -> Iterator[list[Register]]:
        """Define a function from `count` i64 values to one, which is 0 unless `give` is used."""
        parameters = [Register(self, self._fresh("%p"), "i64") for _ in range(count)]
        outer, self._entry = self._entry, []
        with self.into([]) as body:
            yield parameters
        flags = "cold noinline #0" if cold else "#0" if inline else "noinline #0"
        head = f"define i64 @{name}({', '.join(map(str, parameters))}) {flags}"
        self._functions[name] = "\n".join([head + " {", *self._entry, *body, "ret i64 0", "}"])
        self._entry = outer

    def defines(self, name: str) -> bool:
        return name in self._functions

    def give(self, value: Operand) -> None:
        """Return `value` from the function."""
        self.lines += [f"ret {self.match(value)[0]}", self._fresh("after") + ":"]

    @contextmanager
    def into(self, lines: list[str]) -> Iterator[list[str]]:
        outer, self.lines = self.lines, lines
        try:
            yield lines
        finally:
            self.lines = outer

    @contextmanager
    def when(self, condition: Register) -> Iterator[None]:
        with self.into([]) as body:
            yield
        if condition.known is not None:
            self.lines += body if condition.known else ()
            return
        then, end = self._fresh("then"), self._fresh("end")
        self.lines += [f"br {condition}, label %{then}, label %{end}", f"{then}:", *body]
        self.lines += [f"br label %{end}", f"{end}:"]

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Register], None]]:
        """Loop for ever. Gives a function that leaves the loop if its argument is true."""
        start, end = self._fresh("loop"), self._fresh("end")

        def leave_if(condition: Register) -> None:
            rest = self._fresh("rest")
            self.lines += [f"br {condition}, label %{end}, label %{rest}", f"{rest}:"]

        with self.into([]) as body:
            yield leave_if
        self.lines += [f"br label %{start}", f"{start}:", *body, f"br label %{start}", f"{end}:"]

    @contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Register]:
        first, end, stride = (each.known for each in self.match(start, stop, step))
        if first is not None and end is not None and stride is not None and first + stride >= end:
            with self.when(self.constant(first < end, "i1")):
                yield self.match(start)[0]
            return
        counter = self.variable(start)
        with self.repeat() as leave_if:
            position = counter.get()
            leave_if(position >= stop)
            yield position
            counter.set(position.binary("add nsw", step))

    @contextmanager
    def each_bit(self, bits: Register) -> Iterator[Register]:
        """Loop over the numbers of the bits that are set."""
        left = self.variable(bits)
        with self.repeat() as leave_if:
            word = left.get()
            leave_if(word.equals(0))
            left.set(word & (word - 1))
            yield self.call("llvm.cttz.i64", "i64", word, self.constant(1, "i1"))

    @contextmanager
    def follow(self, first: Register, link: int) -> Iterator[Register]:
        """Loop over a linked list. A node may be unlinked or reused inside the loop."""
        cursor = self.variable(first)
        with self.repeat() as leave_if:
            node = cursor.get()
            leave_if(node.equals(0))
            cursor.set(node[link])
            yield node
