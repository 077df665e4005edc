"""Every call to the operating system that is not the same on Linux, macOS and Windows.

Generated code makes its own, which `kernels/codegen/system.py` writes.
"""

from .limits import default_memory_limit, usable_cpus
from .topology import default_lanes

__all__ = ["default_lanes", "default_memory_limit", "usable_cpus"]
