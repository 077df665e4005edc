"""Fetches files from the Hugging Face hub, into its client's own cache."""

import posixpath
import re
from pathlib import Path
from types import ModuleType

from ..errors import CompileError, InputError
from ..progress import report

PREFIX = "hf:"
_REPOSITORY = re.compile(r"hf:(\w[^/@]*/[^/@]+)(?:@([^/]+))?")
_FILE = re.compile(rf"{_REPOSITORY.pattern}/(.+)")


def is_repository(name: str) -> bool:
    """Whether `name` is "hf:owner/name" or "hf:owner/name@revision"."""
    return _REPOSITORY.fullmatch(name) is not None


def download(name: str) -> Path:
    """`name` is "hf:owner/name/file", or "hf:owner/name@revision/file"."""
    if (match := _FILE.fullmatch(name)) is None:
        raise InputError(f"a file on the hub is named hf:owner/name/file, but got {name!r}")
    client = _client()
    report("downloading the model")
    try:
        return Path(client.hf_hub_download(match[1], match[3], revision=match[2]))
    except Exception as error:  # The client lets the errors of its HTTP library through.
        raise _failure(name, error) from error


def list_files(name: str) -> list[str]:
    """The files of a repository. If the hub cannot be reached, those that are in the cache."""
    if (match := _REPOSITORY.fullmatch(name)) is None:
        raise InputError(f"a repository on the hub is named hf:owner/name, but got {name!r}")
    client, (repository, revision) = _client(), match.groups()
    try:
        return list(client.list_repo_files(repository, revision=revision))
    except Exception as error:
        try:
            cached = client.snapshot_download(
                repository, revision=revision, local_files_only=True, allow_patterns=[]
            )
        except (OSError, ValueError):
            raise _failure(name, error) from error
    return [path.relative_to(cached).as_posix() for path in Path(cached).rglob("*")]


def base_model(name: str) -> str | None:
    """The one repository that the model card of `name` says it was made from."""
    path = download(f"{name}/README.md")
    try:
        card = _client().metadata_load(path) or {}
    except Exception as error:  # The client lets the errors of its YAML library through.
        raise CompileError(f"cannot read the model card of {name}: {error}") from error
    match card.get("base_model"):
        case str(base) | [str(base)]:
            return PREFIX + base
    return None


def download_weights(name: str, path: Path) -> bool:
    """Fetch the external weights that the model `name`, now at `path`, lacks. False if none."""
    from ..frontends.onnx_import.reading import missing_files

    missing = missing_files(path)
    for location in missing:
        download(posixpath.normpath(f"{name.rpartition('/')[0]}/{location}"))
    return bool(missing)


def _client() -> ModuleType:
    try:
        import huggingface_hub
    except ImportError:
        raise InputError("hf: models need the hub's client: pip install 'timelane[hub]'") from None
    return huggingface_hub


def _failure(name: str, error: Exception) -> CompileError:
    lines = [line for line in str(error).splitlines() if line.strip()]
    return CompileError(f"cannot download {name}: {' '.join(lines[:2])}")
