"""The errors that Timelane raises."""


class Error(Exception):
    """The base of every Timelane error."""


class InputError(Error, ValueError):
    """An argument has the wrong name, type, size or value. An index out of range counts."""


class CompileError(Error):
    """A function or model cannot be turned into a module."""


class ExecutionError(Error):
    """Something that was waited on failed. The root error is the `__cause__`."""


class Cancelled(Error):
    """The work was cancelled before it finished."""


class OutOfMemory(Error, MemoryError):
    """A request can never be met within the device's memory limit."""


class Overloaded(Error):
    """The device has no room for another submission now. Try again later."""


class DeviceClosed(Error):
    """The device or module takes no more work."""


class LoopError(Error, RuntimeError):
    """A call needs an event loop where there is none, or would block the one it needs."""
