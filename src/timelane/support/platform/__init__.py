"""Every call to the operating system that is not the same on Linux, macOS and Windows.

Generated code makes its own, which `kernels/codegen/system.py` writes.
"""

from .limits import default_lanes, default_memory_limit

__all__ = ["default_lanes", "default_memory_limit"]
