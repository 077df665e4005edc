"""`tl.parameters`: the tensors of a checkpoint in the safetensors format."""

import json
import os
import posixpath
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

import ml_dtypes
import numpy as np

from ..errors import CompileError, InputError
from ..scheduler.ir.program import Array
from ..support import hub
from ..support.parameter_files import ParameterFile
from ..support.platform.files import open_regular
from .format.header import STORED_DTYPES, Header, damaged

_INDEX = ".index.json"
_USUAL_NAMES = ("model.safetensors", f"model.safetensors{_INDEX}")
_PICKLES = (".bin", ".ckpt", ".pkl", ".pt", ".pth")
_NO_PICKLES = "Pickled weights can run code, so they are never opened: convert them to safetensors"
_DTYPES = STORED_DTYPES | {"BF16": np.dtype(ml_dtypes.bfloat16)}


class Parameters(Mapping[str, Array]):
    """Read-only arrays by name, which are mapped from their files."""

    def __init__(self, source: str, arrays: Mapping[str, Array]) -> None:
        self._source, self._arrays = source, arrays

    def __getitem__(self, name: str) -> Array:
        if name not in self._arrays:
            raise KeyError(f"{self._source} has no tensor {name!r}")
        return self._arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        return f"<{len(self)} parameters of {self._source}>"

    def __reduce__(self) -> tuple[object, ...]:
        return parameters, (self._source,)


def parameters(source: str | os.PathLike[str]) -> Mapping[str, Array]:
    """The tensors of a checkpoint, as read-only arrays. Nothing is read until it is used.

    `source` is a safetensors file, the index of several, a folder that has either, or
    "hf:owner/name[@revision][/file]". A traced function that uses the arrays does not copy them,
    and its compiled form is cached for any checkpoint of the same shapes and dtypes.
    """
    if not isinstance(source, str | os.PathLike) or "\0" in (name := os.fsdecode(source)):
        raise InputError(f"expected a path or a name on the hub, but got {source!r}")
    try:
        if not (isinstance(source, str) and source.startswith(hub.PREFIX)):
            path = Path(name).absolute()
            if path.is_dir():
                path /= _choose(name, os.listdir(path))
            return Parameters(str(path), _read(path.name, path.parent.joinpath))
        if hub.is_repository(name):
            repository = hub.Repository(name)
            usual = next(filter(repository.has, _USUAL_NAMES), None)
            chosen = usual or _choose(name, repository.files())
            return Parameters(name, _read(chosen, repository.download))
        folder, _, chosen = name.rpartition("/")
        return Parameters(name, _read(chosen, lambda file: hub.download(f"{folder}/{file}")))
    except OSError as error:
        problem = error.strerror or error
        raise CompileError(f"cannot read {error.filename or name}: {problem}") from error


def _choose(folder: str, names: Collection[str]) -> str:
    if usual := [name for name in _USUAL_NAMES if name in names]:
        return usual[0]
    for ending in (f".safetensors{_INDEX}", ".safetensors"):
        found = sorted(name for name in names if name.endswith(ending) and "/" not in name)
        if found and ending == ".safetensors" and "-of-" in found[0]:
            raise CompileError(f"{folder} has the shard {found[0]}, but lacks {_USUAL_NAMES[1]}")
        if len(found) > 1:
            raise CompileError(f"{folder} has several checkpoints, so name one: {found}")
        if found:
            return found[0]
    has_pickles = any(name.endswith(_PICKLES) for name in names)
    raise CompileError(f"{folder} has no safetensors file" + f". {_NO_PICKLES}" * has_pickles)


def _read(name: str, fetch: Callable[[str], Path]) -> dict[str, Array]:
    """`fetch` gives the path of a file in the folder of `name`."""
    if not name.endswith(_INDEX):
        return _tensors(name, fetch)
    shard_of = _read_index(index := fetch(name))
    shards = {shard: _tensors(shard, fetch) for shard in sorted(set(shard_of.values()))}
    for tensor, shard in shard_of.items():
        if tensor not in shards[shard]:
            raise CompileError(f"{shard} lacks the tensor {tensor}, which {index} puts there")
    for shard, tensors in shards.items():
        if strays := [tensor for tensor in tensors if shard_of.get(tensor) != shard]:
            raise CompileError(f"{shard} has the tensor {strays[0]}, but {index} does not say so")
    return {tensor: shards[shard][tensor] for tensor, shard in shard_of.items()}


def _read_index(path: Path) -> dict[str, str]:
    with open_regular(path) as file:
        try:
            shard_of = dict(json.loads(file.read())["weight_map"])
        except (KeyError, TypeError, ValueError, RecursionError):
            raise damaged(str(path), "it is not a JSON object with a weight_map") from None
    for shard in shard_of.values():
        if not isinstance(shard, str) or posixpath.basename(shard) != shard or "\\" in shard:
            raise damaged(str(path), f"{shard!r:.200} is not the name of a file beside it")
    return shard_of


def _tensors(name: str, fetch: Callable[[str], Path]) -> dict[str, Array]:
    if name.endswith(_PICKLES):
        raise CompileError(f"{name} is not a safetensors file. {_NO_PICKLES}")
    with open_regular(path := fetch(name)) as file:
        listed = Header(file, str(path), "a safetensors file").arrays(_DTYPES)
        mapping = ParameterFile.of(file, str(path))
    tensors = {
        tensor: np.ndarray(shape, dtype, mapping, start)
        for tensor, ((start, _), dtype, shape) in listed.items()
    }
    mapping.names = {array.ctypes.data: tensor for tensor, array in tensors.items() if array.size}
    return tensors
