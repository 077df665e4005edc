"""Where in the user's code something was submitted."""

import sys
from types import CodeType

Site = tuple[CodeType, int] | str | None
"""Code and an offset in it, as finding the line takes long; or else the name of a task."""


def caller_site() -> Site:
    """The place of whoever called the function that calls this."""
    try:
        frame = sys._getframe(2)
    except ValueError:
        return None
    return frame.f_code, frame.f_lasti


def describe_site(site: Site) -> str:
    if site is None:
        return "<an unknown place>"
    if isinstance(site, str):
        return f"the start of task {site!r}"
    code, offset = site
    lines = (line for start, stop, line in code.co_lines() if start <= offset < stop)
    return f"{code.co_filename}:{next(lines, None) or code.co_firstlineno}"
