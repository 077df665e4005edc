"""The options of sessions and runs, and which of them a session can accept."""

import contextlib
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NoReturn

from ..errors import CompileError

CPU = "CPUExecutionProvider"

_TUNING_KEYS = (
    *("ep.", "memory.", "mlas.", "optimization."),
    *("session.intra_op", "session.inter_op", "session.use_", "session.log_", "session.prepack"),
    *("session.disable_", "session.enable_", "session.qdq", "session.graph_optimization"),
    "session.allow_released_opsets_only",
    "session.dynamic_block_base",
    "session.execution_mode",
    "session.force_spinning_stop",
    "session.load_model_format",
    "session.set_denormal_as_zero",
    "session.strict_shape_type_inference",
    "session.x64quantprecision",
)
"""How the keys of config entries begin that only say how onnxruntime may go about its work."""
_UNAPPLIED_KEYS = (
    "ep.context_enable",
    "mlas.qnbit.force_fp32",
    "session.enable_profiling",
    "session.gqa_value_layout",
    "session.model_external_initializers_file_folder_path",
    "session.optimized_model_filepath",
)
"""These change an answer, or ask for a file."""


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True, eq=False)
class _Options:
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    config_entries: dict[str, str] = field(default_factory=dict)

    def _add_entry(self, key: str, value: str) -> None:
        self.config_entries[key] = value

    def _get_entry(self, key: str) -> str:
        if key not in self.config_entries:
            raise RuntimeError(f"these options have no config entry {key!r}")
        return self.config_entries[key]


@dataclass(slots=True, eq=False)
class SessionOptions(_Options):
    """Those that only tune onnxruntime have no effect. Threads are the lanes of the device."""

    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    intra_op_num_threads: int = 0
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._add_entry(key, value)

    def get_session_config_entry(self, key: str) -> str:
        return self._get_entry(key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """It has no effect: one module serves every size."""

    add_free_dimension_override_by_denotation = add_free_dimension_override_by_name

    def add_initializer(self, *arguments: object) -> NoReturn:
        raise CompileError("options cannot replace a model's weights: put them in its file")

    add_external_initializers = add_external_initializers_from_files_in_memory = add_initializer

    def register_custom_ops_library(self, path: str) -> NoReturn:
        raise CompileError("custom operators need the real onnxruntime: use it with `install()`")


@dataclass(slots=True, eq=False)
class RunOptions(_Options):
    terminate: bool = False
    """Set it, from any thread, to end the runs that have these options with `Fail`."""
    only_execute_path_to_fetches: bool = False

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._add_entry(key, value)

    def get_run_config_entry(self, key: str) -> str:
        return self._get_entry(key)


def check_options(options: Any) -> None:
    """Refuse what a session would not apply. `options` may be the real onnxruntime's."""
    if options.optimized_model_filepath:
        raise CompileError("`optimized_model_filepath` is not applied: use `session.module.save`")
    if options.enable_profiling:
        raise CompileError("`enable_profiling` is not applied: use `tl.trace`")
    unknown = [
        key for key in getattr(options, "config_entries", ()) if not key.startswith(_TUNING_KEYS)
    ]
    # The real ones cannot list their entries, and raise for one that they lack.
    for key in (*unknown, *_UNAPPLIED_KEYS):
        with contextlib.suppress(RuntimeError):
            if options.get_session_config_entry(key) != "0" or key in unknown:
                raise CompileError(f"the config entry {key!r} is not applied: leave it out")


def other_providers(providers: Any) -> list[str]:
    """Those of `providers` that would run nodes somewhere else than on the CPU."""
    names = [each if isinstance(each, str) else each[0] for each in providers or ()]
    # Every CPU build lists Azure's, which takes no standard node, and callers pass the whole list.
    idle = (CPU, "AzureExecutionProvider") if CPU in names else ()
    return [name for name in names if name not in idle]


def get_available_providers() -> list[str]:
    return [CPU]


get_all_providers = get_available_providers


def get_device() -> str:
    return "CPU"


def disable_telemetry_events() -> None:
    """Timelane sends none."""


enable_telemetry_events = disable_telemetry_events


def set_default_logger_severity(level: int) -> None:
    """It has no effect. Sessions write to Python's logger "timelane.onnxruntime"."""


set_default_logger_verbosity = set_default_logger_severity
