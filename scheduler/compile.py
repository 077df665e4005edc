"""The passes that `compile` runs, in order."""

from functools import partial

from .ir.program import LEVEL_ORDER, Program
from .ir.verifier import verify
from .options import Lowering, Options, Pass
from .passes.flow.attention import raise_attention
from .passes.flow.caches import expand_cache_writes
from .passes.flow.carry import carry_state
from .passes.flow.closures import simplify_closures
from .passes.flow.fold import fold
from .passes.flow.fuse import fuse
from .passes.flow.guard import guard_sizes
from .passes.flow.inline import inline_calls
from .passes.flow.kv_cache import read_caches_in_place
from .passes.flow.legalize import legalize
from .passes.flow.offload import offload
from .passes.flow.outline import outline
from .passes.flow.preplan import preplan
from .passes.flow.presize import presize
from .passes.flow.prune import prune
from .passes.flow.save_overwritten import save_overwritten
from .passes.flow.slices import fold_slices
from .passes.flow.staging import stage_inputs
from .passes.flow.tie import insert_copies
from .passes.hal.legacy_sync import make_synchronous
from .passes.hal.lower import lower_to_hal
from .passes.stream.allocate import allocate
from .passes.stream.awaits import fold_awaits
from .passes.stream.elide import elide_timepoints
from .passes.stream.regions import form_regions
from .passes.stream.timepoints import place_timepoints
from .passes.stream.transfers import pipeline_transfers
from .passes.stream.waves import form_waves


def passes(options: Options, lowering: Lowering) -> list[Pass]:
    own = lowering.passes()
    fusion = partial(fuse, stored_axis=own.stored_axis)
    listed = [
        # Make the program small and plain, so that fusion sees as much as it can.
        Pass("inline", "flow", inline_calls, optimises=True),
        Pass("carry", "flow", carry_state),
        Pass("caches", "flow", expand_cache_writes),
        Pass("fold", "flow", fold, optimises=True),
        Pass("attention", "flow", raise_attention, optimises=True),
        Pass("kv-cache", "flow", read_caches_in_place, optimises=True),
        *own.rewrite,
        Pass("prune", "flow", prune, optimises=True),
        Pass("presize", "flow", presize, optimises=True),
        # From here on, passes and kernels take it that every operation's sizes fit.
        Pass("guard", "flow", guard_sizes),
        Pass("stage", "flow", stage_inputs, optimises=True),
        # Before the journal, because what it offloads works on a copy of the state.
        Pass("offload", "flow", offload, optimises=True),
        Pass("journal", "flow", save_overwritten),
        Pass("legalize", "flow", legalize),
        *own.prepare,
        # Fusion moves reads, so only after it is it known which writes can be in place.
        Pass("fuse", "flow", fusion, optimises=True, plain=partial(fusion, enabled=False)),
        Pass("fold-slices", "flow", fold_slices, optimises=True),
        Pass("closures", "flow", simplify_closures, optimises=True),
        Pass("tie", "flow", insert_copies),
        Pass("preplan", "flow", preplan),
        # Outlining merges identical kernels, so that each is cut into workgroups once.
        Pass("outline", "flow", outline),
        *own.tile,
        # Order the work safely first, then relax that order.
        Pass("regions", "stream", form_regions),
        Pass("waves", "stream", partial(form_waves, favour=options.favour), optimises=True),
        Pass("timepoints", "stream", place_timepoints),
        Pass("fold-awaits", "stream", fold_awaits, optimises=True),
        Pass("allocate", "stream", allocate),
        Pass("pipeline-transfers", "stream", pipeline_transfers, optimises=True),
        # Last, because pipelining changes which waits imply which.
        Pass("elide", "stream", elide_timepoints, optimises=True),
        Pass("hal", "hal", lower_to_hal),
    ]
    if options.blocking:
        listed.append(Pass("legacy-sync", "hal", make_synchronous))
    return [each for each in listed if each.name not in own.skipped]


def schedule(source: Program, options: Options, lowering: Lowering, until: str = "hal") -> Program:
    """A copy of `source`, taken to the end of the level `until`."""
    return lower(source.copy(), options, lowering, until)


def lower(program: Program, options: Options, lowering: Lowering, until: str = "hal") -> Program:
    """`schedule`, in place."""
    assert program.level == "input"
    verify(program)
    for each in passes(options, lowering):
        if LEVEL_ORDER.index(each.level) > LEVEL_ORDER.index(until):
            break
        run = each.plain if each.optimises and each.name in options.disabled else each.run
        if run is not None:
            program.level = each.level
            run(program)
            if options.verify_each:
                verify(program)
    return program
