"""Fetches files from the Hugging Face hub, into its client's own cache."""

import posixpath
import re
from pathlib import Path

from ..errors import CompileError, InputError
from ..progress import report

PREFIX = "hf:"
_NAME = re.compile(r"hf:([^/@]+/[^/@]+)(?:@([^/]+))?/(.+)")


def download(name: str) -> Path:
    """`name` is "hf:owner/name/file", or "hf:owner/name@revision/file"."""
    if (match := _NAME.fullmatch(name)) is None:
        raise InputError(f"a file on the hub is named hf:owner/name/file, but got {name!r}")
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise InputError("hf: models need the hub's client: pip install 'timelane[hub]'") from None
    report("downloading the model")
    try:
        return Path(hf_hub_download(match[1], match[3], revision=match[2]))
    except Exception as error:  # The client lets the errors of its HTTP library through.
        lines = (line for line in str(error).splitlines() if line.strip())
        raise CompileError(f"cannot download {name}: {' '.join(list(lines)[:2])}") from error


def download_weights(name: str, path: Path) -> bool:
    """Fetch the external weights that the model `name`, now at `path`, lacks. False if none."""
    from ..frontends.onnx_import.reading import missing_files

    missing = missing_files(path)
    for location in missing:
        download(posixpath.normpath(f"{name.rpartition('/')[0]}/{location}"))
    return bool(missing)
