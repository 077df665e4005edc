"""Chooses a model's ONNX file, or says how to export one."""

import json
import os
import posixpath
import shlex
import subprocess
import sys
from typing import Any

from .. import CompileError
from .files import ModelFiles
from .settings import Settings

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


def onnx_source(files: ModelFiles, task: str) -> str:
    """The ONNX file, as a source for `compile`. `task` is optimum's name for what it does."""
    wanted = USUAL_NAMES if files.file is None else [posixpath.normpath(files.file)]
    chosen = next(filter(files.has, wanted), None) or _only_model(files, task)
    config = posixpath.join(posixpath.dirname(chosen), "config.json")
    if files.has(config):
        _check_rope(files, config)
    return files.source(chosen)


def _only_model(files: ModelFiles, task: str) -> str:
    found = files.ending_in(".onnx")
    if files.file is not None:
        raise CompileError(f"{files.name} has no file {files.file}; its ONNX files are {found}")
    if not found:
        raise CompileError(f"{files.name} has no ONNX file. {export_advice(files, task)}")
    if len(found) > 1:
        raise CompileError(f"{files.name} has several ONNX files, so choose a file: {found}")
    return found[0]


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
        f"Export one in an environment of its own, and then load the folder {folder}:\n"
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
