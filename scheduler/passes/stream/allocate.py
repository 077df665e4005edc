"""Gives every tensor in a region its memory: results their own, temporaries a place in a slab."""

from ...ir.dims import Dim
from ...ir.program import (
    BYTE,
    Block,
    Namer,
    Op,
    Program,
    TensorType,
    Value,
    all_host_blocks,
    replace_uses,
    types_of,
)
from .layout import Lifetime, lay_out
from .timepoints import TIMEPOINT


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


def members(op: Op) -> list[Op]:
    """The dispatches in a wave, or the one that stands in its place."""
    return op.regions[0].ops[:-1] if op.name == "wave" else [op] if op.name == "dispatch" else []


class _Region:
    def __init__(self, execute: Op, namer: Namer) -> None:
        self._execute = execute
        self._body = execute.regions[0]
        self._namer = namer
        self._before: list[Op] = []
        self._named: dict[Dim, Dim] = {}
        self._owner: dict[Value, Value] = {}
        """The value that first had the memory which another has now."""
        self._spans: dict[Value, list[int]] = {}
        self._waves = [op for op in self._body.ops if members(op)]
        self._follow_memory()

    def _memory(self, value: Value) -> Value:
        return self._owner.get(value, value)

    def _follow_memory(self) -> None:
        number = 0
        for op in self._body.ops:
            if op.name == "reshape":
                self._owner[op.result] = self._memory(op.operands[0])
            for dispatch in members(op):
                for result, slot in zip(dispatch.results, dispatch.attrs["tied"], strict=True):
                    if slot >= 0:
                        self._owner[result] = self._memory(dispatch.operands[slot])
                    else:
                        self._spans[result] = [number, number]
                for operand in dispatch.operands:
                    if (span := self._spans.get(self._memory(operand))) is not None:
                        span[1] = number
            if op.name == "wave":
                inner = op.regions[0].ops[-1].operands
                self._owner.update(zip(op.results, map(self._memory, inner), strict=True))
            number += bool(members(op))

    def _name(self, size: Dim) -> Dim:
        if size not in self._named:
            self._named[size] = self._namer.fresh("offset")
            self._before.append(Op("define", attrs={"binds": (self._named[size],), "value": size}))
        return self._named[size]

    def allocate(self, replacements: dict[Value, Value]) -> list[Op]:
        execute, body = self._execute, self._body
        *operands, wait = execute.operands
        *results, done = execute.results
        yielded = [self._memory(value) for value in body.ops[-1].operands]
        own = [value for value in dict.fromkeys(yielded) if value in self._spans]
        temporaries = list(self._spans.keys() - set(own))
        temporaries.sort(key={value: at for at, value in enumerate(self._spans)}.__getitem__)
        lifetimes = [Lifetime(v.tensor.nbytes, *self._spans[v]) for v in temporaries]
        offsets, nbytes = lay_out(lifetimes, self._name)

        slab = [TensorType((nbytes,), BYTE)] if temporaries else []
        types = [*types_of(own), *slab]
        pooled = (False,) * len(own) + (True,) * len(slab)
        if types:
            alloca = Op("alloca", [wait], [*types, TIMEPOINT], {"pooled": pooled})
            self._before.append(alloca)
            operands, wait = [*operands, *alloca.results[:-1]], alloca.results[-1]
        bindings = [*body.arguments, *(Value(type) for type in types)]
        places: dict[Value, tuple[Value, Dim]] = {
            value: (binding, 0)
            for value, binding in zip([*body.arguments, *own], bindings, strict=False)
        }
        places.update((v, (bindings[-1], at)) for v, at in zip(temporaries, offsets, strict=True))

        region = Block(bindings, self._rewrite(places))
        after = [Op("execute", [*operands, wait], (), execute.attrs, [region]).adopt([done])]
        if temporaries:
            after.append(Op("dealloca", [operands[-1], done], [TIMEPOINT]))
        outside = dict(zip(bindings, operands, strict=True))
        for result, memory in zip(results, yielded, strict=True):
            source = outside[places[memory][0]]
            if source.type == result.type:
                replacements[result] = source
            else:
                after.append(Op("reshape", [source]).adopt([result]))
        return self._before + after

    def _rewrite(self, places: dict[Value, tuple[Value, Dim]]) -> list[Op]:
        """The region's operations, with dispatches that write their operands and give nothing."""
        ops = [op for op in self._body.ops if op.name == "constant"]
        views: dict[object, Value] = {}

        def view(value: Value) -> Value:
            memory = self._memory(value)
            binding, offset = places.get(memory, (memory, 0))
            if binding.type == value.type and offset == 0:
                return binding
            if (key := (binding, offset, value.type)) not in views:
                ops.append(Op("view", [binding], [value.type], {"offset": offset}))
                views[key] = ops[-1].result
            return views[key]

        for wave in self._waves:
            for op in members(wave):
                tied = op.attrs.pop("tied")
                fresh = [result for result, slot in zip(op.results, tied, strict=True) if slot < 0]
                if "undo" in op.attrs and self._memory(op.results[0]) in self._spans:
                    # It writes a copy that this region made, so there is nothing to undo.
                    del op.attrs["undo"], op.attrs["undo_operands"]
                op.operands = [view(value) for value in (*op.operands, *fresh)]
                op.results = []
            if wave.name == "wave":
                wave.results, wave.regions[0].ops[-1].operands = [], []
            ops.append(wave)
        return [*ops, Op("yield")]
