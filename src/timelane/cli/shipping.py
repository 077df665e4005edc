"""Fills a cache for other machines and other users."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..errors import InputError
from ..kernels.cpu.backend import builder_for
from ..runtime.module import Module


@contextlib.contextmanager
def public_cache(folder: Path) -> Iterator[None]:
    """Make `folder` this process's cache for the block, and let every user read it."""
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise InputError(f"cannot write to {folder}")
    before = os.environ.get("TIMELANE_CACHE", "")
    os.environ["TIMELANE_CACHE"] = str(folder.absolute())
    try:
        yield
    finally:
        os.environ["TIMELANE_CACHE"] = before
    names = "builds", "externals", "kernels", "levels", "models", "schedules"
    caches = (folder / name for name in names)
    for path in (folder, *(each for cache in caches for each in (cache, *cache.rglob("*")))):
        if path.exists():
            path.chmod(0o755 if path.is_dir() else 0o644)


def check_levels(names: Sequence[str]) -> None:
    from ..kernels.codegen.levels import level

    for name in names:
        level(name)


def compile_for(module: Module, names: Sequence[str]) -> None:
    from ..kernels.codegen.levels import level, mark

    for target in map(level, names):
        module.loaded.compiled.artifacts.build(builder_for(target))
        mark(target)
