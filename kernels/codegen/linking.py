"""Loads machine code into this process, whose modules share it."""

import functools
import itertools
import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from ...support.platform.processes import lock_held_at_fork
from ...support.platform.symbols import pinned_symbols
from ...support.progress import report

MAX_LOADED = 512
"""How many kernels stay loaded for later modules to share, beyond those that modules hold."""


class Image(NamedTuple):
    """An object file. Two with one `key` do the same."""

    key: str
    code: bytes
    exports: Sequence[str]
    imports: Sequence["Image"] = ()


class Library:
    """An object file loaded into this process. Its code stays there for as long as this lives."""

    def __init__(self, code: bytes, exports: Sequence[str], imports: Sequence["Library"]) -> None:
        self.code, self._imports = code, imports
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for known in (pinned_symbols(), *(library.addresses for library in imports)):
            for name, address in known.items():
                builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        with _linker_lock:
            self._tracker = builder.link(_linker(), f"timelane{next(_library_numbers)}")
        self.addresses: dict[str, int] = {name: self._tracker[name] for name in exports}


llvm.initialize_native_target()
llvm.initialize_native_asmprinter()
_linker_lock, _library_numbers = lock_held_at_fork(), itertools.count()
_loaded: OrderedDict[str, Library] = OrderedDict()
_loaded_lock = threading.Lock()


@functools.cache
def _linker() -> Any:
    return llvm.create_lljit_compiler(use_jit_link="windows" not in llvm.get_process_triple())


def loaded(key: str) -> Library | None:
    with _loaded_lock:
        return _loaded.get(key)


def link(image: Image) -> Library:
    if (library := loaded(image.key)) is None:
        report("loading kernels")
        library = Library(image.code, image.exports, [link(each) for each in image.imports])
    with _loaded_lock:
        _loaded[image.key] = library
        _loaded.move_to_end(image.key)
        evicted = [_loaded.popitem(last=False) for _ in range(len(_loaded) - MAX_LOADED)]
    del evicted
    return library
