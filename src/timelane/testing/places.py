"""Tells the user's code from libraries, and says where a task is waiting, and for what."""

import functools
import linecache
import sys
from collections.abc import Sequence
from types import FrameType

from ..queues.timeline.sites import Site, describe_site

_LOOPS = {"asyncio", "anyio", "trio", "uvloop"}
_OURS = {"timelane", "pytest_timelane"}
_IO_MODULES = (
    "asyncio.streams",
    "asyncio.subprocess",
    "asyncio.selector_events",
    "asyncio.proactor_events",
    "trio._core._io_",
)


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_users(frame: FrameType) -> bool:
    return _is_users(module_of(frame), frame.f_code.co_filename)


@functools.cache
def _is_users(module: str, file: str) -> bool:
    package = module.partition(".")[0]
    is_known = package in _LOOPS or package in _OURS or package in sys.stdlib_module_names
    return not is_known and "site-packages" not in file and "dist-packages" not in file


def is_loops(frame: FrameType) -> bool:
    """Whether it belongs to an event loop's library, or to the simulator that stands in for one."""
    module = module_of(frame)
    return module.partition(".")[0] in _LOOPS or module.startswith(__package__)


def is_standard(frame: FrameType) -> bool:
    return module_of(frame).partition(".")[0] in sys.stdlib_module_names


def is_anyios(frame: FrameType) -> bool:
    return module_of(frame).startswith("anyio.")


def does_io(stack: Sequence[FrameType]) -> bool:
    """Whether a task with this stack waits for a socket, a pipe or a process."""
    return any(module_of(frame).startswith(_IO_MODULES) for frame in stack[-3:])


def _users_depth(stack: Sequence[FrameType]) -> int:
    """Of the user's innermost frame, or else of the outermost that is no loop's."""
    for depth in range(len(stack) - 1, -1, -1):
        if is_users(stack[depth]):
            return depth
    return next((depth for depth, frame in enumerate(stack) if not is_loops(frame)), len(stack) - 1)


def site_of(stack: Sequence[FrameType]) -> Site:
    if not stack:
        return None
    frame = stack[_users_depth(stack)]
    return frame.f_code, frame.f_lasti


def source_of(site: Site) -> str:
    file, _, line = describe_site(site).rpartition(":")
    return linecache.getline(file, int(line)).strip() if line.isdigit() else ""


def awaited_function(stack: Sequence[FrameType]) -> str | None:
    """The library's function that the user's code is waiting in, such as "asyncio.Lock.acquire"."""
    for frame in stack[_users_depth(stack) + 1 :]:
        name = frame.f_code.co_qualname
        if not name.startswith(("_", "AsyncContextManagerMixin")):
            return f"{module_of(frame).partition('.')[0]}.{name}"
    return None
