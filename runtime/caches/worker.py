"""The process that imports one ONNX file. Its arguments are that file and a folder to write to."""

import contextlib
import json
import os
import sys
import warnings
from pathlib import Path

from ...frontends.onnx_import.importer import import_model
from ...frontends.onnx_import.reading import read_model
from ...support.platform.files import replace
from ...support.platform.processes import end_with_parent
from ..format.container import write_container
from . import pickling
from .messages import describe_error, describe_warnings
from .onnx_imports import FAILURE, MODULE, REQUEST, file_digest, importer_digest


def main() -> None:
    path, folder = map(Path, sys.argv[1:3])
    end_with_parent()
    try:
        _convert(path, folder / MODULE, json.loads((folder / REQUEST).read_text()))
    except Exception as error:
        (folder / FAILURE).write_text(json.dumps(describe_error(error, path)))
    os._exit(0)  # Tidying up would only keep the parent waiting.


def _convert(path: Path, target: Path, outputs: list[str] | None) -> None:
    with warnings.catch_warnings(record=True) as caught:
        model, weights, files = read_model(path)
        program = import_model(model, outputs, weights)
    del model, weights
    home = path.absolute().parent
    notes = {
        "files": {file.relative_to(home).as_posix(): file_digest(file) for file in files},
        "importer": importer_digest(),
        "warnings": describe_warnings(caught),
    }
    arrays, temporary = pickling.dump(program), target.with_suffix(".part")
    # With no room here, the parent finds no result and tries somewhere else.
    with contextlib.suppress(OSError):
        write_container(temporary, arrays, notes)
        replace(temporary, target)
