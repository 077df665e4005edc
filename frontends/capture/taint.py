"""Taint analysis: whether a value that the user's Python computed can influence the program.

It tells a clock that is only logged from one that ends up in a result. It covers the functions that
ran, with the calls between them as they happened. It knows attributes and the keys of dicts by
name alone, and not when they are set, so it errs towards saying that a value matters.

Besides steps and variables, the graph has three kinds of key: ("contents", variable) for a change
in place, ("item", name) for `table["name"]`, and ("items", variable) for all such of one table.
"""

import inspect
import types
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator

import numpy as np

from .dataflow import UNKNOWN, Dataflow, Node, Role, base_of, is_local, resolve, variable
from .tracer import Tracer

_MUTABLE = (Tracer, np.ndarray, list, dict, set, deque, bytearray)
_LOGGERS = frozenset(
    ("print", "debug", "info", "warning", "warn", "error", "exception", "critical", "log")
)
"""Functions that are taken to change nothing."""


def _key(node: Node) -> Hashable:
    """The variable or the attribute that `node` names, or else the node itself."""
    if node.role in (Role.ATTRIBUTE, Role.STORE_ATTRIBUTE):
        return "attribute", node.argument
    return node if node.name is None else variable(node.code, node.name)


def _contents(node: Node) -> Hashable:
    """A key that is tainted when the object that `node` gives, or its base, is changed in place."""
    return "contents", _key(base_of(node))


def _receiver(call: Node) -> list[Node]:
    callee = call.operands[0]
    return callee.operands[:1] if callee.role is Role.ATTRIBUTE else []


