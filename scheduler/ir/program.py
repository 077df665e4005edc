"""The IR: functions of operations in SSA form, which may hold nested regions."""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from . import dims
from .dims import Dim, Expr, Shape, Symbol

Array = NDArray[Any]
DType = np.dtype[Any]

DTYPES: dict[str, DType] = {
    "bool": np.dtype(bool),
    **{f"{k}{8 * n}": np.dtype(f"{k}{n}") for k in "iu" for n in (1, 2, 4, 8)},
    **{f"f{8 * n}": np.dtype(f"f{n}") for n in (2, 4, 8)},
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
BFLOAT16 = np.dtype("V2")
"""Only weights have it. NumPy has no such number, so to NumPy it is two opaque bytes."""
ELEMENT_TYPES = DTYPES | {"bf16": BFLOAT16}
_ELEMENT_NAMES = {dtype: name for name, dtype in ELEMENT_TYPES.items()}
BOOL, INDEX, BYTE = DTYPES["bool"], DTYPES["i64"], DTYPES["u8"]
MAX_RANK = 32
Precision = Literal["highest", "high", "medium", "low"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)
LEVEL_ORDER = ("input", "flow", "stream", "hal")
"""Tensor operations; dispatches; regions and timepoints; command buffers and fences."""


@dataclass(frozen=True)
class TensorType:
    shape: Shape
    dtype: DType

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    @property
    def nbytes(self) -> Dim:
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{_ELEMENT_NAMES[self.dtype]}[{', '.join(map(str, self.shape))}]"


class Handle(enum.Enum):
    """The types that are not tensors."""

    SCALAR = "index"
    """An integer that the VM holds."""
    TIMEPOINT = "timepoint"
    FENCE = "fence"

    def __str__(self) -> str:
        return self.value


Type = TensorType | Handle


class Value:
    __slots__ = ("type", "op")

    def __init__(self, type: Type, op: Op | None = None) -> None:
        self.type = type
        self.op = op
        """What computes it, or None for the argument of a block."""

    @property
    def tensor(self) -> TensorType:
        assert isinstance(self.type, TensorType)
        return self.type

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.type, TensorType)

    def made_by(self, *names: str) -> Op | None:
        return self.op if self.op is not None and self.op.name in names else None


class Op:
    """An operation. Its `binds` attribute, if it has one, lists the symbols that it defines."""

    __slots__ = ("name", "operands", "results", "attrs", "regions", "location")

    def __init__(
        self,
        name: str,
        operands: Iterable[Value] = (),
        types: Iterable[Type] = (),
        attrs: Mapping[str, Any] | None = None,
        regions: Iterable[Block] = (),
        location: str = "",
    ) -> None:
        self.name = name
        self.operands = list(operands)
        self.results = [Value(type, self) for type in types]
        self.attrs = dict(attrs or {})
        self.regions = list(regions)
        self.location = location

    @property
    def result(self) -> Value:
        (result,) = self.results
        return result

    def add_result(self, type: Type) -> Value:
        self.results.append(Value(type, self))
        return self.results[-1]

    def adopt(self, results: Iterable[Value]) -> Op:
        """Become what computes `results`, so that their users need no change."""
        self.results = list(results)
        for result in self.results:
            result.op = self
        return self

    @property
    def binds(self) -> list[Symbol]:
        return [name for dim in self.attrs.get("binds", ()) for name in dims.symbols(dim)]


@dataclass(eq=False)
class Block:
    """A list of operations. It can use the values of the blocks around it."""

    arguments: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)


@dataclass(eq=False)
class Function:
    """`kind` is "public" or "private" for VM code, "executable" for a kernel, or "commands"."""

    name: str
    kind: str
    body: Block
    attrs: dict[str, Any] = field(default_factory=dict)

    @property
    def result_types(self) -> list[Type]:
        return [value.type for value in self.body.ops[-1].operands]


