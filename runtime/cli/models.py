"""Loads the model that the command line names."""

import re
from pathlib import Path

from ...errors import CompileError, InputError
from ..devices import Device
from ..loading import compile
from ..module import Module
from .display import working

_HUB = re.compile(r"hf:([^/@]+/[^/@]+)(?:@([^/]+))?/(.+)")


def load_model(model: str, device: Device, favour: str) -> Module:
    path = _download(model) if model.startswith("hf:") else Path(model)
    try:
        with working("loading the model"):
            return compile(path, device=device, favour=favour)
    except CompileError:
        # Only now is it worth parsing the model here, to see whether it needs further files.
        missing = _missing_weights(path) if model.startswith("hf:") else []
        if not missing:
            raise
    for name in missing:
        _download(f"{model.rpartition('/')[0]}/{name}")
    return load_model(str(path), device, favour)


def _download(model: str) -> Path:
    if (match := _HUB.fullmatch(model)) is None:
        raise InputError(f"a file on the hub is named hf:owner/name/file, but got {model!r}")
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise InputError("hf: models need the hub's client: pip install huggingface-hub") from None
    try:
        return Path(hf_hub_download(match[1], match[3], revision=match[2]))
    except Exception as error:  # The client lets the errors of its HTTP library through.
        lines = (line for line in str(error).splitlines() if line.strip())
        raise CompileError(f"cannot download {model}: {' '.join(list(lines)[:2])}") from error


def _missing_weights(path: Path) -> list[str]:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        tensors = onnx.load(path, "protobuf", load_external_data=False).graph.initializer
    except DecodeError:
        return []
    names = {e.value for tensor in tensors for e in tensor.external_data if e.key == "location"}
    inside = (name for name in names if not {"", ".."} & set(name.split("/")))
    return sorted(name for name in inside if not (path.parent / name).exists())
