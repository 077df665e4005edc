"""Reads an ONNX file into a checked `ModelProto`, and its tensors into arrays."""

import contextlib
import itertools
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from io import BufferedReader
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx import numpy_helper

from ...errors import CompileError
from ...scheduler.ir.program import MAX_RANK, Array
from ...support import protobuf
from ...support.platform.files import open_regular
from ...support.protobuf import Span
from .locations import locate

MAX_FILE_BYTES = 2**31 - 1
"""Protobuf's own limit. Larger models keep their weights in external files."""
MAX_ELEMENTS = 2**40
_LFS_POINTER = b"version https://git-lfs"
_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER
_INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER
_DATA_TYPE = onnx.TensorProto.DATA_TYPE_FIELD_NUMBER
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER
_PLAIN_TYPES = set(range(onnx.TensorProto.FLOAT, onnx.TensorProto.BFLOAT16 + 1)) - {
    onnx.TensorProto.STRING
}
"""Their data lies in a file as it does in an array."""


class ModelFile(NamedTuple):
    model: onnx.ModelProto
    weights: dict[str, Array]
    """The data of those of its graph's initializers that are left without any."""
    externals: list[Path]
    """The other files that it was read from."""


def read_model(path: Path) -> ModelFile:
    """Plain weights go straight into arrays. By way of protobuf, each would be copied thrice."""
    with _opened(path) as file:
        model, spans = _parse_around_weights(file, path)
        initializers = model.graph.initializer
        data = {number: _read(file, *span) for number, span in spans.items()}
    externals: dict[Path, None] = {}

    def external_data(tensor: onnx.TensorProto) -> Array:
        location, start, end = _detach_external(tensor, path)
        externals[location] = None
        with _opened(location) as file:
            return _read(file, start, end)

    for number, tensor in enumerate(initializers):
        if tensor.data_location == onnx.TensorProto.EXTERNAL and tensor.data_type in _PLAIN_TYPES:
            data[number] = external_data(tensor)
    for tensor in _external_tensors(model):
        tensor.raw_data = external_data(tensor).tobytes()
    latest = {tensor.name: number for number, tensor in enumerate(initializers)}
    typed = {name: _typed(initializers[n], data[n]) for name, n in latest.items() if n in data}
    weights = {name: array for name, array in typed.items() if array is not None}
    return ModelFile(model, weights, list(externals))


def _parse_around_weights(
    file: BufferedReader, path: Path
) -> tuple[onnx.ModelProto, dict[int, Span]]:
    """The model less the data of some initializers, and by their numbers, where that lies."""
    if os.fstat(file.fileno()).st_size > MAX_FILE_BYTES:
        raise CompileError(f"{path} is not an ONNX model, which has at most {MAX_FILE_BYTES} bytes")
    spans: dict[int, Span] = {}
    numbers = itertools.count()

    def outline(tensor: protobuf.Message) -> bytes:
        number, is_plain = next(numbers), tensor.number(_DATA_TYPE) in _PLAIN_TYPES
        if not (is_plain and tensor.has(_RAW_DATA)):
            return tensor.without()
        spans[number] = tensor.span(_RAW_DATA)
        return tensor.without(_RAW_DATA)

    try:
        model = protobuf.Message(file)
        parts = [model.without(_GRAPH)]
        for graph in model.messages(_GRAPH):
            tensors = (
                protobuf.encode(_INITIALIZER, outline(t)) for t in graph.messages(_INITIALIZER)
            )
            parts.append(protobuf.encode(_GRAPH, b"".join([graph.without(_INITIALIZER), *tensors])))
    except ValueError as error:
        raise _not_a_model(path, error) from None
    return _parse(b"".join(parts), str(path)), spans


def _typed(tensor: onnx.TensorProto, data: Array) -> Array | None:
    """Data that does not fit goes back into the tensor, which is refused only if it is used."""
    dtype, shape = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type), tensor.dims
    if (
        is_absurd(shape)
        or math.prod(shape) * dtype.itemsize != len(data)
        or tensor.HasField("segment")
    ):
        tensor.raw_data = data.tobytes()
        return None
    return data.view(dtype).reshape(shape)


def missing_files(path: Path) -> list[str]:
    """The external files that the model at `path` names, and that are not below its folder."""
    try:
        with _opened(path) as file:
            model, _ = _parse_around_weights(file, path)
    except CompileError:
        return []
    entries = (entry for tensor in _external_tensors(model) for entry in tensor.external_data)
    names = {str(entry.value) for entry in entries if entry.key == "location"}
    inside = (name for name in names if not {"", ".."} & set(name.split("/")))
    return sorted(name for name in inside if not os.path.exists(path.parent / name))


def parse_model(data: bytes, name: str) -> onnx.ModelProto:
    """A model that must hold all its weights itself."""
    model = _parse(data, name)
    for tensor in _external_tensors(model):
        raise CompileError(f"{name} keeps {tensor.name!r} in an external file: pass its path")
    return model


def _parse(data: bytes, name: str) -> onnx.ModelProto:
    try:
        model: onnx.ModelProto = onnx.ModelProto.FromString(data)
    except (DecodeError, ValueError, RecursionError) as error:
        raise _not_a_model(name, error) from None
    if not model.HasField("graph"):
        raise CompileError(f"{name} is not an ONNX model: it holds no graph")
    return model


def _not_a_model(name: object, error: Exception) -> CompileError:
    return CompileError(f"{name} is truncated, or is not an ONNX model: {error}")


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[BufferedReader]:
    try:
        with open_regular(path) as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise CompileError(f"{path} is a Git LFS pointer, not the data: run `git lfs pull`")
            yield file
    except (OSError, ValueError) as error:
        raise CompileError(
            f"cannot read {path}: {getattr(error, 'strerror', None) or error}"
        ) from error