@dataclass(eq=False)
class Program:
    functions: dict[str, Function] = field(default_factory=dict)
    globals: dict[str, Array | None] = field(default_factory=dict)
    """The first value of each state variable. None declares a timepoint alone."""
    level: str = "input"
    """How far along `LEVEL_ORDER` it is. Old pickles lack it, and get this default."""

    def add(self, function: Function) -> Function:
        self.functions[function.name] = function
        return function

    def of_kind(self, *kinds: str) -> list[Function]:
        return [function for function in self.functions.values() if function.kind in kinds]

    @property
    def default_function(self) -> Function:
        """The one that `module.inputs` describes."""
        main = self.functions.get("main")
        return main if main is not None and main.kind == "public" else self.of_kind("public")[0]

    @property
    def precision(self) -> Precision:
        """Which of `PRECISIONS` its products of float32 must meet. Public functions keep it."""
        levels = (each.attrs.get("precision") for each in self.of_kind("public"))
        return next(filter(None, levels), PRECISIONS[0])

    @precision.setter
    def precision(self, level: Precision) -> None:
        for function in self.of_kind("public"):
            function.attrs.pop("precision", None)
            if level != PRECISIONS[0]:
                function.attrs["precision"] = level

    def routines(self) -> list[Function]:
        """The functions that the VM runs."""
        return self.of_kind("public", "private")

    def routine_ops(self) -> list[Op]:
        return [op for function in self.routines() for op in walk(function.body)]

    def copy(self) -> Program:
        """A copy that shares only arrays, which nothing ever writes."""
        functions = {
            name: Function(name, function.kind, copy_block(function.body, {}), dict(function.attrs))
            for name, function in self.functions.items()
        }
        return Program(functions, dict(self.globals), self.level)


CONTROL = ("if", "while", "for")
LOOPS = ("while", "for")


def walk(block: Block) -> Iterator[Op]:
    """Every operation in `block`, each before those in its regions."""
    for op in block.ops:
        yield op
        for region in op.regions:
            yield from walk(region)


def host_blocks(block: Block) -> Iterator[Block]:
    """`block` and those of the branches and loops in it, innermost first."""
    for op in block.ops:
        if op.name in CONTROL:
            for region in op.regions:
                yield from host_blocks(region)
    yield block


def all_host_blocks(program: Program) -> list[Block]:
    return [block for function in program.routines() for block in host_blocks(function.body)]


def storage_of(value: Value) -> Value:
    """The value whose memory `value` is: a reshape has none of its own."""
    while value.op is not None and value.op.name == "reshape":
        value = value.op.operands[0]
    return value


def count_uses(block: Block) -> Counter[Value]:
    return Counter(operand for op in walk(block) for operand in op.operands)


def inputs_of(op: Op) -> list[Value]:
    """The operands of `op`, and the values that its regions use from outside."""
    if not op.regions:
        return op.operands
    used = dict.fromkeys(op.operands)
    for region in op.regions:
        inner = {*region.arguments, *(result for each in region.ops for result in each.results)}
        used.update((v, None) for each in region.ops for v in inputs_of(each) if v not in inner)
    return list(used)


def last_uses(block: Block) -> dict[Op, list[Value]]:
    """For each operation, the block's own values that nothing after it uses."""
    last_use = {value: op for op in block.ops for value in (*op.results, *inputs_of(op))}
    dying: dict[Op, list[Value]] = {}
    for value in (*block.arguments, *(result for op in block.ops for result in op.results)):
        dying.setdefault(last_use.get(value, block.ops[-1]), []).append(value)
    return dying


def replace_uses(block: Block, replacements: Mapping[Value, Value]) -> None:
    if replacements:
        for op in walk(block):
            op.operands = [resolve(operand, replacements) for operand in op.operands]


def resolve(value: Value, replacements: Mapping[Value, Value]) -> Value:
    while value in replacements:
        value = replacements[value]
    return value


def _map_attr(attr: Any, change: Callable[[Dim], Dim]) -> Any:
    if isinstance(attr, Expr):
        return change(attr)
    if isinstance(attr, tuple):
        return tuple([item if type(item) is int else _map_attr(item, change) for item in attr])
    return attr


def map_attrs(attrs: Mapping[str, Any], change: Callable[[Dim], Dim]) -> dict[str, Any]:
    return {key: _map_attr(attr, change) for key, attr in attrs.items()}


