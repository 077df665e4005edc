"""Reads an ONNX file into a checked `ModelProto`, and its tensors into arrays."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from ...errors import CompileError
from ...scheduler.ir import Array


def read_model(path: Path) -> onnx.ModelProto:
    try:
        with path.open("rb") as file:
            if file.read(64).startswith(b"version https://git-lfs"):
                raise CompileError(f"{path} is a Git LFS pointer, not a model: run `git lfs pull`")
        model = onnx.load(path, format="protobuf")
    except OSError as error:
        raise CompileError(f"cannot read {path}: {error.strerror or error}") from error
    except (DecodeError, ValueError, onnx.checker.ValidationError) as error:
        raise CompileError(f"{path} is not a whole ONNX model: {error}") from None
    if not model.HasField("graph"):
        raise CompileError(f"{path} is not an ONNX model: it holds no graph")
    return model


def read_tensor(tensor: onnx.TensorProto) -> Array:
    try:
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError, OSError, onnx.checker.ValidationError) as error:
        raise CompileError(f"the tensor {tensor.name!r} is damaged: {error}") from None
