"""Makes machine code from LLVM assembly."""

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


class Compiler:
    """Makes machine code on one thread at a time. Several compilers work side by side."""

    def __init__(self) -> None:
        self._lock = lock_held_at_fork()
        self._machines: dict[Target, Any] = {}

    def machine_code(self, text: str, target: Target) -> bytes:
        """An object file for the LLVM assembly `text`."""
        with self._lock, without_strength_reduction():
            machine = self._machine(target)
            return emit_object_unlocked(machine, _optimised(text, target, machine))

    def listing(self, text: str, target: Target) -> str:
        """The same as `machine_code`, for a person to read."""
        with self._lock, without_strength_reduction():
            machine = self._machine(target)
            return str(machine.emit_assembly(_optimised(text, target, machine)))

    def _machine(self, target: Target) -> Any:
        if target not in self._machines:
            self._machines[target] = _new_machine(target)
        return self._machines[target]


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
COMPILERS = [Compiler() for _ in range(MAX_THREADS)]
machine_code, listing = COMPILERS[0].machine_code, COMPILERS[0].listing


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
