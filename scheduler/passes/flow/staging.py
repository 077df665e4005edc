"""Has a loop copy each piece of the caller's array before computing on it.

That array may be a file on disk. As work of its own, the copy can be done ahead of time.
"""

from ...ir import dims
from ...ir.indexing import under_views
from ...ir.program import Op, Program, Value, symbols_of, walk

STAGED_FROM = 64 << 10
"""Pieces that cannot have this many bytes are not worth a submission of their own."""


def stage_inputs(program: Program) -> None:
    for function in program.of_kind("public"):
        host = set(function.body.arguments)
        for loop in [op for op in walk(function.body) if op.name == "for"]:
            (body,) = loop.regions
            inner = {name for op in walk(body) for name in op.binds}
            ops: list[Op] = []
            for op in body.ops:
                ops.append(op)
                if _streams(op, host, loop.binds[0]) and inner.isdisjoint(symbols_of([op])):
                    results, op.results = op.results, []
                    piece = op.add_result(results[0].type)
                    copy = Op("clone", [piece], attrs={"transfer": True}, location=op.location)
                    ops.append(copy.adopt(results))
            body.ops = ops


def _streams(op: Op, host: set[Value], counter: dims.Symbol) -> bool:
    """Whether `op` takes the next large piece of one of the arrays in `host`."""
    if op.name != "slice":
        return False
    nbytes = op.result.tensor.nbytes
    moves = any(counter in dims.symbols(start) for start in op.attrs["starts"])
    large = nbytes >= STAGED_FROM if isinstance(nbytes, int) else counter not in nbytes.symbols
    return under_views(op.operands[0]) in host and moves and large
