"""Which external files a model may keep its weights in. This needs no onnx package."""

import os
from pathlib import Path, PurePath

from ...errors import CompileError


def locate(location: str, model_path: Path) -> Path:
    """Where an external file is, which must be in or below the model's folder.

    In the Hugging Face cache a model and its weights are both links into a store of blobs, so a
    link may also end in the store that the model itself really lies in.
    """
    relative = PurePath(location)
    folder = model_path.absolute().parent
    if location and "\0" not in location and not relative.anchor:
        real = Path(os.path.realpath(folder / relative))
        homes = [Path(os.path.realpath(folder)), Path(os.path.realpath(model_path)).parent]
        homes += _hub_stores(folder)
        if ".." not in relative.parts and any(map(real.is_relative_to, homes)):
            return folder / relative
    raise CompileError(
        f"{model_path} keeps weights in {location!r}, which is outside the model's folder"
    )


def _hub_stores(folder: Path) -> list[Path]:
    """The blobs of the repository that `folder` is in a snapshot of, and those that all share."""
    real = Path(os.path.realpath(folder))
    snapshots = (each for each in real.parents if each.name == "snapshots")
    repositories = [each.parent for each in snapshots if each.parent.name.startswith("models--")]
    return [home / "blobs" for each in repositories for home in (each, each.parent)]
