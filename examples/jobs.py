"""What the jobs that go from a folder to a database share."""

import os
from collections.abc import Iterator
from pathlib import Path


def files_in(folder: Path, suffixes: tuple[str, ...]) -> Iterator[Path]:
    """Those that are not hidden, at any depth, and in the same order in every run."""
    for parent, folders, names in os.walk(folder.resolve()):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(names):
            if name.lower().endswith(suffixes) and not name.startswith("."):
                yield Path(parent, name)


def name_of(path: Path, folder: Path) -> str:
    """A database takes only text, and the name of a file may hold any bytes."""
    name = os.fsencode(path.relative_to(folder.resolve()).as_posix())
    return name.decode(errors="backslashreplace")


def checkpoint_of(database: Path) -> Path:
    """A checkpoint whose database has been deleted is out of date, so it goes too."""
    checkpoint = database.with_name(f"{database.name}.progress")
    if not database.exists():
        checkpoint.unlink(missing_ok=True)
    return checkpoint
