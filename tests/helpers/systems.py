"""What differs between the systems that the tests run on."""

import asyncio
import sys
import sysconfig
from pathlib import Path

WINDOWS = sys.platform == "win32"
FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
COMMAND = Path(sysconfig.get_path("scripts"), "timelane")

NEW_LOOPS, RUNS = {"asyncio": asyncio.new_event_loop}, {"asyncio": asyncio.run}
"""For asyncio's own loop, which on Windows is the Proactor, and for uvloop where that exists."""
if not WINDOWS:
    import uvloop

    NEW_LOOPS["uvloop"], RUNS["uvloop"] = uvloop.new_event_loop, uvloop.run
