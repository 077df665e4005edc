"""Groups the dispatches of a region into waves, whose members need no barrier between them."""

from ...ir.program import Block, Op, Program, Value, storage_of, walk
from .regions import overwritten

FAVOURS = ("concurrency", "memory")


def form_waves(program: Program, favour: str = "concurrency") -> None:
    """For "concurrency" each dispatch runs as early as it can. For "memory" none overtakes one that
    was written before it, so that a chain is finished, and its memory free, before the next begins.
    """
    for function in program.routines():
        for op in [op for op in walk(function.body) if op.name == "execute"]:
            _schedule(op.regions[0], favour)


def _schedule(body: Block, favour: str) -> None:
    waves: list[list[Op]] = []
    aliases: list[list[Op]] = [[]]
    made: dict[Value, int] = {}
    last_read: dict[Value, int] = {}
    for op in body.ops[:-1]:
        storages = [storage_of(operand) for operand in op.operands]
        after = max((made.get(storage, -1) for storage in storages), default=-1)
        if op.name != "dispatch":
            aliases[after + 1].append(op)
            continue
        after = max([after, *(last_read.get(storage, -1) for storage in overwritten(op))])
        level = max(after + 1, len(waves) - 1 if favour == "memory" else 0)
        if level == len(waves):
            waves.append([])
            aliases.append([])
        waves[level].append(op)
        made.update(dict.fromkeys(op.results, level))
        last_read.update((s, max(level, last_read.get(s, level))) for s in storages)
    ops = aliases[0]
    for members, following in zip(waves, aliases[1:], strict=True):
        ops += [members[0] if len(members) == 1 else _wrap(members), *following]
    body.ops = [*ops, body.ops[-1]]


def _wrap(members: list[Op]) -> Op:
    results = [result for member in members for result in member.results]
    for member in members:
        member.adopt([Value(result.type) for result in member.results])
    ending = Op("yield", [result for member in members for result in member.results])
    return Op("wave", regions=[Block([], [*members, ending])]).adopt(results)
