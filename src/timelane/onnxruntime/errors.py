"""The errors that libraries catch by onnxruntime's names. Each is one of Timelane's too."""

from ..errors import CompileError, Error, InputError


class Fail(Error):
    """A run was ended by `RunOptions.terminate`."""


class InvalidArgument(InputError):
    """An input or an output has the wrong name, type or size."""


class NoSuchFile(CompileError):
    """The model's file cannot be read."""


class InvalidProtobuf(CompileError):
    """The file or the bytes are not an ONNX model."""
