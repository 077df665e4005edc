"""Replaces an attribute of another project's object for a while."""

from contextlib import ExitStack
from typing import Any


def replace(undo: ExitStack, target: object, name: str, value: object) -> Any:
    """Set an attribute until `undo` closes, and give what it was."""
    before = getattr(target, name)
    own = getattr(target, "__dict__", {name: before})
    if name in own:
        undo.callback(setattr, target, name, own[name])
    else:  # It comes from the class.
        undo.callback(delattr, target, name)
    setattr(target, name, value)
    return before
