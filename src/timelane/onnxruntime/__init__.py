"""onnxruntime's Python interface, on Timelane. `install` puts it under libraries that use that."""

from .binding import IOBinding, OrtValue
from .errors import Fail, InvalidArgument, InvalidProtobuf, NoSuchFile
from .installing import Installation, install, uninstall
from .options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    disable_telemetry_events,
    enable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_device,
    set_default_logger_severity,
    set_default_logger_verbosity,
)
from .outline import ModelMetadata, NodeArg
from .session import InferenceSession

__version__ = "1.32.0"
"""The release of onnxruntime whose interface this follows. Libraries test for it."""

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "Fail",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "Installation",
    "InvalidArgument",
    "InvalidProtobuf",
    "ModelMetadata",
    "NoSuchFile",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "install",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "uninstall",
]
