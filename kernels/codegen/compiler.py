"""Makes machine code from LLVM assembly."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import llvmlite.binding as llvm

from ...support.internals.llvm import (
    emit_object_unlocked,
    parse_unlocked,
    run_passes_unlocked,
    without_strength_reduction,
)
from ...support.parallel import MAX_THREADS
from ...support.platform.processes import lock_held_at_fork
from .halves import CONVERSIONS
from .target import Target


class _Compiler:
    """Serves one thread at a time."""

    def __init__(self) -> None:
        self.lock = lock_held_at_fork()
        self.machine = functools.cache(_new_machine)


@contextlib.contextmanager
def _free_machine(target: Target) -> Iterator[Any]:
    """There is a compiler for each core. Threads beyond that many take turns."""
    with contextlib.ExitStack() as stack:
        for compiler in _COMPILERS:
            if compiler.lock.acquire(blocking=False):
                stack.callback(compiler.lock.release)
                break
        else:
            stack.enter_context((compiler := next(_turns)).lock)
        with without_strength_reduction():
            yield compiler.machine(target)


def machine_code(text: str, target: Target) -> bytes:
    """An object file for the LLVM assembly `text`."""
    with _free_machine(target) as machine:
        return emit_object_unlocked(machine, _optimised(text, target, machine))


def listing(text: str, target: Target) -> str:
    """The same as `machine_code`, for a person to read."""
    with _free_machine(target) as machine:
        return str(machine.emit_assembly(_optimised(text, target, machine)))


def _new_machine(target: Target) -> Any:
    triple, reloc, model = target.triple, "pic", "small"
    if target.is_windows:
        # LLVM's older linker, the only one there, may put a kernel any distance from its constants
        # and from what it calls. It is also far better tried on ELF files than on Windows' own.
        triple, reloc, model = f"{triple}-elf", "static", "large"
    # Without this, LLVM splits `vpdpwssd` in two to shorten a chain of sums, which a tile hides.
    features = f"{target.features},+fast-dpwssd" if target.has("vnni") else target.features
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=target.cpu, features=features, opt=2, reloc=reloc, codemodel=model
    )


llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
_COMPILERS = [_Compiler() for _ in range(MAX_THREADS)]
_turns = itertools.cycle(_COMPILERS)


def _optimised(text: str, target: Target, machine: Any) -> Any:
    if not target.converts_halves and "half" in text:
        text += CONVERSIONS
    module = parse_unlocked(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # Kernels are written in vectors, with what a loop does not change in front of it. LLVM's own
    # pipelines take five times as long as these passes, and make code that is no faster.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_sccp_pass()  # It finds the loops that run once.
    passes.add_simplify_cfg_pass()
    passes.add_instruction_combine_pass()
    passes.add_aggressive_dce_pass()
    passes.add_simplify_cfg_pass()
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options())
    run_passes_unlocked(passes, module, builder)
    return module
