"""Runs one of pytest's test items many times, each time with fresh function-scoped fixtures."""

import contextlib
import inspect
from typing import Any

import pytest
from _pytest.runner import runtestprotocol


def run_again(item: pytest.Function) -> list[pytest.TestReport]:
    """Set it up, call it and tear it down, and log nothing. Fixtures of wider scopes stay."""
    item._report_sections.clear()
    vars(item).pop("_excinfo", None)  # Errors of a unittest case, beyond one for each report.
    method = vars(item).get("_obj")
    if inspect.ismethod(method) and method.__func__ is getattr(item.cls, item.originalname, None):
        del item._obj, item._instance  # So the method gets a new `self`.
    parent: Any = item.parent
    try:
        return runtestprotocol(item, log=False, nextitem=parent)
    finally:  # After Ctrl-C, pytest would leave this to the end of the session.
        item.session._setupstate.teardown_exact(parent)


def captured_output(item: pytest.Item) -> list[tuple[str, str, str]]:
    """The list itself, from which the next report takes its sections."""
    return item._report_sections


def tear_down_wider_scopes(item: pytest.Item, next_item: pytest.Item | None) -> None:
    """Finish the fixtures that `next_item` does not share."""
    capture: Any = item.config.pluginmanager.get_plugin("capturemanager")
    with capture.item_capture("teardown", item) if capture else contextlib.nullcontext():
        item.session._setupstate.teardown_exact(next_item)
