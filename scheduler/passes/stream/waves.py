"""Groups the dispatches of a region into waves, whose members need no barrier between them."""

from ...ir.program import Block, Op, Program, Value, inputs_of, storage_of, walk
from .regions import is_device_work, overwritten


def form_waves(program: Program, favour: str = "concurrency") -> None:
    """For "concurrency" each dispatch runs as early as it can. For "memory" none overtakes one that
    was written before it, so that a chain is finished, and its memory free, before the next begins.
    """
    for function in program.routines():
        for op in [op for op in walk(function.body) if op.name == "execute"]:
            _schedule(op.regions[0], favour)


def members(op: Op) -> list[Op]:
    """The dispatches in a wave, or the one that stands in its place."""
    return op.regions[0].ops[:-1] if op.name == "wave" else [op] if op.name == "dispatch" else []


def _schedule(body: Block, favour: str) -> None:
    waves: list[list[Op]] = []
    aliases: list[list[Op]] = [[]]
    made: dict[Value, int] = {}
    last_read: dict[Value, int] = {}
    for op in body.ops[:-1]:
        storages = [storage_of(operand) for operand in inputs_of(op)]
        after = max((made.get(storage, -1) for storage in storages), default=-1)
        if not is_device_work(op):
            aliases[after + 1].append(op)
            continue
        for region in op.regions:
            _schedule(region, favour)
        after = max([after, *(last_read.get(storage, -1) for storage in overwritten(op))])
        level = max(after + 1, len(waves) - 1 if favour == "memory" else 0)
        if level == len(waves):
            waves.append([])
            aliases.append([])
        waves[level].append(op)
        made.update(dict.fromkeys(op.results, level))
        last_read.update((s, max(level, last_read.get(s, level))) for s in storages)
    ops = aliases[0]
    for level_ops, following in zip(waves, aliases[1:], strict=True):
        dispatches = [op for op in level_ops if op.name == "dispatch"]
        ops += [_wrap(dispatches)] if len(dispatches) > 1 else dispatches
        ops += [*(op for op in level_ops if op.name != "dispatch"), *following]
    body.ops = [*ops, body.ops[-1]]


def _wrap(dispatches: list[Op]) -> Op:
    results = [result for member in dispatches for result in member.results]
    for member in dispatches:
        member.adopt([Value(result.type) for result in member.results])
    ending = Op("yield", [result for member in dispatches for result in member.results])
    return Op("wave", regions=[Block([], [*dispatches, ending])]).adopt(results)
