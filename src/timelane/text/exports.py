"""Chooses a model's ONNX file or its checkpoint, or says how to export it."""

import json
import os
import posixpath
import shlex
import subprocess
import sys
from typing import Any

from .. import CompileError, InputError
from ..models.checkpoint import ENDINGS, find_checkpoint
from ..models.files import ModelFiles
from ..models.settings import Settings
from ..models.tasks import MODEL_TYPES

USUAL_NAMES = (
    "model.onnx",
    "onnx/model.onnx",
    "decoder_model_merged.onnx",
    "onnx/decoder_model_merged.onnx",
)
"""Where exporters put the full-precision model."""
ENVIRONMENT = "optimum-venv"
"""optimum needs old releases of several libraries, so it must not go into the user's own."""
_ADD_SETTINGS = (
    "import json, pathlib, sys; file = pathlib.Path(sys.argv[1]); "
    "config = json.loads(file.read_bytes()) | json.loads(sys.argv[2]); "
    "file.write_text(json.dumps(config, indent=2))"
)
_USUAL_THETAS_BY_LAYER = {
    "full_attention": "rope_theta",
    "sliding_attention": "rope_local_base_freq",
}
_THETAS_BY_LAYER = {
    "modernbert": {"full_attention": "global_rope_theta", "sliding_attention": "local_rope_theta"}
}


def choose_file(files: ModelFiles, task: str, wants_checkpoint: bool) -> str:
    """Unless asked, an ONNX file goes first. `task` is optimum's name for what the model does."""
    named = files.file and posixpath.normpath(files.file)
    if named and not files.has(named):
        found = [name for ending in (".onnx", *ENDINGS) for name in files.ending_in(ending)]
        raise CompileError(f"{files.name} has no file {files.file}, but has {found}")
    if named and wants_checkpoint and not named.endswith(ENDINGS):
        raise InputError(f"weights= quantises a safetensors file, but the file is {named}")
    exports: list[str] = []
    if not wants_checkpoint and not (named or "").endswith(ENDINGS):
        usual = named or next(filter(files.has, USUAL_NAMES), None)
        exports = [usual] if usual else files.ending_in(".onnx")
    if len(exports) == 1:
        if files.has(config := posixpath.join(posixpath.dirname(exports[0]), "config.json")):
            _check_rope(files, config)
        return exports[0]
    checkpoint, kind = find_checkpoint(files), files.settings("config.json").get("model_type", str)
    if checkpoint and kind in MODEL_TYPES:
        return checkpoint
    if exports:
        raise CompileError(f"{files.name} has several ONNX files, so choose a file: {exports}")
    problem = f"its model_type, {kind}, is not one of {[*MODEL_TYPES]}"
    if not checkpoint:
        problem = "it has no model.safetensors. Pickled weights are never opened"
    if wants_checkpoint or named:
        problem = f"{files.name} cannot be loaded from its checkpoint, as {problem}"
    else:
        problem = f"{files.name} has no ONNX file, and {problem}"
    raise CompileError(f"{problem}. {export_advice(files, task)}")


def export_advice(files: ModelFiles, task: str) -> str:
    """It ends with the commands, as one line for the shell."""
    is_windows = os.name == "nt"
    programs = os.path.join(ENVIRONMENT, "Scripts" if is_windows else "bin")
    commands = [
        [sys.executable, "-m", "venv", ENVIRONMENT],
        [os.path.join(programs, "pip"), "install", "optimum-onnx[onnxruntime]"],
    ]
    folder = files.name
    if (repository := files.repository) is not None:
        # All of it, since an export leaves out sentence-transformers' files.
        folder = posixpath.basename(repository.id)
        place = ["--revision", repository.commit, "--local-dir", folder]
        commands.append([os.path.join(programs, "hf"), "download", repository.id, *place])
    if lacking := _rope_for_transformers_4(files.settings("config.json")):
        config = os.path.join(folder, "config.json")
        commands.append([sys.executable, "-c", _ADD_SETTINGS, config, json.dumps(lacking)])
    export = ["export", "onnx", "--library", "transformers", "--task", task, "--model", folder]
    commands.append([os.path.join(programs, "optimum-cli"), *export, os.path.join(folder, "onnx")])
    join = subprocess.list2cmdline if is_windows else shlex.join
    return (
        f"Export it to ONNX in an environment of its own, and then load the folder {folder}:\n"
        + " && ".join(map(join, commands))
    )


def _rope_for_transformers_4(config: Settings) -> dict[str, Any]:
    """What `config` must gain for optimum, whose transformers 4 does not read `rope_parameters`.

    Without these it would export the model with the architecture's default angles, in silence.
    """
    rope = config.section("rope_parameters")
    if "full_attention" in rope:
        names = _THETAS_BY_LAYER.get(config.get("model_type", str, ""), _USUAL_THETAS_BY_LAYER)
        wanted = {name: rope.section(layer).take("rope_theta") for layer, name in names.items()}
        rope = rope.section("full_attention")
    else:
        wanted = {name: rope.take(name) for name in ("rope_theta", "partial_rotary_factor")}
    if (kind := rope.get("rope_type", str, "default")) != "default":
        scaling = {name: value for name, value in rope.values.items() if name not in wanted}
        if kind == "longrope":  # Phi-3 takes these three, and no more.
            scaling = {name: rope.take(name) for name in ("short_factor", "long_factor")}
            scaling["type"] = kind
        if "rope_scaling" not in config:
            wanted["rope_scaling"] = scaling
    return {name: value for name, value in wanted.items() if value not in (None, config.take(name))}


def _check_rope(files: ModelFiles, config: str) -> None:
    """`config` is the file that the exporter wrote, which has every value that it really used."""
    used = files.json(config)
    if not str(used.get("transformers_version")).startswith("4."):
        return
    lacking = _rope_for_transformers_4(files.settings(config))
    if ignored := [name for name in lacking if name in used]:
        raise CompileError(
            f"{files.name} was exported with another {ignored[0]} than its rope_parameters give, "
            f"because transformers 4 does not read those. Add {json.dumps(lacking)} to the "
            "checkpoint's config.json, and export it again"
        )
