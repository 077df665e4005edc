"""The files of a text model, in a folder or in a repository on the hub."""

import json
import os
import posixpath
from pathlib import Path
from typing import Any

from .. import CompileError, InputError
from ..support import hub
from .settings import Settings

Source = str | os.PathLike[str]


class ModelFiles:
    """`source` is a folder, or else "[hf:]owner/name[@revision]". `file` chooses its weights."""

    def __init__(self, source: Source, file: str | None = None) -> None:
        if not isinstance(source, str | os.PathLike):
            raise InputError(f"a text model is a folder or a repository's name, but got {source!r}")
        self.name, self.file = os.fspath(source), file
        self.repository: hub.Repository | None = None
        self._downloaded: dict[str, Path] = {}
        repository = hub.PREFIX + self.name.removeprefix(hub.PREFIX)
        if isinstance(source, str) and hub.is_repository(repository) and not os.path.exists(source):
            self.repository = hub.Repository(repository)
        elif not os.path.isdir(source):
            raise InputError(
                f"{self.name} is neither a folder nor the owner/name of a repository on the hub"
            )

    def has(self, name: str) -> bool:
        return self.repository.has(name) if self.repository else Path(self.name, name).is_file()

    def ending_in(self, suffix: str) -> list[str]:
        if self.repository:
            return sorted(name for name in self.repository.files() if name.endswith(suffix))
        paths = Path(self.name).rglob(f"*{suffix}")
        return sorted(path.relative_to(self.name).as_posix() for path in paths)

    def source(self, name: str) -> str:
        """A file, as `compile` takes it."""
        return self.repository.source(name) if self.repository else posixpath.join(self.name, name)

    def find(self, name: str) -> str | None:
        """Where a file is: beside `file`, at the top, or in onnx/."""
        places = (posixpath.dirname(self.file or ""), "", "onnx")
        names = (posixpath.normpath(posixpath.join(place, name)) for place in places)
        return next(filter(self.has, names), None)

    def path(self, name: str) -> Path | None:
        """The file that `find` finds. It is downloaded if need be."""
        if (found := self.find(name)) is None:
            return None
        if self.repository is None:
            return Path(self.name, found)
        if found not in self._downloaded:
            self._downloaded[found] = self.repository.download(found)
        return self._downloaded[found]

    def text(self, name: str) -> str | None:
        try:
            return None if (path := self.path(name)) is None else path.read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise CompileError(f"cannot read {name} of {self.name}: {error}") from error

    def json(self, name: str, kind: type = dict) -> Any:
        """What a JSON file holds, which is empty if there is no such file."""
        text = self.text(name)
        try:
            value = kind() if text is None else json.loads(text)
        except ValueError as error:
            raise CompileError(f"cannot read {name} of {self.name}: {error}") from error
        if not isinstance(value, kind):
            raise CompileError(f"{name} of {self.name} must hold a {kind.__name__}")
        return value

    def settings(self, name: str) -> Settings:
        return Settings(self.json(name), f"{name} of {self.name}")
