"""Which lock-step group a submission of native commands ran in."""

from ...kernels.frames import Frame
from ...queues.execution import Execute

_STARTED, _COMPANY, _PROGRESS = int(Frame.STARTED), int(Frame.COMPANY), int(Frame.PROGRESS)


def batch_of(operation: Execute) -> tuple[int, int] | None:
    """When the group was formed (0 if on the caller's thread) and its size, if there was one."""
    frame = getattr(operation.executor, "frame", None)
    if frame is None or frame[_PROGRESS] < 0:
        return None
    return frame[_STARTED], frame[_COMPANY] or 1
