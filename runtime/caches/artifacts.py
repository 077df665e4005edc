"""Caches a file's compiled artifacts, so that a warm load reads its build and nothing else."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ...errors import CompileError
from ...frontends.carry import Wanted, with_carry
from ...kernels.backend import Builder
from ...scheduler.ir.program import Precision, Program, walk
from ...scheduler.options import Lowering, Options
from ...support.disk_cache import DiskCache, digest, is_source_unchanged, source_digest
from ...support.progress import SCHEDULING, report
from ..calls.artifacts import Artifacts, Build, Interface
from ..format.container import Container, Contents, write_container
from . import pickling

MAX_CACHED_BYTES = 2 << 30


def scheduler_digest() -> str | None:
    runtime = (f"runtime/{name}" for name in ("calls", "caches", "format", "vm"))
    return source_digest("frontends", "scheduler", "kernels", *runtime)


class Stored(NamedTuple):
    """A program in a file, which is not read until it is needed."""

    contents: Contents
    read: Callable[[], Program]
    """Gives a new one each time."""
    precision: Precision | None = None
    """The program's, if that is known without reading it."""


class CachedArtifacts(Artifacts):
    def __init__(self, stored: Stored, options: Options, lowering: Lowering, carry: Wanted) -> None:
        super().__init__(lambda: with_carry(stored.read(), carry), options, lowering)
        self._version = scheduler_digest()
        options = replace(options, precision=options.precision or stored.precision)
        key = stored.contents.checksum, options, carry, lowering.name
        self._key = digest(*key, self._version, np.__version__, sys.version)
        self._entries = [stored.contents]
        """The file, and then the entry that has its schedule, if there is one."""
        if (schedule := _read("schedules", self._key)) is not None:
            self._entries.append(schedule)

    @property
    def has_schedule(self) -> bool:
        return len(self._entries) > 1

    def _schedule(self) -> Program:
        if not self.has_schedule:
            from ...scheduler.compile import lower

            report(SCHEDULING)
            program = self.read()  # One of its own, as few programs ever need the source again.
            self._interface = Interface.of(program)
            lower(program, self.options, self.lowering)
            if not self._write("schedules", self._key, program):
                return program
            if (schedule := _read("schedules", self._key)) is None:
                return program
            # Read back, the weights that passes have made are out of resident memory too.
            self._entries.append(schedule)
            _dismantle(program)
        scheduled: Program = _load(self._entries)
        return scheduled

    def build(self, builder: Builder) -> Build:
        if (entry := _read("builds", self._build_key(builder))) is not None:
            cached: Build = _load([*self._entries, entry])
            return cached
        build = super().build(builder)
        self._write("builds", self._build_key(builder), build)
        return build

    def weights(self) -> Iterable[object]:
        return (array for entry in self._entries for array in entry.arrays.values())

    def _build_key(self, builder: Builder) -> str | None:
        """A build refers to the weights of one very entry."""
        if builder.key is None or not self.has_schedule:
            return None
        return digest(self._key, self._entries[-1].checksum, builder.key)

    def _write(self, name: str, key: str | None, artifact: object) -> bool:
        if key is not None and self._version is not None and is_source_unchanged():
            cache = DiskCache(name, MAX_CACHED_BYTES)
            with contextlib.suppress(OSError, RecursionError), cache.staging() as folder:
                arrays = pickling.dump(artifact, [each.arrays for each in self._entries])
                write_container(folder / key, arrays)
                cache.keep(folder / key, key)
                return True
        return False


def _read(name: str, key: str | None) -> Contents | None:
    if key is not None:
        cache = DiskCache(name, MAX_CACHED_BYTES)
        with contextlib.suppress(OSError, CompileError), cache.open(key) as file:
            return Container(file, key).read()
    return None


def _dismantle(program: Program) -> None:
    """Its cycles would keep it, with its weights, until a full collection, and make that long."""
    for op in [op for each in program.functions.values() for op in walk(each.body)]:
        op.operands, op.results, op.attrs = [], [], {}


def _load(entries: Sequence[Contents]) -> Any:
    return pickling.load([each.arrays for each in entries])
