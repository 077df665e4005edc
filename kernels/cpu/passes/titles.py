"""Names a dispatch, for a person, by what it does and on which shapes."""

from collections.abc import Iterable

from ....scheduler.ir import dims
from ....scheduler.ir.dims import Dim
from ....scheduler.ir.indexing import find
from ....scheduler.ir.ops import SOURCES, VIEWS
from ....scheduler.ir.program import BFLOAT16, Block, Op, Program, copy_block
from ....scheduler.ir.windows import windows_of
from .attention import AttentionSizes
from .convolutions import is_depthwise
from .plan import KernelKind, KernelPlan, main_op
from .products import weight_shape

MAX_WORDS = 4
MAX_NAME = 20
"""A size whose name or formula is longer is shown as "?"."""
_UNREMARKABLE = frozenset((*VIEWS, *SOURCES, "load", "store", "clone"))
_REDUCTIONS = {"add": "sum", "multiply": "product", "maximum": "max", "minimum": "min"}


def title_of(dispatch: Op, program: Program) -> str:
    """Such as "depthwise conv 5x5, 240 channels"."""
    executable = program.functions[dispatch.attrs["entry"]]
    pairs = zip(executable.attrs["sizes"], dispatch.attrs["sizes"], strict=True)
    sizes = {symbol: size for dim, size in pairs for symbol in dim.symbols}
    body = copy_block(executable.body, {}, dims.substitution(sizes))
    kind, op = KernelPlan.of(executable).kind, main_op(body)
    if kind in (KernelKind.CHAIN, KernelKind.BLOCK):
        return "; then ".join(title_of(stage, program) for stage in body.ops)
    if op is None:
        return _loops(body, kind)
    source = op.operands[0].shape
    if op.name in ("conv", "pool"):
        return _sliding(op) + (", by Winograd" if kind is KernelKind.WINOGRAD else "")
    if op.name == "matmul":
        stored = op.operands[1].dtype
        narrow = "bfloat16" if stored == BFLOAT16 else stored.name
        name = f"{narrow} matmul" if stored.itemsize < 4 else "matmul"
        return f"{name} {_shape(source)} by {_shape(op.operands[1].shape)}"
    if op.name == "block_matmul":
        return f"{op.attrs['bits']}-bit matmul by {_shape(weight_shape(op))}"
    if op.name == "int8_gemm":
        is_matmul = len(op.operands[1].shape) == 2
        return f"int8 {f'matmul by {_shape(weight_shape(op))}' if is_matmul else _sliding(op)}"
    if op.name == "descend":
        return f"tree ensemble of {op.attrs['trees']} trees"
    if op.name == "quantize_rows":
        return f"quantising to int8 of {_shape(source)}"
    if op.name == "attention":
        keys = AttentionSizes.of(op).keys
        return f"attention, scores {_shape((*source[:-1], keys))}, {op.result.shape[-1]} columns"
    name = f"running {_REDUCTIONS[op.attrs['combine']]}" if op.name == "accumulate" else op.name
    kept = f", keeping {_size(op.attrs['keep'])}" if "keep" in op.attrs else ""
    return f"{name} of {_shape(source)} along axis {op.attrs['axis']}{kept}"


def _size(size: Dim) -> str:
    return str(size) if dims.complexity(size) <= 1 and len(str(size)) <= MAX_NAME else "?"


def _shape(shape: Iterable[Dim]) -> str:
    return f"[{', '.join(map(_size, shape))}]"


def _sliding(op: Op) -> str:
    windows = windows_of(op)
    lengths, steps = [axis.length for axis in windows], [axis.step for axis in windows]
    channels, features = op.operands[0].shape[-1], op.result.shape[-1]
    if merged := op.attrs.get("merged"):
        lengths[-1], channels, steps = merged, dims.floordiv(channels, merged), steps[:-1]
    if op.name == "pool":
        name, ending = f"{_REDUCTIONS[op.attrs['combine']]} pool", f"{_size(channels)} channels"
    elif op.name == "conv" and is_depthwise(op):
        name, ending = "depthwise conv", f"{channels} channels"
    else:
        name, ending = "conv", f"{channels} to {features} channels"
        if op.attrs.get("groups", 1) > 1:
            ending += f" in {op.attrs['groups']} groups"
    parts = [f"{name} {'x'.join(map(str, lengths))}"]
    for word, numbers in (("stride", steps), ("dilation", [axis.dilation for axis in windows])):
        if set(numbers) - {1}:
            parts.append(f"{word} {'x'.join(map(str, dict.fromkeys(numbers)))}")
    return ", ".join([*parts, ending])


def _loops(body: Block, kind: KernelKind) -> str:
    """What moves or combines elements comes first, and then some of the arithmetic."""
    ops = [op for op in body.ops if op.name not in _UNREMARKABLE]
    ops.sort(key=lambda op: op.name not in ("reduce", "concat", "gather", "store.scatter"))
    words = ["transpose"] if kind is KernelKind.TRANSPOSE else []
    for op in ops:
        word = _REDUCTIONS[op.attrs["combine"]] if op.name == "reduce" else op.name
        words.append(word.removeprefix("store."))
    words = list(dict.fromkeys(words)) or ["copy"]
    listed = ", ".join(words[:MAX_WORDS]) + (", ..." if len(words) > MAX_WORDS else "")
    reduce = find(body, "reduce")
    largest = body.ops[-1].operands[1] if reduce is None else reduce.operands[0]
    return f"{listed} over {_shape(largest.shape)}"
