"""The extra rules for a program that is about to be scheduled, which may come from a damaged file.

Together with the pass that guards symbolic sizes, they keep every kernel inside its tensors.
"""

from . import dims
from .dims import MAX_WORD, Symbol
from .op_rules import HOST_ATTRIBUTES, first_level
from .ops import TENSOR_OPS, Invalid, check
from .program import (
    PRECISIONS,
    Function,
    Op,
    Program,
    bind_shapes,
    map_type,
    signature_symbols,
    symbols_of,
    types_of,
    walk,
)
from .verifier import VerifyError

_COMPUTING = ("for", "define")
_PROMISES = {"owned", "variables", "without_past"}
"""What the pass `carry` says of a function. The first would let it write to its caller's input."""
_GLOBAL = ("global.load", "global.store")


def verify_source(program: Program) -> None:
    """`program` has passed `verify`."""
    for function in program.functions.values():
        subject: Op | Function = function
        try:
            _check_head(function)
            accesses = set()
            for subject in walk(function.body):
                _check_op(subject, program)
                if subject.name in _GLOBAL:
                    access = (subject.name, subject.attrs["name"])
                    plain = function.kind == "public" and subject in function.body.ops
                    once = access not in accesses
                    check(plain and once, "may come once, at the top level of a public function")
                    accesses.add(access)
        except Invalid as error:
            raise VerifyError(subject, str(error)) from None


def _check_names(names: list[Symbol]) -> None:
    check(not any(name.name.startswith("#") for name in names), 'names a size with a leading "#"')


def _check_head(function: Function) -> None:
    check(function.kind in ("public", "private"), "has been scheduled already")
    check(_PROMISES.isdisjoint(function.attrs), "has an attribute that only the scheduler may set")
    check(function.attrs.get("precision", "high") in PRECISIONS, "has an unknown precision")
    _check_names(signature_symbols(function))
    sides = {"inputs": function.body.arguments, "outputs": function.body.ops[-1].operands}
    for key, values in sides.items():
        check(all(value.is_tensor for value in values), f"has {key} that are not tensors")
        names = function.attrs.get(key)
        named = isinstance(names, tuple) and all(isinstance(name, str) for name in names)
        named = named and len(set(function.attrs[key])) == len(function.attrs[key]) == len(values)
        check(named or function.kind == "private", f"needs one name for each of its `{key}`")
    if function.kind == "public":
        sizes = (size for argument in function.body.arguments for size in argument.shape)
        plain = all(isinstance(size, int) or dims.as_symbol(size) for size in sizes)
        check(plain, "needs a number or a name for each size of an input")


def _check_op(op: Op, program: Program) -> None:
    check(first_level(op) == "input", "cannot be part of a saved program")
    allowed = TENSOR_OPS[op.name].attributes if op.name in TENSOR_OPS else HOST_ATTRIBUTES[op.name]
    check("binds" not in op.attrs or "binds" in allowed, "cannot bind a size")
    # Any other could be a promise from one pass to a later one, which a file must not make.
    check(set(op.attrs) <= set(allowed), "has an attribute that only the scheduler may set")
    _check_names(op.binds)
    if op.name in TENSOR_OPS:
        check(all(map(_fits_word, op.attrs.values())), "has a number of more than 64 bits")
    if "dropped" in op.attrs:
        rank = len(op.operands[0].shape)
        dropped = op.attrs["dropped"]
        check(isinstance(dropped, tuple), "has a bad `dropped`")
        check(dropped == tuple(a for a in range(rank) if a in dropped), "has a bad `dropped`")
    if "binds" in allowed:
        _check_binds(op)
    if op.name == "call":
        _check_learnt(op, program.functions[op.attrs["callee"]])


def _fits_word(attr: object) -> bool:
    if isinstance(attr, tuple):
        return all(map(_fits_word, attr))
    return not isinstance(attr, int) or -MAX_WORD - 1 <= attr <= MAX_WORD


def _check_binds(op: Op) -> None:
    """Each symbol gets its value from somewhere, and is not used before it has that."""
    bound = set(op.binds)
    given = op.attrs["count" if op.name == "for" else "value"] if op.name in _COMPUTING else 0
    check(bound.isdisjoint(dims.symbols(given)), "uses a size that it binds itself")
    if op.name in ("define", "bind"):
        return
    types = types_of(op.results)
    learnt = set(op.binds[1:] if op.name == "for" else op.binds)
    check(learnt <= bind_shapes(types, types).keys(), "binds a size that none of its results has")
    shapes = (result.shape for result in op.results if result.is_tensor)
    used = {name for shape in shapes for size in shape for name in dims.symbols(size)}
    check(used.isdisjoint(bound - learnt), "has a result whose size depends on its counter")
    if op.name == "if":
        inside = symbols_of([inner for arm in op.regions for inner in arm.ops])
        check(bound.isdisjoint(inside), "uses a size that it binds itself")


def _check_learnt(call: Op, callee: Function) -> None:
    """A size that the callee finds out is not the caller's size of the same name."""
    sizes = bind_shapes(types_of(callee.body.arguments), types_of(call.operands))
    inner = (name for op in walk(callee.body) for name in op.binds)
    sizes.update((name, dims.symbol(f"#{name.name}")) for name in inner)
    returned = [map_type(type, sizes) for type in callee.result_types]
    found = bind_shapes(types_of(call.results), returned)
    learnt = {name: found[name] for name in call.binds}
    declared = [map_type(result.type, learnt) for result in call.results]
    check(declared == returned, "must bind the sizes that its callee finds out")
