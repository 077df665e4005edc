"""Makes it possible to give every tensor of an offloaded branch or loop its place beforehand.

Afterwards, a result of a branch is the same memory from outside in both arms, or else each arm
makes it. A variable of a loop is written in place, or else each step makes it anew, in one of two
buffers that take turns. No size is defined inside.
"""

from ...ir import dims
from ...ir.commands import miss_of
from ...ir.dims import Dim
from ...ir.offloaded import Origins, carries_of, is_offloaded, possible_regions, vm_blocks
from ...ir.program import Block, Namer, Op, Program, Value, storage_of
from .fuse import clone_dispatch
from .prune import remove_dead


def preplan(program: Program) -> None:
    namer = Namer(program)
    for function in program.routines():
        for block in list(vm_blocks(function.body)):
            ops: list[Op] = []
            for op in block.ops:
                ops += _Planner(namer).outermost(op) if is_offloaded(op) else [op]
            block.ops = ops
        remove_dead(function.body)


class _Planner:
    def __init__(self, namer: Namer) -> None:
        self._namer, self._origins = namer, Origins()
        self._defines: list[Op] = []

    def outermost(self, control: Op) -> list[Op]:
        ops = self._control(control)
        return self._defines + ops

    def _control(self, op: Op) -> list[Op]:
        """`op`, with what it needs before and after it."""
        possible = tuple(self._block(*each) for each in possible_regions(op))
        if set(possible) != {1}:
            op.attrs["possible"] = possible
        return self._branch(op) if op.name == "if" else self._loop(op)

    def _block(self, block: Block, possible: Dim) -> Dim:
        """Put its checks first. Gives 1 if they all hold and `possible` is 1, and else 0."""
        ops: list[Op] = []
        for op in block.ops:
            if op.name == "define":
                self._defines.append(op)
            elif is_offloaded(op):
                ops += self._control(op)
            else:
                self._origins.note(op)
                ops.append(op)
        block.ops = sorted(ops, key=lambda op: op.name != "require")
        misses = dims.total(miss_of(op) for op in ops if op.name == "require")
        if misses == 0:
            return possible
        name = self._namer.fresh("possible")
        value = dims.maximum(possible - misses, 0)
        self._defines.append(Op("define", attrs={"binds": (name,), "value": value}))
        return name

    def _branch(self, op: Op) -> list[Op]:
        before: list[Op] = []
        # A cancelled call gives its inputs back once no kernel reads them, so only kernels may.
        if storage_of(op.operands[0]).op is None:
            before.append(clone_dispatch(op.operands[0], op.location))
            op.operands[0] = before[-1].result
        # No arm vouches for the sizes of the results if the checks of both fail.
        for size in {size: None for result in op.results for size in result.shape}:
            if not dims.nonnegative(size):
                message = f"{op.location}: a result of this branch would have the size ", size
                attrs = {"value": size, "relation": ">=", "message": message}
                before.append(Op("require", attrs=attrs))
        yields = zip(*(arm.ops[-1].operands for arm in op.regions), strict=True)
        origins = [(self._origins[left], self._origins[right]) for left, right in yields]
        for number, arm in enumerate(op.regions):
            inside = set(arm.ops)
            for slot, pair in enumerate(origins):
                if pair[0] is not pair[1] and pair[number].op not in inside:
                    _yield_copy(arm, slot, op.location)
        self._origins.note(op)
        return [*before, op]

    def _loop(self, op: Op) -> list[Op]:
        (body,), carries = op.regions, carries_of(op)
        after: list[Op] = []
        for slot, carry in enumerate(carries):
            if self._origins.is_in_place(carry):
                continue
            if self._origins[carry.following] in body.arguments:
                _yield_copy(body, slot - len(carries), op.location)
            # Only the device knows which of the two buffers has the last value.
            op.results[slot] = Value(carry.result.type, op)
            after.append(clone_dispatch(op.results[slot], op.location).adopt([carry.result]))
        self._origins.note(op)
        return [op, *after]


def _yield_copy(block: Block, slot: int, location: str) -> None:
    yielded = block.ops[-1].operands
    block.ops.insert(-1, clone_dispatch(yielded[slot], location))
    yielded[slot] = block.ops[-2].result
