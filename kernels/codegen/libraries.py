"""Makes machine code on every core, and shares it on disk among a user's processes."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple
from weakref import WeakValueDictionary

import xxhash

from ...support.disk_cache import DiskCache, digest, is_source_unchanged
from ...support.parallel import on_every_core
from ...support.platform.processes import at_fork
from .compiler import machine_code
from .levels import generator
from .linking import Image, loaded
from .target import Target

MAX_CACHED_BYTES = 256 << 20

_CHECKSUM_BYTES = 16


class LibrarySource(NamedTuple):
    """What a library is made from. `key` must determine what `write` gives for a target."""

    key: str
    write: Callable[[Target], str]
    exports: Sequence[str]
    imports: Sequence["LibrarySource"] = ()


class _Job:
    """Threads that need the same library at the same time share one."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.code: bytes | None = None


_jobs: WeakValueDictionary[str, _Job] = WeakValueDictionary()
at_fork(after_in_child=_jobs.clear)


def _with_imports(sources: Iterable[LibrarySource]) -> Iterator[LibrarySource]:
    for source in sources:
        yield from _with_imports(source.imports)
        yield source


def images(sources: Sequence[LibrarySource], target: Target) -> list[Image]:
    """From this process or the cache, or else new ones, which the cache then gets."""
    every, version = {source.key: source for source in _with_imports(sources)}, generator()
    names = {key: digest(key, target) for key in every}
    entries = {key: _Entry(digest(name, version)) for key, name in names.items()}
    jobs = {key: _jobs.setdefault(name, _Job()) for key, name in names.items()}
    codes: dict[str, bytes] = {}
    for key, entry in entries.items():
        library = loaded(names[key])
        if (code := entry.read() if library is None else library.code) is not None:
            codes[key] = code

    missing = [source for key, source in every.items() if key not in codes]
    may_keep = missing and version is not None and is_source_unchanged()

    def compile_one(source: LibrarySource) -> None:
        with (job := jobs[source.key]).lock:
            if job.code is None:
                job.code = machine_code(source.write(target), target)
                if may_keep:
                    entries[source.key].write(job.code)
            codes[source.key] = job.code

    # Imports are the largest, so they go first. What another thread is at goes last.
    own = {source.key for source in sources}
    missing.sort(key=lambda source: (jobs[source.key].lock.locked(), source.key in own))
    on_every_core("compiling kernels", compile_one, missing)
    made: dict[str, Image] = {}
    for key, _, exports, imports in every.values():
        made[key] = Image(names[key], codes[key], exports, [made[each.key] for each in imports])
    return [made[source.key] for source in sources]


class _Entry:
    def __init__(self, name: str) -> None:
        self._name = name
        # Many small folders, so that keeping one within its limit never takes a long listing.
        self._cache = DiskCache(f"kernels/{name[:2]}", MAX_CACHED_BYTES // 256)

    def read(self) -> bytes | None:
        with contextlib.suppress(OSError), self._cache.open(self._name) as file:
            entry = file.read()
            if entry == self._sealed(image := entry[_CHECKSUM_BYTES:]):
                return image
        return None

    def write(self, image: bytes) -> None:
        with contextlib.suppress(OSError), self._cache.staging() as folder:
            (folder / self._name).write_bytes(self._sealed(image))
            self._cache.keep(folder / self._name, self._name)

    def _sealed(self, image: bytes) -> bytes:
        return xxhash.xxh3_128_digest(self._name.encode() + image) + image