class TaintGraph:
    def __init__(self) -> None:
        self._flows: dict[int, Dataflow] = {}
        self._ran: dict[int, Dataflow] = {}
        self._edges: dict[Hashable, list[Hashable]] = defaultdict(list)
        """Those that only the run could show."""
        self._callees: dict[Node, dict[int, Dataflow]] = defaultdict(dict)
        self._bound: set[Node] = set()
        """Calls whose arguments are followed into the callee, and not straight to the result."""
        self._of_arrays: set[Node] = set()
        """Attributes of arrays and of NumPy, such as `x.mean`, which is no `self.mean`."""
        self._roots: dict[int, Dataflow] = {}

    def flow_of(self, code: types.CodeType) -> Dataflow:
        if id(code) not in self._flows:
            self._flows[id(code)] = Dataflow(code)
        return self._flows[id(code)]

    def step_of(self, frame: types.FrameType) -> Node:
        return self.flow_of(frame.f_code).at(frame.f_lasti)

    def nodes(self) -> Iterator[Node]:
        return (node for flow in self._ran.values() for node in flow.nodes)

    def link(self, cause: Node, effect: Node) -> None:
        self._edges[cause].append(effect)

    def enter(self, frame: types.FrameType, caller: types.FrameType | None) -> None:
        """Record a call. `caller` is the nearest frame of the user's, if there is one."""
        code = frame.f_code
        flow = self._ran[id(code)] = self.flow_of(code)
        if caller is None:
            self._roots[id(code)] = flow
            return
        site = self.step_of(caller)
        self._callees[site][id(code)] = flow
        arguments = site.operands
        if site.role is Role.CALL:
            arguments = [*_receiver(site), *site.operands[1:]]
            is_builtin = isinstance(resolve(site.operands[0], caller), types.BuiltinFunctionType)
            resumes = code.co_flags & inspect.CO_GENERATOR
            if frame.f_back is caller and not is_builtin and not resumes:
                self._bound.add(site)
        self._bind({node: resolve(node, caller) for node in arguments}, frame)

    def _bind(self, arguments: dict[Node, object], frame: types.FrameType) -> None:
        """Match arguments to parameters by identity, which no way of passing them upsets."""
        code, values = frame.f_code, frame.f_locals
        starred = (code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)).bit_count()
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred]
        held = [values.get(name) for name in names]
        loose = [node for node, given in arguments.items() if all(given is not v for v in held)]
        for name, value in zip(names, held, strict=True):
            parameter = variable(code, name)
            matched = [node for node, given in arguments.items() if given is value]
            if len(matched) < sum(other is value for other in held):
                # A traced value can have been influenced only where an op was emitted, or by
                # being chosen, as in `layers[k]`.
                is_traced = type(value) is Tracer
                matched += [n for n in loose if not is_traced or n.role is Role.SUBSCRIPT]
            for node in matched:
                self._edges[node].append(parameter)
                for change in ("contents", "items"):
                    self._edges[change, parameter].append(_contents(node))

    def leave(self, frame: types.FrameType) -> None:
        """Learn from the values that a function's variables hold when it ends."""
        for node in self.flow_of(frame.f_code).nodes:
            if node.role is Role.DISCARD and (call := node.operands[0]).role is Role.CALL:
                self._edges[call] += map(_contents, _changed_by(call, frame))
            elif node.role is Role.ATTRIBUTE and _is_of_array(node, frame):
                self._of_arrays.add(node)

    def is_dropped(self, node: Node) -> bool:
        """Whether nothing is done with the result of `node`."""
        nodes = self.flow_of(node.code).nodes
        return any(each.role is Role.DISCARD and each.operands == [node] for each in nodes)

    def readers(self, is_wanted: Callable[[Node], bool]) -> list[Node]:
        roles = (Role.LOAD, Role.ATTRIBUTE)
        reads = (node for node in self.nodes() if node.role in roles)
        return [node for node in reads if node not in self._of_arrays and is_wanted(node)]

    def writers(self, is_wanted: Callable[[Node], bool]) -> list[Node]:
        """The steps that assign a wanted variable or attribute, or store into what it holds."""
        return [
            node
            for node in self.nodes()
            if (target := _target(node)) is not None and is_wanted(base_of(target))
        ]

    def influential(self, sinks: Iterable[Node]) -> set[Hashable]:
        """All that can influence one of `sinks`, or what the traced function returns."""
        causes: dict[Hashable, list[Hashable]] = defaultdict(list)
        for cause, effect in self._all_edges():
            causes[effect].append(cause)
        found: set[Hashable] = {*sinks, *(n for f in self._roots.values() for n in _returns(f))}
        waiting = list(found)
        while waiting:
            fresh = set(causes.get(waiting.pop(), ())) - found
            found |= fresh
            waiting += fresh
        return found

    def _all_edges(self) -> Iterator[tuple[Hashable, Hashable]]:
        for cause, effects in self._edges.items():
            yield from ((cause, effect) for effect in effects)
        for flow in self._ran.values():
            for branch, steps in flow.controlled():
                for step in steps:
                    yield branch, step
                    for callee in self._callees.get(step, {}).values():
                        yield from ((branch, node) for node in callee.nodes)
        for node in self.nodes():
            yield from ((cause, node) for cause in self._causes(node))
            if node.role in (Role.STORE, Role.STORE_ATTRIBUTE):
                if node.role is Role.STORE and is_local(node.code, node.argument):
                    yield from ((node, load) for load in self.flow_of(node.code).uses(node))
                else:
                    yield node, _key(node)
                if base_of(node.operands[0]).name is not None:  # It is now an alias, or a view.
                    for change in ("contents", "items"):
                        yield (change, _key(node)), _contents(node.operands[0])
            elif (target := _target(node)) is not None:
                if (key := base_of(target).item) is None:
                    yield node, _contents(target)
                else:
                    yield from ((node, ("item", key)), (node, ("items", _key(base_of(target)))))

    def _causes(self, node: Node) -> Iterator[Hashable]:
        if node.role in (Role.LOAD, Role.ATTRIBUTE) and node not in self._of_arrays:
            yield from (_key(node), _contents(node))
            yield ("items", _key(node)) if node.item is None else ("item", node.item)
        # If an inner function ran, it shows what becomes of the variable. A host call does not run.
        if node.role is Role.CLOSURE and not self._is_used_within(node.argument):
            yield from (
                key := variable(node.code, node.argument),
                ("contents", key),
                ("items", key),
            )
        if node.role is Role.UNPACK and (items := self._returned_items(node)):
            yield from items
            return
        for callee in self._callees.get(node, {}).values():
            yield from _returns(callee)
        is_print = node.role is Role.CALL and node.operands[0].name == "print"
        stops = is_print or node in self._bound or node.role is Role.STORE_ATTRIBUTE
        yield from node.operands[:1] if stops else node.operands

    def _is_used_within(self, name: str) -> bool:
        return any(name in flow.code.co_freevars for flow in self._ran.values())

    def _returned_items(self, unpack: Node) -> list[Node]:
        """In `y, seconds = timed(f, x)`, what the callee returns in the place of one variable."""
        (call,) = unpack.operands
        callees = self._callees[call].values() if call in self._bound else ()
        tuples = [each for flow in callees for node in _returns(flow) for each in node.operands]
        if all(each.role is Role.TUPLE and len(each.operands) > unpack.argument for each in tuples):
            return [each.operands[unpack.argument] for each in tuples]
        return []


def _changed_by(call: Node, frame: types.FrameType) -> Iterator[Node]:
    """What a call may change, given that its result is dropped."""
    if call.operands[0].name in _LOGGERS:
        return
    for receiver in _receiver(call):
        # The attributes of `self` are followed one by one.
        if receiver.name != "self" and not inspect.ismodule(resolve(receiver, frame)):
            yield receiver
    for argument in call.operands[1:]:
        is_mutable = issubclass(type(resolve(base_of(argument), frame)), _MUTABLE)
        if is_mutable or (call.operands[0].name == "setattr" and argument is call.operands[1]):
            yield argument


def _is_of_array(attribute: Node, frame: types.FrameType) -> bool:
    (operand,) = attribute.operands
    owner = resolve(operand, frame)
    if owner is UNKNOWN:
        is_computed = base_of(operand).name is None
        return is_computed and hasattr(np.ndarray, attribute.argument)
    return owner is np or issubclass(type(owner), Tracer | np.ndarray)


def _returns(flow: Dataflow) -> list[Node]:
    return [node for node in flow.nodes if node.role is Role.RETURN]


def _target(node: Node) -> Node | None:
    """What a step writes, or writes into."""
    if node.role in (Role.STORE, Role.STORE_ATTRIBUTE):
        return node
    if node.role is Role.STORE_SUBSCRIPT:
        return node.operands[1]
    return node.operands[0] if node.role is Role.IN_PLACE else None
