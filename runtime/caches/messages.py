"""Errors and warnings as plain data, to cross from the process that imports a model."""

import builtins
import traceback
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ... import errors


def describe_error(error: Exception, path: Path) -> dict[str, Any]:
    notes = list(getattr(error, "__notes__", ()))
    if isinstance(error, errors.Error):
        kind = next(each for each in type(error).__mro__ if each.__module__ == errors.__name__)
        return {"kind": kind.__name__, "message": str(error), "notes": notes}
    if isinstance(error, MemoryError):
        message = f"there is not enough memory to import {path}"
        return {"kind": "OutOfMemory", "message": message, "notes": notes}
    notes.append("".join(traceback.format_exception(error, limit=-10)))
    return {"kind": "CompileError", "message": f"cannot import {path}: {error!r}", "notes": notes}


def rebuild_error(description: dict[str, Any]) -> errors.Error:
    error: errors.Error = getattr(errors, description["kind"])(description["message"])
    for note in description["notes"]:
        error.add_note(note)
    return error


def describe_warnings(caught: Iterable[warnings.WarningMessage]) -> list[tuple[str, str]]:
    """A category that is not built in becomes the nearest one that is."""

    def category(kind: type[Warning]) -> str:
        return next(each for each in kind.__mro__ if each.__module__ == "builtins").__name__

    return [(category(each.category), str(each.message)) for each in caught]


def repeat_warnings(descriptions: Iterable[tuple[str, str]]) -> None:
    for category, message in descriptions:
        warnings.warn(message, getattr(builtins, category), stacklevel=2)
