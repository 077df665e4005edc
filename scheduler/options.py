"""What a caller and a backend may choose about scheduling. It imports none of the passes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from .ir.program import LEVEL_ORDER, Op, Precision, Program

LEVELS = LEVEL_ORDER[1:]
"""The levels that passes lead to."""
FAVOURS = ("concurrency", "memory")


@dataclass(frozen=True)
class Options:
    favour: str = "concurrency"
    blocking: bool = False
    """Whether the device's queue can only block."""
    disabled: frozenset[str] = frozenset()
    """Optimising passes to leave out, which must not change any result."""
    verify_each: bool = False
    precision: Precision | None = None
    """If given, it replaces the source program's own."""


class Pass(NamedTuple):
    name: str
    level: str
    run: Callable[[Program], None]
    optimises: bool = False
    plain: Callable[[Program], None] | None = None
    """What must still be done when an optimising pass is left out."""


class OwnPasses(NamedTuple):
    """A backend's own passes, by their place among the others."""

    rewrite: tuple[Pass, ...]
    """Replace tensor operations by others. Constants are folded, and sizes not yet guarded."""
    prepare: tuple[Pass, ...]
    """Put operations into the forms that the backend's kernels take, just before fusion."""
    tile: tuple[Pass, ...]
    """Cut executables into workgroups. The first gives each its `workgroups` and its `work`."""
    stored_axis: Callable[[Op], int | None]
    """For fusion: the axis of a contraction's result along which its kernel stores."""
    skipped: tuple[str, ...] = ()
    """The scheduler's optional passes that would gain it nothing."""


class Lowering(NamedTuple):
    name: str
    """Tells one backend's scheduled programs from another's in a cache."""
    passes: Callable[[], OwnPasses]
