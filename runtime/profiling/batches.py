"""Which lock-step group a submission of native commands ran in."""

from ...kernels.codegen.launch_args import LaunchArgs
from ...queues.ops.execution import Execute

_STARTED, _GROUP_SIZE, _PROGRESS = (
    int(LaunchArgs.STARTED),
    int(LaunchArgs.GROUP_SIZE),
    int(LaunchArgs.PROGRESS),
)


def batch_of(operation: Execute) -> tuple[int, int] | None:
    """When the group was formed (0 if on the caller's thread) and its size, if there was one."""
    frame = getattr(operation.executor, "frame", None)
    if frame is None or frame[_PROGRESS] < 0:
        return None
    return frame[_STARTED], frame[_GROUP_SIZE] or 1
