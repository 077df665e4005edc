"""Machine code, shared among the modules of a process and, on disk, among a user's processes."""

import contextlib
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import xxhash

from ...cache import Shelf, digest
from ...progress import report
from .compiler import COMPILERS, Compiler, Library
from .levels import generator, host
from .target import Target

MAX_LOADED = 512
"""How many kernels stay loaded for later modules to share, beyond those that modules hold."""
MAX_CACHED_BYTES = 256 << 20

_CHECKSUM_BYTES = 16

_loaded: OrderedDict[str, Library] = OrderedDict()
_loaded_lock = threading.Lock()


class Source(NamedTuple):
    """What a library is made from. `key` must determine what `write` gives for a target."""

    key: str
    write: Callable[[Target], str]
    exports: Sequence[str]
    imports: Sequence["Source"] = ()


def load(sources: Sequence[Source]) -> list[Library]:
    """The library of each source, for this process's CPU."""
    every = {source.key: source for source in _with_imports(sources)}
    with _loaded_lock:
        libraries = {key: _loaded[key] for key in every if key in _loaded}
    missing = [source for key, source in every.items() if key not in libraries]
    made = images(missing, host())
    for key, _, exports, imports in missing:
        report("loading kernels")
        libraries[key] = Library(made[key], exports, [libraries[each.key] for each in imports])
    with _loaded_lock:
        for key, library in libraries.items():
            _loaded[key] = library
            _loaded.move_to_end(key)
        evicted = [_loaded.popitem(last=False) for _ in range(len(_loaded) - MAX_LOADED)]
    del evicted
    return [libraries[source.key] for source in sources]


def store(sources: Sequence[Source], target: Target) -> None:
    """Put their code for any CPU in the cache."""
    images(list({source.key: source for source in _with_imports(sources)}.values()), target)


def _with_imports(sources: Iterable[Source]) -> Iterator[Source]:
    for source in sources:
        yield from _with_imports(source.imports)
        yield source


def images(sources: Sequence[Source], target: Target) -> dict[str, bytes]:
    """Their object files by key: from the cache, or else new ones, which the cache then gets."""
    made: dict[str, bytes] = {}
    version = generator()
    entries = {source.key: _Entry(digest(source.key, target, version)) for source in sources}
    for key, entry in entries.items():
        if (image := entry.read()) is not None:
            made[key] = image

    def compile_one(source: Source, compiler: Compiler) -> None:
        made[source.key] = image = compiler.machine_code(source.write(target), target)
        if version is not None:
            entries[source.key].write(image)

    _on_every_core(compile_one, [source for source in sources if source.key not in made])
    return made


def _on_every_core(action: Callable[[Source, Compiler], None], sources: Sequence[Source]) -> None:
    """No thread outlives this, however it ends."""
    waiting, errors, threads = deque(sources), list[BaseException](), list[threading.Thread]()

    def take() -> Source | None:
        with contextlib.suppress(IndexError):
            return waiting.popleft()
        return None

    def help_out(compiler: Compiler) -> None:
        try:
            while source := take():
                action(source, compiler)
        except BaseException as error:
            errors.append(error)
            waiting.clear()

    try:
        with contextlib.suppress(RuntimeError):  # With fewer threads it only takes longer.
            for compiler in COMPILERS[1 : len(sources)]:
                thread = threading.Thread(None, help_out, "timelane-compile", [compiler])
                thread.start()
                threads.append(thread)
        while source := take():
            report(f"compiling kernels, {len(waiting) + 1} to go")
            action(source, COMPILERS[0])
    finally:
        waiting.clear()
        for thread in threads:
            thread.join()
    if errors:
        raise errors.pop()


class _Entry:
    def __init__(self, name: str) -> None:
        self._name = name
        # Many small shelves, so that keeping one within its limit never takes a long listing.
        self._shelf = Shelf(f"kernels/{name[:2]}", MAX_CACHED_BYTES // 256)

    def read(self) -> bytes | None:
        with contextlib.suppress(OSError), self._shelf.open(self._name) as file:
            entry = file.read()
            if entry == self._sealed(image := entry[_CHECKSUM_BYTES:]):
                return image
        return None

    def write(self, image: bytes) -> None:
        with contextlib.suppress(OSError), self._shelf.drafts() as folder:
            (folder / self._name).write_bytes(self._sealed(image))
            self._shelf.keep(folder / self._name, self._name)

    def _sealed(self, image: bytes) -> bytes:
        return xxhash.xxh3_128_digest(self._name.encode() + image) + image
