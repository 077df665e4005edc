"""The rules for operations that are not plain tensor arithmetic.

A timepoint, or a fence, is always the last operand or result of an operation that has one.
"""

from collections.abc import Callable, Sequence

from . import dims
from .dims import Symbol
from .ops import TENSOR_OPS, Trait, check, check_indexing, check_window, is_dim
from .program import (
    Function,
    Handle,
    Op,
    Program,
    TensorType,
    Type,
    Value,
    bind_shapes,
    carried,
    map_type,
    types_of,
)

Rule = Callable[[Op, Program], None]

TERMINATORS = ("yield", "return")
STORES = ("store", "store.scatter")
ACCESS = ("read", "write", "readwrite")
RELATIONS = ("==", ">=")
QUEUE_OPS = ("alloca", "dealloca", "execute", "host_call")
_TIME = (Handle.TIMEPOINT, Handle.FENCE)


def is_time(value: Value) -> bool:
    return value.type in _TIME


def checked_indices(op: Op) -> list[Value]:
    """The operands of `op` that a kernel must check against the bounds of an axis."""
    return op.operands[1:] if op.name == "gather" else op.operands[2:] if op.name in STORES else []


def _kinds(values: Sequence[Value]) -> str:
    return "".join("T" if v.is_tensor else "t" if is_time(v) else "i" for v in values)


def _form(op: Op, operands: str, results: str, regions: int = 0) -> None:
    """Check kinds: T a tensor, t a timepoint, i an index. A leading * repeats the next kind."""
    for pattern, values, role in (
        (operands, op.operands, "operands"),
        (results, op.results, "results"),
    ):
        kinds = _kinds(values)
        if pattern.startswith("*"):
            kinds, pattern = kinds.lstrip(pattern[1]), pattern[2:]
        optional = pattern.endswith("?")
        check(
            kinds == pattern.rstrip("?") or (optional and kinds == pattern[:-2]), f"has bad {role}"
        )
    check(len(op.regions) == regions, f"needs {regions} regions")


def _shaped(operands: str, results: str) -> Rule:
    return lambda op, program: _form(op, operands, results)


def _agree(formal: Sequence[Type], actual: Sequence[Type], free: Sequence[Symbol]) -> None:
    sizes = {name: size for name, size in bind_shapes(formal, actual).items() if name in free}
    expected = [map_type(type, sizes) for type in formal]
    check(
        expected == list(actual),
        f"expects ({', '.join(map(str, formal))}), but gets ({', '.join(map(str, actual))})",
    )


def _yielded(op: Op, region: int = 0) -> list[Type]:
    ops = op.regions[region].ops
    check(ops and ops[-1].name == "yield", "needs its region to end with a yield")
    return types_of(ops[-1].operands)


def _check_condition(op: Op, condition: Type) -> None:
    if op.attrs.get("device"):
        is_one = isinstance(condition, TensorType) and condition.size == 1
        check(is_one, "needs a tensor of one element as its condition")
    else:
        check(condition is Handle.SCALAR, "needs an index as its condition")


def _if(op: Op, program: Program) -> None:
    check(len(op.operands) == 1 and len(op.regions) == 2, "takes a condition and two regions")
    _check_condition(op, op.operands[0].type)
    for arm in (0, 1):
        check(not op.regions[arm].arguments, "passes nothing to its regions")
        _agree(types_of(op.results), _yielded(op, arm), op.binds)


def _loop(op: Op, program: Program) -> None:
    (body,) = op.regions
    first, following = types_of(op.operands), _yielded(op)
    if op.name == "while":
        _check_condition(op, first[0])
        _check_condition(op, following[0])
    else:
        check(is_dim(op.attrs["count"]) and op.binds, "needs a count, and binds its counter first")
    check(types_of(body.arguments) == types_of(op.results), "has mismatched results")
    for actual in (op.operands, body.ops[-1].operands):
        _agree(types_of(op.results), types_of(carried(op, actual)), op.binds)


def callee(op: Op, program: Program, key: str, kind: str) -> Function:
    function = program.functions.get(op.attrs[key])
    check(function is not None and function.kind == kind, f"names no {kind} function")
    assert function is not None
    return function