def map_type(type: Type, sizes: Mapping[Symbol, Dim]) -> Type:
    return _changed(type, dims.substitution(sizes))


def _changed(type: Type, change: Callable[[Dim], Dim] | None) -> Type:
    if change is None or not isinstance(type, TensorType):
        return type
    return TensorType(tuple(map(change, type.shape)), type.dtype)


def copy_op(op: Op, values: dict[Value, Value], change: Callable[[Dim], Dim] | None = None) -> Op:
    """A copy of `op` on `values`, with a `change` to each size. Its results join `values`."""
    copy = Op(
        op.name,
        (values.get(operand, operand) for operand in op.operands),
        (_changed(result.type, change) for result in op.results),
        op.attrs if change is None else map_attrs(op.attrs, change),
        (copy_block(region, values, change) for region in op.regions),
        op.location,
    )
    values.update(zip(op.results, copy.results, strict=True))
    return copy


def copy_block(
    block: Block, values: dict[Value, Value], change: Callable[[Dim], Dim] | None = None
) -> Block:
    arguments = [Value(_changed(argument.type, change)) for argument in block.arguments]
    values.update(zip(block.arguments, arguments, strict=True))
    return Block(arguments, [copy_op(op, values, change) for op in block.ops])


def dims_of(op: Op) -> list[Expr]:
    """The symbolic sizes that `op` itself mentions, not counting its regions' operations."""
    found: list[Expr] = []
    values = op.operands + op.results
    for region in op.regions:
        values += region.arguments
    for value in values:
        if isinstance(value.type, TensorType):
            _find_dims(value.type.shape, found)
    _find_dims(op.attrs.values(), found)
    return found


def _find_dims(items: Iterable[Any], found: list[Expr]) -> None:
    for item in items:
        if type(item) is Expr:
            found.append(item)
        elif type(item) is tuple:
            _find_dims(item, found)


def symbols_of(ops: Sequence[Op]) -> list[Symbol]:
    """The symbols that `ops` use and do not define, in order of first appearance."""
    every = list(walk(Block([], list(ops))))
    sizes = {dim: None for op in every for dim in dims_of(op)}
    used = {name: None for dim in sizes for name in sorted(dim.symbols)}
    bound = {name for op in every for name in op.binds}
    return [name for name in used if name not in bound]


def bind_shapes(formal: Iterable[Type], actual: Iterable[Type]) -> dict[Symbol, Dim]:
    """What each symbol that is a whole dimension in `formal` stands for in `actual`."""
    sizes: dict[Symbol, Dim] = {}
    for left, right in zip(formal, actual, strict=False):
        if isinstance(left, TensorType) and isinstance(right, TensorType):
            for dim, size in zip(left.shape, right.shape, strict=False):
                if (name := dims.as_symbol(dim)) is not None:
                    sizes.setdefault(name, size)
    return sizes


def types_of(values: Iterable[Value]) -> list[Type]:
    return [value.type for value in values]


def carried(op: Op, values: list[Value]) -> list[Value]:
    """Of the operands of a loop, or of what a region yields, those that become results.

    A `while` has its condition in front of them.
    """
    return values[1:] if op.name == "while" else values


def signature_symbols(function: Function) -> list[Symbol]:
    """The symbols that the arguments of `function` define."""
    types = types_of(function.body.arguments)
    return list(bind_shapes(types, types))


def unique_name(wanted: str, taken: Mapping[str, object] | set[str]) -> str:
    name, number = wanted, len(taken)
    while name in taken:
        name, number = f"{wanted}.{number}", number + 1
    return name


class Namer:
    """Makes symbols that no other in a program is named like."""

    def __init__(self, program: Program) -> None:
        self._taken = {
            name.name
            for function in program.functions.values()
            for name in (
                *signature_symbols(function),
                *(bound for op in walk(function.body) for bound in op.binds),
            )
        }

    def reserve(self, names: Iterable[str]) -> None:
        self._taken.update(names)

    def fresh(self, wanted: str) -> Expr:
        name = unique_name(wanted, self._taken)
        self._taken.add(name)
        return dims.symbol(name)
