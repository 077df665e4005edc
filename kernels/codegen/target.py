"""The CPU that kernels are made for, and the compiler that makes them."""

import functools
import itertools
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import llvmlite.binding as llvm

from ...internals.llvm import emit_object_unlocked, without_strength_reduction
from ...platform import default_lanes
from .halves import CONVERSIONS


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str

    def _has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def vector_bytes(self) -> int:
        return 64 if self._has("avx512f") else 32 if self._has("avx") else 16

    @property
    def vector_width(self) -> int:
        """How many elements a loop takes at once: a register of float32."""
        return self.vector_bytes // 4

    @property
    def converts_halves(self) -> bool:
        return not self.is_x86 or self._has("f16c")

    @property
    def tile(self) -> tuple[int, int]:
        """The rows and vectors of matmul accumulators that fit in registers with their operands."""
        return (6, 2) if self.is_x86 and not self._has("avx512f") else (8, 3)

    @property
    def pair_product(self) -> str | None:
        """The intrinsic, if any, that multiplies a register of int16 and adds neighbours."""
        feature, name = {
            64: ("avx512bw", "avx512.pmaddw.d.512"),
            32: ("avx2", "avx2.pmadd.wd"),
            16: ("sse2", "sse2.pmadd.wd"),
        }[self.vector_bytes]
        return f"llvm.x86.{name}" if self._has(feature) else None

    @property
    def byte_pair_product(self) -> str | None:
        """The same for uint8 by int8. Its sums are int16, and saturate."""
        feature, name = {
            64: ("avx512bw", "avx512.pmaddubs.w.512"),
            32: ("avx2", "avx2.pmadd.ub.sw"),
            16: ("ssse3", "ssse3.pmadd.ub.sw.128"),
        }[self.vector_bytes]
        return f"llvm.x86.{name}" if self._has(feature) else None

    @property
    def quad_product(self) -> str | None:
        """The intrinsic, if any, that adds products of four uint8 and four int8 to each int32."""
        usable = self._has("avx512vnni" if self.vector_bytes == 64 else "avxvnni")
        return f"llvm.x86.avx512.vpdpbusd.{8 * self.vector_bytes}" if usable else None


class Compiler:
    """Makes machine code on one thread at a time. Several compilers work side by side."""

    def __init__(self) -> None:
        self._lock = _held_at_fork()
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
            self._machines[target] = llvm.Target.from_triple(target.triple).create_target_machine(
                cpu=target.cpu, features=target.features, opt=2, reloc="pic", codemodel="small"
            )
        return self._machines[target]


def _held_at_fork() -> "threading.RLock":
    """Nothing in LLVM may be half done at a fork."""
    lock = threading.RLock()
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )
    return lock


llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
_linker_lock, _library_numbers = _held_at_fork(), itertools.count()
COMPILERS = [Compiler() for _ in range(default_lanes())]
machine_code, listing = COMPILERS[0].machine_code, COMPILERS[0].listing


@functools.cache
def _linker() -> Any:
    return llvm.create_lljit_compiler(use_jit_link=True)


def _optimised(text: str, target: Target, machine: Any) -> Any:
    if not target.converts_halves and "half" in text:
        text += CONVERSIONS
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = target.triple, str(machine.target_data)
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
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


class Library:
    """An object file loaded into this process. Its code stays there for as long as this lives."""

    def __init__(self, image: bytes, exports: Sequence[str], imports: Sequence["Library"]) -> None:
        self._imports = imports
        builder = llvm.JITLibraryBuilder().add_object_img(image).add_current_process()
        for name, address in (item for library in imports for item in library.addresses.items()):
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        with _linker_lock:
            self._tracker = builder.link(_linker(), f"timelane{next(_library_numbers)}")
        self.addresses: dict[str, int] = {name: self._tracker[name] for name in exports}
