"""Gives a tensor that a counted loop only appends to its last size from the start.

Each step then writes its own piece, where it would have copied all the pieces so far.
"""

from ...ir import dims
from ...ir.offloaded import Carry, carries_of
from ...ir.program import Op, Program, Value, all_host_blocks, count_uses, dims_of, walk
from ...ir.rewriting import Rewriter


def presize(program: Program) -> None:
    for block in all_host_blocks(program):
        ops: list[Op] = []
        for op in block.ops:
            after: list[Op] = []
            if op.name == "for" and len(op.binds) > 1:
                for slot, carry in enumerate(carries_of(op)):
                    if (append := _plain_append(op, carry)) is not None:
                        after += _write_in_place(op, slot, append, Rewriter(ops, op.location))
            ops += [op, *after]
        block.ops = ops


def _plain_append(loop: Op, carry: Carry) -> Op | None:
    """The concat that adds a piece of one size to `carry`, if nothing else looks at that."""
    (body,), append = loop.regions, carry.following.made_by("concat")
    if append is None or append not in body.ops or append.operands[:-1] != [carry.argument]:
        return None
    uses, length = count_uses(body), dims.as_symbol(carry.argument.shape[append.attrs["axis"]])
    if uses[carry.argument] > 1 or uses[carry.following] > 1 or length not in loop.binds[1:]:
        return None
    inner = {*loop.binds, *(name for op in walk(body) for name in op.binds)}
    if any(inner & dims.symbols(size) for size in append.operands[-1].shape):
        return None
    others = (each for each in body.arguments if each.is_tensor and each is not carry.argument)
    sizes = [size for each in others for size in each.shape]
    sizes += [size for op in walk(body) if op not in (append, body.ops[-1]) for size in dims_of(op)]
    return None if any(length in dims.symbols(size) for size in sizes) else append


def _write_in_place(loop: Op, slot: int, append: Op, before: Rewriter) -> list[Op]:
    """Gives the operations that follow the loop, which name its result as before."""
    carry, axis = carries_of(loop)[slot], append.attrs["axis"]
    length, width = carry.argument.shape[axis], append.operands[-1].shape[axis]
    whole = before.pad(carry.first, axis, 0, dims.maximum(loop.attrs["count"], 0) * width)
    loop.operands[slot], loop.results[slot] = whole, Value(whole.type, loop)
    loop.attrs["binds"] = tuple(size for size in loop.attrs["binds"] if size != length)
    carry.argument.type = carry.following.type = whole.type
    start = carry.first.shape[axis] + loop.binds[0].dim * width
    starts = tuple(start if each == axis else 0 for each in range(len(whole.shape)))
    append.name, append.attrs = "update", {"starts": starts, "steps": (1,) * len(starts)}
    return [
        Op("define", attrs={"binds": (length,), "value": whole.shape[axis]}),
        Op("reshape", [loop.results[slot]], location=loop.location).adopt([carry.result]),
    ]
