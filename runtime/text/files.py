"""The files of a text model, in a folder or in a repository on the hub."""

import json
import os
import posixpath
import re
import shlex
from pathlib import Path
from typing import Any

from ...errors import CompileError, InputError
from .. import hub

Source = str | os.PathLike[str]

USUAL_NAMES = (
    "model.onnx",
    "onnx/model.onnx",
    "decoder_model_merged.onnx",
    "onnx/decoder_model_merged.onnx",
)
"""Where exporters put the full-precision model."""
_POOLING_FILES = re.compile(
    r"(modules|sentence_bert_config|config_sentence_transformers)\.json"
    r"|\d+_\w+/(config\.json|model\.safetensors)"
)
"""Those of sentence-transformers, which an export does not copy."""


class ModelFiles:
    """`source` is a folder, or else "[hf:]owner/name[@revision]". `file` chooses its ONNX file."""

    def __init__(self, source: Source, file: str | None = None) -> None:
        if not isinstance(source, str | os.PathLike):
            raise InputError(f"a text model is a folder or a repository's name, but got {source!r}")
        self.name, self._file = os.fspath(source), file
        self._repository: str | None = None
        self._on_hub: set[str] = set()
        repository = hub.PREFIX + self.name.removeprefix(hub.PREFIX)
        if isinstance(source, str) and hub.is_repository(repository) and not os.path.exists(source):
            self._repository, self._on_hub = repository, set(hub.list_files(repository))
        elif not os.path.isdir(source):
            raise InputError(
                f"{self.name} is neither a folder nor the owner/name of a repository on the hub"
            )

    def _has(self, name: str) -> bool:
        return name in self._on_hub if self._repository else Path(self.name, name).is_file()

    def model(self, task: str) -> str:
        """The ONNX file, as a source for `compile`. `task` is optimum's name for what it does."""
        wanted = USUAL_NAMES if self._file is None else [posixpath.normpath(self._file)]
        chosen = next(filter(self._has, wanted), None) or self._only_model(task)
        return posixpath.join(self._repository or self.name, chosen)

    def _only_model(self, task: str) -> str:
        local = (path.relative_to(self.name).as_posix() for path in Path(self.name).rglob("*.onnx"))
        found = sorted(
            n for n in (self._on_hub if self._repository else local) if n.endswith(".onnx")
        )
        if self._file is not None:
            raise CompileError(f"{self.name} has no file {self._file}; its ONNX files are {found}")
        if not found:
            raise CompileError(f"{self.name} has no ONNX file. {self._export_advice(task)}")
        if len(found) > 1:
            raise CompileError(f"{self.name} has several ONNX files, so choose a file: {found}")
        return found[0]

    def _export_advice(self, task: str) -> str:
        install = "pip install 'optimum-onnx[onnxruntime]'"
        export = ["optimum-cli", "export", "onnx", "--library", "transformers", "--task", task]
        if self._repository is None:
            export += ["--model", self.name, os.path.join(self.name, "onnx")]
            return f"Export one with: {install} && {shlex.join(export)}"
        repository = self._repository.removeprefix(hub.PREFIX).partition("@")[0]
        folder = f"{posixpath.basename(repository)}-onnx"
        commands = [install, shlex.join([*export, "--model", repository, folder])]
        if left_out := sorted(filter(_POOLING_FILES.fullmatch, self._on_hub)):
            commands += [
                shlex.join(["hf", "download", repository, *left_out, "--local-dir", folder])
            ]
        return f"Export one, and load the folder {folder}: {' && '.join(commands)}"

    def path(self, name: str) -> Path | None:
        """A file beside `file`, at the top, or in onnx/. It is downloaded if need be."""
        for place in (posixpath.dirname(self._file or ""), "", "onnx"):
            if self._has(whole := posixpath.normpath(posixpath.join(place, name))):
                if self._repository is None:
                    return Path(self.name, whole)
                return hub.download(f"{self._repository}/{whole}")
        return None

    def text(self, name: str) -> str | None:
        try:
            return None if (path := self.path(name)) is None else path.read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise CompileError(f"cannot read {name} of {self.name}: {error}") from error

    def settings(self, name: str, kind: type = dict) -> Any:
        """What a JSON file holds, which is empty if there is no such file."""
        try:
            value = kind() if (text := self.text(name)) is None else json.loads(text)
        except ValueError as error:
            raise CompileError(f"cannot read {name} of {self.name}: {error}") from error
        if not isinstance(value, kind):
            raise CompileError(f"{name} of {self.name} must hold a {kind.__name__}")
        return value

    def original(self) -> "ModelFiles | None":
        """The repository that this one was converted from, going by its model card."""
        if self._repository is None or not self._has("README.md"):
            return None
        base = hub.base_model(self._repository)
        return None if base is None or not hub.is_repository(base) else ModelFiles(base)
