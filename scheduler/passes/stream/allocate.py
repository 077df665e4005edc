"""Gives every tensor in a region its memory: results their own, temporaries a place in a slab."""

from collections import ChainMap

from ...ir import dims
from ...ir.dims import Dim
from ...ir.offloaded import Origins, carries_of
from ...ir.program import (
    CONTROL,
    LOOPS,
    Block,
    Namer,
    Op,
    Program,
    Value,
    all_host_blocks,
    replace_uses,
    types_of,
    walk,
)
from .places import Places
from .timepoints import TIMEPOINT
from .waves import members


def allocate(program: Program) -> None:
    namer = Namer(program)
    replacements: dict[Value, Value] = {}
    for block in all_host_blocks(program):
        ops: list[Op] = []
        for op in block.ops:
            ops += _Region(op, namer).allocate(replacements) if op.name == "execute" else [op]
        block.ops = ops
    for function in program.routines():
        replace_uses(function.body, replacements)


class _Region:
    def __init__(self, execute: Op, namer: Namer) -> None:
        self._execute = execute
        self._body = execute.regions[0]
        self._namer = namer
        self._before: list[Op] = []
        self._named: dict[Dim, Dim] = {}
        self._origins = Origins()
        self._origins.follow(self._body)
        self._places = Places(self._origins, self._name)

    def _name(self, size: Dim) -> Dim:
        if isinstance(size, int) or dims.as_symbol(size) is not None:
            return size
        if size not in self._named:
            self._named[size] = self._namer.fresh("offset")
            self._before.append(Op("define", attrs={"binds": (self._named[size],), "value": size}))
        return self._named[size]

    def allocate(self, replacements: dict[Value, Value]) -> list[Op]:
        execute, body = self._execute, self._body
        *operands, wait = execute.operands
        *results, done = execute.results
        yielded = [self._origins[value] for value in body.ops[-1].operands]
        own = {value: None for value in yielded if value.op is not None}
        slab = self._places.gather(body, own)

        allocated = [*own] if slab is None else [*own, slab]
        if allocated:
            pooled = tuple(value is slab for value in allocated)
            alloca = Op("alloca", [wait], [*types_of(allocated), TIMEPOINT], {"pooled": pooled})
            self._before.append(alloca)
            operands, wait = [*operands, *alloca.results[:-1]], alloca.results[-1]
        bindings = body.arguments.copy()
        for value in allocated:
            bindings.append(Value(value.type))
            self._places.put(value, bindings[-1])

        constants = [op for op in walk(body) if op.name == "constant"]
        commands = _Commands(self._places, self._origins, ChainMap()).write(body)
        region = Block(bindings, [*constants, *commands, Op("yield")])
        after = [Op("execute", [*operands, wait], (), execute.attrs, [region]).adopt([done])]
        if slab is not None:
            after.append(Op("dealloca", [operands[-1], done], [TIMEPOINT]))
        outside = dict(zip(bindings, operands, strict=True))
        for result, memory in zip(results, yielded, strict=True):
            source = outside[self._places[memory][0]]
            if source.type == result.type:
                replacements[result] = source
            else:
                after.append(Op("reshape", [source]).adopt([result]))
        return self._before + after


class _Commands:
    """Rewrites one block, so that its dispatches write their operands and give nothing."""

    def __init__(self, places: Places, origins: Origins, views: ChainMap[object, Value]) -> None:
        self._places, self._origins, self._views = places, origins, views
        self._ops: list[Op] = []

    def view(self, value: Value) -> Value:
        base, offset = self._places[value]
        if base.type == value.type and offset == 0:
            return base
        if (key := (base, offset, value.type)) not in self._views:
            self._ops.append(Op("view", [base], [value.type], {"offset": offset}))
            self._views[key] = self._ops[-1].result
        return self._views[key]

    def write(self, block: Block) -> list[Op]:
        """Gives the new operations, without a terminator."""
        for op in block.ops:
            for dispatch in members(op):
                self._dispatch(dispatch)
            if op.name == "wave":
                op.results, op.regions[0].ops[-1].operands = [], []
            elif op.name == "if":
                op.operands, op.results = [self.view(op.operands[0])], []
                for arm in op.regions:
                    arm.ops = [*self._inner().write(arm), Op("yield")]
            elif op.name in LOOPS:
                self._loop(op)
            if op.name in ("dispatch", "wave", "require", *CONTROL):
                self._ops.append(op)
        return self._ops

    def _inner(self) -> "_Commands":
        return _Commands(self._places, self._origins, self._views.new_child())

    def _dispatch(self, op: Op) -> None:
        tied = op.attrs.pop("tied")
        fresh = [result for result, slot in zip(op.results, tied, strict=True) if slot < 0]
        if "undo" in op.attrs and self._origins[op.results[0]].op is not None:
            # It writes a copy that this region made, so there is nothing to undo.
            del op.attrs["undo"], op.attrs["undo_operands"]
        op.operands = [self.view(value) for value in (*op.operands, *fresh)]
        op.results = []

    def _loop(self, op: Op) -> None:
        """The loop is left to carry only the pairs of buffers that change places at each step."""
        (body,), inner, spares = op.regions, self._inner(), self._places.spares
        carries = [carry for carry in carries_of(op) if carry.argument in spares]
        conditions = 1 if op.name == "while" else 0
        operands, again = op.operands[:conditions], body.ops[-1].operands[:conditions]
        body.arguments, op.results = [], []
        for carry in carries:
            spare, filled = spares[carry.argument]
            operands += [carry.first, spare]
            body.arguments += [carry.argument, filled]
            op.results += [carry.result, Value(spare.type, op)]
            again += [filled, carry.argument]
        op.operands = [self.view(value) for value in operands]
        body.ops = inner.write(body)
        ending = Op("yield", [inner.view(value) for value in again])
        body.ops.append(ending)
