"""Machine code, shared among the modules of a process and, on disk, among a user's processes."""

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence

import llvmlite
import llvmlite.binding as llvm
import numpy as np
import xxhash

from ...cache import Shelf, digest, source_digest
from ...progress import report
from .target import Library, Target, host, machine_code

MAX_LOADED = 512
"""How many kernels stay loaded for later modules to share, beyond those that modules hold."""
MAX_CACHED_BYTES = 256 << 20

_CHECKSUM_BYTES = 16

_loaded: OrderedDict[str, Library] = OrderedDict()
_loaded_lock = threading.Lock()


def load(
    key: str,
    write: Callable[[Target], str],
    exports: Sequence[str],
    imports: Sequence[Library] = (),
) -> Library:
    """The library that `write` makes for this CPU. `key` must determine what that is."""
    report("preparing kernels and weights")
    with _loaded_lock:
        library = _loaded.pop(key, None)
    if library is None:
        library = Library(_image(key, write), exports, imports)
    with _loaded_lock:
        _loaded[key] = library
        evicted = [_loaded.popitem(last=False) for _ in range(len(_loaded) - MAX_LOADED)]
    del evicted
    return library


def _image(key: str, write: Callable[[Target], str]) -> bytes:
    """The object file from the cache, or else a new one, which the cache then gets."""
    generator, target = source_digest("kernels", "scheduler", "queues"), host()
    versions = llvmlite.__version__, llvm.llvm_version_info, np.__version__
    name = digest(key, target, versions, generator)
    # Many small shelves, so that keeping one within its limit never takes a long listing.
    shelf = Shelf(f"kernels/{name[:2]}", MAX_CACHED_BYTES // 256)
    with contextlib.suppress(OSError), shelf.open(name) as file:
        entry = file.read()
        if entry == _seal(name, image := entry[_CHECKSUM_BYTES:]):
            return image
    report("compiling kernels")
    image = machine_code(write(target), target)
    if generator is not None:
        with contextlib.suppress(OSError), shelf.drafts() as folder:
            (folder / name).write_bytes(_seal(name, image))
            shelf.keep(folder / name, name)
    return image


def _seal(name: str, image: bytes) -> bytes:
    return xxhash.xxh3_128_digest(name.encode() + image) + image
