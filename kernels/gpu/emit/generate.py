"""From an executable to the WGSL of its kernel, and to what the host must know to launch it."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ....scheduler.ir import dims
from ....scheduler.ir.dims import Dim
from ....scheduler.ir.indexing import find
from ....scheduler.ir.ops import ALONG_AXIS, CONTRACTIONS, VIEWS
from ....scheduler.ir.program import Block, Function, Op
from ..launch_table import GRID_WIDTH, TABLE_BYTES, Header, Row
from ..wgsl.elements import LOWERINGS, Elements
from ..wgsl.library import with_functions
from ..wgsl.memory import Memory, Piece, pieces_of
from ..wgsl.shader import Shader
from .attention import Attention
from .gemm import Gemm
from .kernel import Kernel
from .loops import Loops
from .ordering import Scan, Sort
from .products import PRODUCTS
from .scatter import scatter_kernel

MIN_GROUP_FEATURES = 8
"""With fewer in each of its groups, a convolution would leave most of a GEMM's tile empty."""

_KINDS = {"attention": Attention, "accumulate": Scan, "sort": Sort, "argsort": Sort}
_KNOWN = {*LOWERINGS, *PRODUCTS, *_KINDS, *VIEWS, "load", "store", "store.scatter"}


class Target(NamedTuple):
    """What of an adapter decides the code."""

    max_slots: int
    max_piece_bytes: int
    has_float16: bool
    has_float64: bool
    has_int64: bool
    limits_loops: bool
    """Whether the driver silently ends a thread's loops after some number of steps."""


class KernelCode(NamedTuple):
    source: str
    plan: Kernel
    slot_count: int
    pieces: Sequence[Piece]
    fixed: Sequence[int]
    """The pieces that have a slot of their own, in the order of the slots."""
    parameters: Sequence[Dim]
    extents: Sequence[Dim]


def plan_kernel(body: Block, may_halve: bool = False) -> Kernel:
    op = find(body, *CONTRACTIONS, *ALONG_AXIS)
    if body.ops[-1].name == "store.scatter":
        return scatter_kernel(body)
    if op is not None and op.name in _KINDS:
        return _KINDS[op.name](body, op)
    if op is not None and op.name in PRODUCTS and not _has_narrow_groups(op):
        return Gemm(body, op, may_halve)
    return Loops(body)


def _has_narrow_groups(op: Op) -> bool:
    groups: int = op.attrs.get("groups", 1)
    return groups > 1 and dims.evaluate(op.result.shape[-1], {}) < MIN_GROUP_FEATURES * groups


def lacking(body: Block, target: Target) -> Iterator[tuple[Op, str]]:
    """The operations that have no kernel, each with words for what is missing."""
    for op in body.ops:
        dtypes = {value.dtype for value in (*op.operands, *op.results)}
        wide = sorted(dtype.name for dtype in dtypes if dtype.itemsize == 8)
        if op.name not in _KNOWN:
            yield op, f"{op.name} of {op.operands[0].dtype}"
        elif op.name in (*VIEWS, "load") and op is not body.ops[-2]:
            continue
        elif wide and not (target.has_int64 and (target.has_float64 or "float64" not in wide)):
            name = "a copy" if op.name in (*VIEWS, "load") else op.name
            if op.name != "store":
                yield op, f"{name} of {wide[0]}, a type that this adapter lacks"


def generate(executable: Function, target: Target, may_halve: bool) -> KernelCode:
    body, bindings = executable.body, executable.body.arguments
    pieces = [piece for each in bindings for piece in pieces_of(each, target.max_piece_bytes)]
    plan = plan_kernel(body, may_halve and target.has_float16 and len(pieces) == len(bindings))
    access = zip(bindings, executable.attrs["access"], strict=True)
    written = [binding for binding, how in access if how != "read"]
    shader = Shader(len(pieces))
    memory = Memory(shader, pieces, written, plan.atomic, target.max_slots)
    elements = Elements(body, shader, memory, plan.threads)
    if plan.shared_rows:
        shader.add(f"let launch = i32({Header.WORDS + len(pieces)});")
        plan.write(elements, shader.bind("workgroup"))
    else:
        shader.add("let launch = launch_of(workgroup);")
        own = f"workgroup - word(launch + {Row.FIRST_ITEM})"
        plan.write(elements, shader.bind(own, plan.phases[-1] if len(plan.phases) == 1 else None))
    if target.limits_loops:
        _detect_cut_loops(elements)
    axes = (size for op in body.ops for result in op.results for size in result.shape)
    extents = {*shader.extents, *plan.phases, *axes}
    source = _module(shader, plan.threads, len(pieces))
    return KernelCode(
        source, plan, memory.slot_count, pieces, memory.fixed, [*shader.parameters], [*extents]
    )


def _detect_cut_loops(elements: Elements) -> None:
    """Once such a driver has ended one loop early, it ends all later ones after their first step.

    That fails a check of its own, which is numbered after those of indices.
    """
    shader = elements.shader
    steps = shader.var("0")
    shader.add(f"while {steps} <= min(word({Header.LAUNCHES}), 1) {{ {steps}++; }}")
    with shader.when(f"{steps} < 2"):
        elements.memory.report(len(elements.checks), "0", ["0u", "0u"])


def _module(shader: Shader, threads: int, pieces: int) -> str:
    first_row, row = Header.WORDS + pieces, Row.WORDS + pieces + len(shader.parameters)
    body = "\n    ".join(shader.lines)
    declarations = "\n".join(shader.declarations)
    text = with_functions(f"""
@group(1) @binding(0) var<uniform> table: array<vec4<i32>, {TABLE_BYTES // 16}>;
{declarations}
fn word(number: i32) -> i32 {{ return table[number >> 2u][number & 3]; }}
fn launch_of(item: i32) -> i32 {{
    var low = 0;
    var high = word({Header.LAUNCHES});
    while high - low > 1 {{
        let middle = (low + high) >> 1u;
        if word({first_row + Row.FIRST_ITEM} + middle * {row}) <= item {{ low = middle; }}
        else {{ high = middle; }}
    }}
    return {first_row} + low * {row};
}}
@compute @workgroup_size({threads})
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) lane: u32) {{
    let workgroup = i32(id.y * {GRID_WIDTH} + id.x);
    if workgroup >= word({Header.WORKGROUPS}) {{ return; }}
    {body}
}}""")
    return f"enable f16;{text}" if re.search(r"\bf16\b", text) else text
