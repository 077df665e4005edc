"""Turns each `requires_lock` mark in the source into a check."""

import functools
import importlib
import inspect
import pkgutil
import sys
import traceback
from importlib.util import find_spec

from timelane.queues.timeline.critical_section import holds_lock

PACKAGES = "queues", "runtime", "kernels.cpu.executor", "pipelines", "profiling", "testing"

violations = {}
"""From each function that was called without the lock, to the stack of one such call."""


def _checked(function):
    @functools.wraps(function)
    def checked(*args, **kwargs):
        if not holds_lock():  # Raising would only fail an operation, which a test may expect.
            violations[function.__qualname__] = "".join(traceback.format_stack(limit=8))
        return function(*args, **kwargs)

    return checked


def _is_marked(cls, name):
    """The nearest mark on the method decides, or else that on the class."""
    for base in cls.__mro__:
        if (mark := getattr(vars(base).get(name), "requires_lock", None)) is not None:
            return mark
    return getattr(cls, "requires_lock", False) and (name == "__call__" or name[:2] != "__")


def _modules():
    for package in (importlib.import_module(f"timelane.{name}") for name in PACKAGES):
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            # Other processes run workers, and trio is an extra.
            if not found.name.endswith(".worker") and (
                find_spec("trio") or "trio" not in found.name
            ):
                importlib.import_module(found.name)
    return [module for name, module in sys.modules.items() if name.startswith("timelane.")]


def install():
    """Call it before any device is made, as bound methods serve as keys."""
    checked = functools.cache(_checked)
    for module in _modules():
        for name, item in list(vars(module).items()):
            if inspect.isfunction(item) and getattr(item, "requires_lock", False):
                setattr(module, name, checked(item))
            elif inspect.isclass(item) and item.__module__ == module.__name__:
                for key, method in list(vars(item).items()):
                    if inspect.isfunction(method) and _is_marked(item, key):
                        setattr(item, key, checked(method))
