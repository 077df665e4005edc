"""Fetches files from the Hugging Face hub, into its client's own cache."""

import contextlib
import json
import re
from pathlib import Path
from types import ModuleType
from typing import Any

from ..errors import CompileError, InputError
from .progress import report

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


class Repository:
    """The files of "hf:owner/name[@revision]": on the hub, or in the cache if it cannot be reached.

    The cache holds only what was downloaded, so a file that it lacks may still exist. The
    repository's listing is therefore kept beside the downloads.
    """

    def __init__(self, name: str) -> None:
        if (match := _REPOSITORY.fullmatch(name)) is None:
            raise InputError(f"a repository on the hub is named hf:owner/name, but got {name!r}")
        self.name, self.id, self._revision = name, match[1], match[2]
        self._snapshot: Path | None = None
        """The folder in the cache, if the hub cannot be reached."""
        self._listing: frozenset[str] | None
        client = _client()
        report("listing the model's files")
        timeout = client.constants.HF_HUB_ETAG_TIMEOUT
        try:
            info = client.model_info(self.id, revision=self._revision, timeout=timeout)
        except Exception as error:  # The client lets the errors of its HTTP library through.
            try:
                cached = client.snapshot_download(
                    self.id, revision=self._revision, local_files_only=True, allow_patterns=[]
                )
            except (OSError, ValueError):
                raise _failure(name, error) from error
            self._snapshot, self._outage = Path(cached), _summary(error)
            self.commit: str = self._snapshot.name
            self._listing = self._cached_listing(self._snapshot)
        else:
            self.commit = info.sha
            self._listing = frozenset(each.rfilename for each in info.siblings or ())

    def files(self) -> frozenset[str]:
        if self._listing is None:
            raise self._not_cached("the list of its files")
        return self._listing

    def has(self, file: str) -> bool:
        if self._listing is not None:
            return file in self._listing
        # That gives a path, or a mark if the client has seen that there is no such file.
        found = _client().try_to_load_from_cache(self.id, file, revision=self.commit)
        if found is None:
            raise self._not_cached(f"{file}, nor a record that there is no such file")
        return isinstance(found, str)

    def source(self, file: str) -> str:
        """The name under which `download` finds `file`."""
        if self._snapshot is None:
            return f"{self.name}/{file}"
        if not (self._snapshot / file).is_file():
            raise self._not_cached(file)
        return f"{PREFIX}{self.id}@{self.commit}/{file}"  # For a commit, the client asks no server.

    def download(self, file: str) -> Path:
        path = download(self.source(file))
        snapshot = path.parents[file.count("/")]
        if self._snapshot is None and snapshot.name == self.commit:
            with contextlib.suppress(OSError):  # The cache may be read-only.
                kept = _listing_path(snapshot)
                kept.parent.mkdir(exist_ok=True)
                kept.write_text(json.dumps(sorted(self.files())))
        return path

    def card(self) -> dict[str, Any]:
        """The metadata at the top of the model card."""
        if not self.has("README.md"):
            return {}
        path = self.download("README.md")
        try:
            return dict(_client().metadata_load(path) or {})
        except Exception as error:  # The client lets the errors of its YAML library through.
            raise CompileError(f"cannot read the model card of {self.name}: {error}") from error

    def _cached_listing(self, snapshot: Path) -> frozenset[str] | None:
        with contextlib.suppress(OSError, ValueError):
            return frozenset(json.loads(_listing_path(snapshot).read_text()))
        # Newer clients keep a listing of their own when they download a whole repository.
        with contextlib.suppress(Exception):
            tree = _client().get_cached_repo_tree(self.id, revision=self.commit)
            return frozenset(each.path for each in tree)
        return None

    def _not_cached(self, what: str) -> CompileError:
        return CompileError(
            f"cannot load {self.name}: the hub cannot be reached, and its cache does not have "
            f"{what}. Load the model once with a connection or, if {self._snapshot} holds all of "
            f"it, load that folder. The client said: {self._outage}"
        )


def _listing_path(snapshot: Path) -> Path:
    """It is in the repository's part of the cache, so it is copied and deleted with that."""
    return snapshot.parents[1] / ".timelane" / f"{snapshot.name}.json"


def _client() -> ModuleType:
    try:
        import huggingface_hub.constants  # The package does not load this part on demand.
    except ImportError:
        raise InputError("hf: models need the hub's client: pip install 'timelane[hub]'") from None
    return huggingface_hub


def _summary(error: Exception) -> str:
    lines = [line for line in str(error).splitlines() if line.strip()]
    return " ".join(lines[:2])


def _failure(name: str, error: Exception) -> CompileError:
    return CompileError(f"cannot download {name}: {_summary(error)}")