def _call(op: Op, program: Program) -> None:
    function = callee(op, program, "callee", "private")
    formal = types_of(function.body.arguments)
    sizes = bind_shapes(formal, types_of(op.operands))
    _agree(formal, types_of(op.operands), list(sizes))
    _agree(types_of(op.results), [map_type(t, sizes) for t in function.result_types], op.binds)
    check(not op.regions, "has no regions")


def _global(op: Op, program: Program) -> None:
    check(op.attrs["name"] in program.globals, "names no global")
    first = program.globals[op.attrs["name"]]
    loads = op.name == "global.load"
    form = "t" if first is None else "Tt?"
    _form(op, "" if loads else form, form if loads else "")
    if first is not None:
        value = (op.results if loads else op.operands)[0]
        check(
            value.type == TensorType(first.shape, first.dtype), "has another type than its global"
        )


def _require(op: Op, program: Program) -> None:
    _form(op, "", "")
    check(is_dim(op.attrs["value"]) and op.attrs["relation"] in RELATIONS, "compares a size to 0")
    check(all(isinstance(p, str) or is_dim(p) for p in op.attrs["message"]), "has a bad message")


def _define(op: Op, program: Program) -> None:
    _form(op, "", "")
    check(len(op.binds) == 1 and is_dim(op.attrs["value"]), "binds one symbol to a `value`")


def _bind(op: Op, program: Program) -> None:
    """A symbol is never negative, so a second one may take how far the index is below 0."""
    _form(op, "i", "")
    check(len(op.binds) in (1, 2), "binds one or two symbols")


def _item(op: Op, program: Program) -> None:
    _form(op, "T", "i")
    check(op.operands[0].tensor.size == 1, "needs a tensor of one element")
    check(op.operands[0].dtype.kind != "f", "needs an integer or a bool")


def _sized(op: Op, program: Program) -> None:
    _form(op, "", "i")
    check(is_dim(op.attrs["value"]), "needs a size, `value`")


def _bindings(op: Op, function: Function) -> list[Type]:
    names = [dims.as_symbol(dim) for dim in function.attrs["sizes"]]
    check(all(map(is_dim, op.attrs["sizes"])), "has bad sizes")
    check(len(names) == len(op.attrs["sizes"]), "needs exactly one value for each dynamic size")
    sizes = {name: size for name, size in zip(names, op.attrs["sizes"], strict=True) if name}
    return [map_type(argument.type, sizes) for argument in function.body.arguments]


def _dispatch(op: Op, program: Program) -> None:
    check(set(_kinds([*op.operands, *op.results])) <= {"T"}, "takes only tensors, never an index")
    tied = op.attrs.get("tied", ())
    bound = types_of(op.operands)
    for result, operand in zip(op.results, tied, strict=True):
        if operand == -1:
            bound.append(result.type)
        else:
            check(operand >= 0 and bound[operand] == result.type, "has a mismatched tied result")
    slots = range(len(op.operands))
    check(all(slot in slots for slot in op.attrs.get("undo_operands", ())), "has a bad undo")
    if op.regions:
        (body,) = op.regions
        check_kernel(body.arguments, op.attrs)
        _agree(types_of(body.arguments), bound, ())
    else:
        _agree(_bindings(op, callee(op, program, "entry", "executable")), bound, ())


def check_kernel(arguments: Sequence[Value], attrs: dict[str, object]) -> None:
    access, grid = attrs["access"], attrs.get("workgroups", (1,))
    assert isinstance(access, tuple) and isinstance(grid, tuple)
    check(all(argument.is_tensor for argument in arguments), "binds only tensors, never an index")
    check(len(access) == len(arguments) and set(access) <= set(ACCESS), "has a bad `access`")
    check(1 <= len(grid) <= 3 and all(map(is_dim, grid)), "needs one to three workgroup counts")


def _load(op: Op, program: Program) -> None:
    _form(op, "T", "T")
    check(op.operands[0].op is None, "reads a binding")
    check_window(op.operands[0].tensor, op.result.tensor, op.attrs)


def _store(op: Op, program: Program) -> None:
    _form(op, "TT" if op.name == "store" else "*T", "")
    target, patch, *indices = (operand.tensor for operand in op.operands)
    check(op.operands[0].op is None, "writes a binding")
    if op.name == "store":
        check_window(target, patch, op.attrs)
    else:
        check_indexing(target, patch, indices, op.attrs)


