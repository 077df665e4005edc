"""The data and control dependences within one Python function, read from its bytecode.

Source text is not always there to parse. The stack is followed by each instruction's net effect, so
an opcode that is not named here just makes its result depend on all that it pops.
"""

from __future__ import annotations

import bisect
import dis
import enum
import functools
import inspect
import operator
import types
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

UNKNOWN = object()
"""What `resolve` gives for an expression that it would have to run."""


class Role(enum.Enum):
    CONSTANT = enum.auto()
    LOAD = enum.auto()
    CLOSURE = enum.auto()
    """Hands a variable to an inner function."""
    STORE = enum.auto()
    ATTRIBUTE = enum.auto()
    STORE_ATTRIBUTE = enum.auto()
    SUBSCRIPT = enum.auto()
    STORE_SUBSCRIPT = enum.auto()
    IN_PLACE = enum.auto()
    REMAINDER = enum.auto()
    CALL = enum.auto()
    TUPLE = enum.auto()
    UNPACK = enum.auto()
    BRANCH = enum.auto()
    DISCARD = enum.auto()
    RETURN = enum.auto()
    JOIN = enum.auto()
    """Is one of its operands, depending on the path that was taken."""
    OTHER = enum.auto()


_ROLES = {
    Role.CONSTANT: ("LOAD_CONST", "LOAD_SMALL_INT"),
    Role.LOAD: ("LOAD_FAST", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLOSURE"),
    Role.STORE: ("STORE_FAST", "STORE_GLOBAL", "STORE_NAME", "STORE_DEREF"),
    Role.ATTRIBUTE: ("LOAD_ATTR", "LOAD_METHOD"),
    Role.STORE_ATTRIBUTE: ("STORE_ATTR",),
    Role.SUBSCRIPT: ("BINARY_SUBSCR", "BINARY_SLICE"),
    Role.STORE_SUBSCRIPT: ("STORE_SUBSCR", "STORE_SLICE"),
    Role.CALL: ("CALL",),
    Role.TUPLE: ("BUILD_TUPLE",),
    Role.UNPACK: ("UNPACK_SEQUENCE",),
    Role.BRANCH: ("POP_JUMP", "JUMP_IF", "FOR_ITER"),
    Role.DISCARD: ("POP_TOP",),
    Role.RETURN: ("RETURN_VALUE", "RETURN_CONST", "YIELD_VALUE"),
}
"""How the names of the opcodes with each role begin."""
_SOURCES = (Role.CONSTANT, Role.LOAD, Role.TUPLE, Role.OTHER)
_NULL = object()
"""Marks the empty slot beside a callee that is not a method."""
_PREFIXES = ("EXTENDED_ARG", "KW_NAMES", "PRECALL")
"""These are part of the instruction that follows."""
_NO_RESULT = (
    *("STORE_", "POP_", "DELETE_", "JUMP", "RETURN_", "RAISE", "RERAISE", "END_FOR", "NOP"),
    *("NOT_TAKEN", "RESUME", "MAKE_CELL", "COPY_FREE_VARS"),
)
_FILLERS = ("LIST_APPEND", "LIST_EXTEND", "SET_ADD", "SET_UPDATE", "MAP_ADD", "DICT_")
_EXITS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")


@dataclass(eq=False)
class Node:
    """One step of a function. A call's first operand is its callee, and a store's is its value."""

    code: types.CodeType
    role: Role
    line: int
    argument: Any = None
    """The name of a variable or an attribute, a constant, or the place of an unpacked item."""
    operands: list[Node] = field(default_factory=list)
    item: str | None = None
    """The key, if this is the `table` of `table["key"]`."""

    @property
    def place(self) -> str:
        return f"{self.code.co_filename}:{self.line}"

    @property
    def name(self) -> str | None:
        """The variable or the attribute that this reads or writes."""
        named = (Role.LOAD, Role.STORE, Role.ATTRIBUTE, Role.STORE_ATTRIBUTE)
        return self.argument if self.role in named else None


class Dataflow:
    def __init__(self, code: types.CodeType) -> None:
        self.code = code
        self.nodes: list[Node] = []
        self._steps = list(dis.get_instructions(code))
        self._offsets = [step.offset for step in self._steps]
        self._made: list[list[Node]] = [[] for _ in self._steps]
        self._handlers: list[int] = []
        """The steps that no jump leads to. An exception may, from anywhere."""
        self._follow_stack()

    def at(self, offset: int) -> Node:
        """The step that a frame is at, given its `f_lasti`."""
        position = max(bisect.bisect_right(self._offsets, offset) - 1, 0)
        return next(made for made in self._made[position:] if made)[0]

    def controlled(self) -> Iterator[tuple[Node, list[Node]]]:
        """Each branch, and the steps that run on one side of it only."""
        # The compiler copies short endings into both arms. Such copies count as one step.
        labels = [(step.positions, step.opname, step.arg) for step in self._steps]
        numbers = {label: number for number, label in enumerate(labels)}
        bits = [1 << numbers[label] for label in labels]
        successors = [self._successors(position) for position in range(len(labels))]
        post_dominators, before = [-1] * len(labels), None
        while post_dominators != before:
            before = list(post_dominators)
            for position in reversed(range(len(labels))):
                after = [post_dominators[each] for each in successors[position]] or [0]
                post_dominators[position] = bits[position] | functools.reduce(operator.and_, after)
        for made, arms in zip(self._made, successors, strict=True):
            if len(arms) == 2:
                one_sided = post_dominators[arms[0]] ^ post_dominators[arms[1]]
                steps = zip(self._made, bits, strict=True)
                yield made[0], [node for nodes, bit in steps if bit & one_sided for node in nodes]

    def uses(self, store: Node) -> Iterator[Node]:
        """The loads of a local variable that can see what `store` put in it."""
        start = next(at for at, made in enumerate(self._made) if store in made)
        rest = self._made[start][self._made[start].index(store) + 1 :]
        waiting = [(start, rest), *((at, self._made[at]) for at in self._handlers)]
        seen: set[int] = set()
        while waiting:
            position, nodes = waiting.pop()
            for node in (node for node in nodes if node.name == store.name):
                if node.role is Role.STORE:
                    break
                yield from [node] if node.role is Role.LOAD else []
            else:
                fresh = set(self._successors(position)) - seen
                seen |= fresh
                waiting += [(at, self._made[at]) for at in fresh]

    def _successors(self, position: int) -> list[int]:
        step = self._steps[position]
        jumps = [self._offsets.index(step.argval)] if step.opcode in dis.hasjrel else []
        always_jumps = jumps and _role(step) is not Role.BRANCH
        ends = step.opname in _EXITS or position + 1 == len(self._steps)
        return jumps if always_jumps or ends else [position + 1, *jumps]

    def _follow_stack(self) -> None:
        arriving: dict[int, list[list[Node]]] = {}
        carried, line = 0, self.code.co_firstlineno
        for position, step in enumerate(self._steps):
            line = (step.positions and step.positions.lineno) or line
            if position and position not in arriving:
                self._handlers.append(position)
            stack = self._join(arriving.pop(position, [[]]), line)
            effect = carried + dis.stack_effect(step.opcode, step.arg, jump=False)
            carried = effect if step.opname in _PREFIXES else 0
            depth, before, first = len(stack), list(stack), len(self.nodes)
            if step.opname not in _PREFIXES:
                self._apply(step, effect, stack, line)
            self._made[position] = self.nodes[first:]
            for following in self._successors(position):
                if following == position + 1:
                    arriving.setdefault(following, []).append(stack)
                elif following > position:
                    kept = depth + dis.stack_effect(step.opcode, step.arg, jump=True)
                    arriving.setdefault(following, []).append((before + stack[depth:])[:kept])

    def _join(self, stacks: list[list[Node]], line: int) -> list[Node]:
        """Where paths meet, a value depends on what each of them brings."""
        tops = zip(*map(reversed, stacks), strict=False)
        return [
            slot[0] if len(set(slot)) == 1 else self._add(Role.JOIN, line, None, list(slot))
            for slot in tops
        ][::-1]

    def _add(self, role: Role, line: int, argument: Any, operands: list[Node]) -> Node:
        self.nodes.append(Node(self.code, role, line, argument, operands))
        if role in (Role.SUBSCRIPT, Role.STORE_SUBSCRIPT):
            table, key = operands[-2:]
            if key.role is Role.CONSTANT and isinstance(key.argument, str):
                table.item = key.argument
        return self.nodes[-1]

    def _apply(self, step: dis.Instruction, effect: int, stack: list[Node], line: int) -> None:
        name, role, count = step.opname, _role(step), step.arg or 0

        if role is Role.LOAD and name.startswith(("LOAD_FAST", "LOAD_CLOSURE")):
            shared = (*self.code.co_cellvars, *self.code.co_freevars)
            variables = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            roles = [Role.CLOSURE if each in shared else role for each in variables]
            stack += [self._add(r, line, v, []) for r, v in zip(roles, variables, strict=True)]
            return

        def pop(wanted: int) -> list[Node]:
            # An exception handler starts with values that no instruction pushed.
            filler = [Node(self.code, Role.OTHER, line)] * (wanted - len(stack))
            return filler + [stack.pop() for _ in range(wanted - len(filler))][::-1]

        def add(operands: list[Node], argument: Any = step.argval) -> Node:
            return self._add(role, line, argument, operands)

        if name in ("COPY", "SWAP"):
            top = pop(count)
            stack += [*top, top[0]] if name == "COPY" else [top[-1], *top[1:-1], top[0]]
        elif role is Role.STORE and isinstance(step.argval, tuple):  # Two in one.
            second = Role.STORE if name.endswith("STORE_FAST") else Role.LOAD
            for each, variable in zip((role, second), step.argval, strict=True):
                node = self._add(each, line, variable, pop(each is Role.STORE))
                stack += [node] * (each is Role.LOAD)
        elif name.startswith(_FILLERS):
            added, below = add(pop(-effect)), pop(count)
            below[0].operands.append(added)
            stack += below
        elif name.startswith(_NO_RESULT):
            add(pop(1 if name == "RETURN_VALUE" else -effect))
        elif role is Role.UNPACK:
            whole = pop(1)
            stack += [add(whole, place) for place in range(count)][::-1]
        elif effect > 0 and name.startswith(("LOAD_", "BUILD_", "PUSH_")) and role in _SOURCES:
            node = add([], _NULL if name == "PUSH_NULL" else step.argval)
            stack += [Node(self.code, Role.OTHER, line, _NULL)] * (effect - 1) + [node]
        else:
            operands = pop(1 - min(effect, 0))
            if role is Role.CALL:  # A callee takes two slots.
                operands = [node for node in dict.fromkeys(operands) if node.argument is not _NULL]
            stack += [add(operands)] * (1 + max(effect, 0))


def _role(step: dis.Instruction) -> Role:
    if step.opname == "BINARY_OP":
        by_sign = {"[]": Role.SUBSCRIPT, "%": Role.REMAINDER}
        return Role.IN_PLACE if "=" in step.argrepr else by_sign.get(step.argrepr, Role.OTHER)
    if step.opname.startswith("CALL_INTRINSIC"):
        return Role.OTHER
    matching = (role for role, starts in _ROLES.items() if step.opname.startswith(starts))
    return next(matching, Role.OTHER)


def is_local(code: types.CodeType, name: str) -> bool:
    return name in code.co_varnames and name not in code.co_cellvars


def variable(code: types.CodeType, name: str) -> Hashable:
    """A key for a variable. Globals, and those that closures share, are told apart by name only."""
    return (id(code), name) if is_local(code, name) else ("shared", name)


def base_of(node: Node) -> Node:
    """`a.b` in `a.b[i][j]`."""
    while node.role is Role.SUBSCRIPT:
        node = node.operands[0]
    return node


def resolve(node: Node, frame: types.FrameType) -> Any:
    """The value now of a constant, a variable or a chain of attributes. Runs no property."""
    if node.role is Role.CONSTANT:
        return node.argument
    if node.role is Role.LOAD:
        for namespace in (frame.f_locals, frame.f_globals, frame.f_builtins):
            if node.argument in namespace:
                return namespace[node.argument]
    if node.role is not Role.ATTRIBUTE or (owner := resolve(node.operands[0], frame)) is UNKNOWN:
        return UNKNOWN
    if issubclass(type(owner), types.ModuleType):
        return getattr(owner, node.argument, UNKNOWN)
    return inspect.getattr_static(owner, node.argument, UNKNOWN)
