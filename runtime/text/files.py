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
        on_hub = hub.PREFIX + self.name.removeprefix(hub.PREFIX)
        if os.path.isdir(self.name):
            self._names = {p.relative_to(self.name).as_posix() for p in Path(self.name).rglob("*")}
        elif isinstance(source, str) and hub.is_repository(on_hub) and not os.path.exists(source):
            self._repository, self._names = on_hub, set(hub.list_files(on_hub))
        else:
            raise InputError(
                f"{self.name} is neither a folder nor the owner/name of a repository on the hub"
            )

    def model(self, task: str) -> str:
        """The ONNX file, as a source for `compile`. `task` is optimum's name for what it does."""
        found = sorted(name for name in self._names if name.endswith(".onnx"))
        if self._file is not None and posixpath.normpath(self._file) not in self._names:
            raise CompileError(f"{self.name} has no file {self._file}; its ONNX files are {found}")
        chosen = self._file or next((name for name in USUAL_NAMES if name in found), None)
        if chosen is None and not found:
            raise CompileError(f"{self.name} has no ONNX file. {self._export_advice(task)}")
        if chosen is None and len(found) > 1:
            raise CompileError(f"{self.name} has several ONNX files, so choose a file: {found}")
        return f"{self._repository or self.name}/{posixpath.normpath(chosen or found[0])}"

    def _export_advice(self, task: str) -> str:
        install = "pip install 'optimum-onnx[onnxruntime]'"
        export = ["optimum-cli", "export", "onnx", "--library", "transformers", "--task", task]
        if self._repository is None:
            export += ["--model", self.name, os.path.join(self.name, "onnx")]
            return f"Export one with: {install} && {shlex.join(export)}"
        repository = self._repository.removeprefix(hub.PREFIX).partition("@")[0]
        folder = f"{posixpath.basename(repository)}-onnx"
        commands = [install, shlex.join([*export, "--model", repository, folder])]
        if left_out := sorted(filter(_POOLING_FILES.fullmatch, self._names)):
            commands += [
                shlex.join(["hf", "download", repository, *left_out, "--local-dir", folder])
            ]
        return f"Export one, and load the folder {folder}: {' && '.join(commands)}"

    def path(self, name: str) -> Path | None:
        """A file beside the chosen ONNX file, or else at the top. It is downloaded if need be."""
        for place in (posixpath.dirname(self._file or ""), "", "onnx"):
            if (whole := posixpath.normpath(posixpath.join(place, name))) in self._names:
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
        if self._repository is None or "README.md" not in self._names:
            return None
        base = hub.base_model(self._repository)
        return None if base is None or not hub.is_repository(base) else ModelFiles(base)