def _execute(op: Op, program: Program) -> None:
    if op.name == "queue.execute":
        _form(op, "*Tt?", "t")
        bound = [operand.type for operand in op.operands if operand.is_tensor]
        _agree(_bindings(op, callee(op, program, "commands", "commands")), bound, ())
    else:
        _form(op, "*Tt?", "*Tt?", 1)
        _agree([result.type for result in op.results if result.is_tensor], _yielded(op), ())
        tensors = [operand.type for operand in op.operands if operand.is_tensor]
        _agree(types_of(op.regions[0].arguments), tensors, ())


def _wave(op: Op, program: Program) -> None:
    _form(op, "", "*T", 1)
    _agree(types_of(op.results), _yielded(op), ())
    members = op.regions[0].ops[:-1]
    check(len(members) > 1, "wraps a lone operation")
    made = {result for member in members for result in member.results}
    check(not any(v in made for m in members for v in m.operands), "holds dependent operations")
    for member in members:
        for target in (member.operands[at] for at in member.attrs.get("tied", ()) if at >= 0):
            shared = any(target in other.operands for other in members if other is not member)
            check(not shared, "overwrites a tensor that another of its operations uses")


def _await(op: Op, program: Program) -> None:
    _form(op, "*Tt", "*T")
    _agree(types_of(op.results), types_of(op.operands[:-1]), ())


def _select(op: Op, program: Program) -> None:
    condition, left, right = op.operands
    check(condition.type is Handle.SCALAR and not op.regions, "chooses by an index")
    check(left.type == right.type == op.result.type, "has mismatched operands")


def _view(op: Op, program: Program) -> None:
    _form(op, "T", "T")
    check(is_dim(op.attrs["offset"]), "needs an offset in bytes")


def _ends(op: Op, program: Program) -> None:
    check(not op.results and not op.regions, "has no results")


_QUEUE_RULES: dict[str, Rule] = {
    "alloca": _shaped("t?", "*Tt"),
    "dealloca": _shaped("Tt?", "t"),
    "execute": _execute,
    "host_call": _shaped("*Tt?", "*Tt?"),
}

RULES: dict[str, Rule] = {
    "if": _if,
    "while": _loop,
    "for": _loop,
    "call": _call,
    "yield": _ends,
    "return": _ends,
    "global.load": _global,
    "global.store": _global,
    "require": _require,
    "define": _define,
    "bind": _bind,
    "item": _item,
    "index": _sized,
    "select": _select,
    "dispatch": _dispatch,
    "load": _load,
    "store": _store,
    "store.scatter": _store,
    "wave": _wave,
    "view": _view,
    "barrier": _shaped("", ""),
    "await": _await,
    "timepoint.immediate": _shaped("", "t"),
    "timepoint.import": _shaped("", "t"),
    "timepoint.export": _shaped("t", ""),
    "timepoint.join": _shaped("*t", "t"),
    "fence.none": _shaped("", "t"),
    "fence.import": _shaped("", "t"),
    "fence.join": _shaped("*t", "t"),
    "fence.await": _shaped("t", ""),
    **_QUEUE_RULES,
    **{f"queue.{name}": rule for name, rule in _QUEUE_RULES.items()},
}


HOST_ATTRIBUTES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("yield", "return", "item"), ()),
    **dict.fromkeys(("if", "while", "bind"), ("binds",)),
    **dict.fromkeys(("global.load", "global.store"), ("name",)),
    "for": ("binds", "count"),
    "call": ("binds", "callee"),
    "define": ("binds", "value"),
    "require": ("value", "relation", "message"),
    "host_call": ("fn",),
}
"""The operations here that a frontend may write, with the attributes that it may give them."""


def first_level(op: Op) -> str:
    """The earliest level at which a program can hold `op`."""
    if op.name.startswith(("queue.", "fence.")) or op.name == "barrier":
        return "hal"
    if op.name in TENSOR_OPS:
        return "flow" if Trait.INTERNAL in TENSOR_OPS[op.name].traits else "input"
    if op.name in ("dispatch", "load", *STORES):
        return "flow"
    timed = any(map(is_time, (*op.operands, *op.results)))
    return "input" if op.name in HOST_ATTRIBUTES and not timed else "stream"