def _read(file: BufferedReader, start: int, end: int) -> Array:
    if end <= (size := os.fstat(file.fileno()).st_size):
        data = np.empty(end - start, np.uint8)
        size = file.seek(start) + file.readinto(data.data)
    if size < end:
        raise CompileError(
            f"{file.name} is truncated: it has {size} bytes, and the model needs {end}"
        )
    data.flags.writeable = False
    return data


def _detach_external(tensor: onnx.TensorProto, model_path: Path) -> tuple[Path, int, int]:
    """The file that has its data, and where that starts and ends. The tensor no longer says so."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    path = locate(str(entries.get("location", "")), model_path)
    count = _checked_size(tensor)
    try:
        offset = int(entries.get("offset", 0))
        length = int(entries["length"]) if "length" in entries else None
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        packed = re.match(r"[a-z]+([246])(_|$)", dtype.name)
        needed = -(-count * (int(packed[1]) if packed else 8 * dtype.itemsize) // 8)
    except (ValueError, KeyError) as error:
        raise CompileError(f"the tensor {tensor.name!r} is damaged: {error}") from None
    if offset < 0 or not 0 <= (length or 0) <= needed:
        raise CompileError(f"the tensor {tensor.name!r} has an impossible place in {path}")
    tensor.data_location = onnx.TensorProto.DEFAULT
    del tensor.external_data[:]
    return path, offset, offset + (needed if length is None else length)


def nested_nodes(outer: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The nodes of `outer`, and of every graph within them."""
    nodes = list(outer)
    while nodes:
        node = nodes.pop()
        yield node
        nodes += [inner for graph in subgraphs(node) for inner in graph.node]


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    found = []
    for attribute in node.attribute:
        if attribute.HasField("g"):
            found.append(attribute.g)
        found += attribute.graphs[:]
    return found


def _external_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    nodes = [node for each in (model.graph, *model.functions) for node in nested_nodes(each.node)]
    graphs = [model.graph, *(graph for node in nodes for graph in subgraphs(node))]
    attributes = [attribute for node in nodes for attribute in node.attribute]
    attributes += [attribute for each in model.functions for attribute in each.attribute_proto]
    sparse = [tensor for graph in graphs for tensor in graph.sparse_initializer]
    sparse += [
        tensor for each in attributes for tensor in (each.sparse_tensor, *each.sparse_tensors)
    ]
    tensors = [tensor for graph in graphs for tensor in graph.initializer]
    tensors += [tensor for each in attributes for tensor in (each.t, *each.tensors)]
    tensors += [tensor for each in sparse for tensor in (each.values, each.indices)]
    return (tensor for tensor in tensors if tensor.data_location == onnx.TensorProto.EXTERNAL)


def check_text(message: Any) -> None:
    """Refuse names that are not UTF-8, which protobuf hands over as bytes."""
    if isinstance(message, onnx.TensorProto):  # Listing its fields would copy its data.
        names = "name", "external_data", "metadata_props"
        fields = [(name, getattr(message, name, ())) for name in names]
    else:
        listed = message.ListFields()
        fields = [
            (f.name, value) for f, value in listed if f.type in (f.TYPE_STRING, f.TYPE_MESSAGE)
        ]
    for name, value in fields:
        for item in [value] if isinstance(value, Message | str | bytes) else value:
            if isinstance(item, Message):
                check_text(item)
            elif isinstance(item, bytes) and name != "doc_string":
                raise CompileError(f"the model is damaged: {item[:80]!r} is not valid text")


def is_absurd(shape: Sequence[int]) -> bool:
    if len(shape) > MAX_RANK or min(shape, default=0) < 0:
        return True
    return math.prod(max(size, 1) for size in shape) > MAX_ELEMENTS


def _checked_size(tensor: onnx.TensorProto) -> int:
    shape = list(tensor.dims[: MAX_RANK + 1])
    if is_absurd(shape):
        raise CompileError(f"the tensor {tensor.name!r} declares an impossible shape, {shape}")
    return math.prod(shape)


def read_tensor(tensor: onnx.TensorProto) -> Array:
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise CompileError(
            f"the tensor {tensor.name!r} is in an external file: pass the model's path, or load "
            "the model with its external data"
        )
    count = _checked_size(tensor)
    try:
        # Packed types are padded to the declared size, so that must not be taken on trust.
        if tensor.data_type > onnx.TensorProto.BFLOAT16 and count > 8 * tensor.ByteSize():
            raise ValueError(f"it is too short for {count} elements")
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError, OverflowError, onnx.checker.ValidationError) as error:
        raise CompileError(f"the tensor {tensor.name!r} is damaged: {error}") from None


def read_sparse_tensor(tensor: onnx.SparseTensorProto) -> Array:
    values, indices = read_tensor(tensor.values), read_tensor(tensor.indices)
    outline = onnx.TensorProto(name=tensor.values.name, dims=tensor.dims)
    if _checked_size(outline) * values.itemsize > MAX_FILE_BYTES:
        raise CompileError(f"the sparse tensor {outline.name!r} is too large to be made dense")
    dense = np.zeros(tuple(tensor.dims), values.dtype)
    try:
        if indices.ndim == 1:
            dense.reshape(-1)[indices] = values
        else:
            dense[tuple(indices.T)] = values
    except (ValueError, IndexError, TypeError) as error:
        raise CompileError(f"the tensor {outline.name!r} is damaged: {error}") from None
    return dense
