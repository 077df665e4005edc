"""Cuts a failing schedule down to the decisions that it cannot fail without."""

import traceback
from collections.abc import Callable, Generator
from time import monotonic

from .places import is_users
from .strategies import Decision
from .trial import Failure, TrialPlan, Unretrieved

MAX_RUNS = 300
MAX_STEPS = 200_000
MAX_SECONDS = 10.0
"""Of all the runs together. Only a slow test meets this limit, which alone is not repeatable."""


def shrink(
    failure: Failure, replay: Callable[[list[Decision]], TrialPlan]
) -> Generator[TrialPlan, Failure | None, Failure]:
    """Delta debugging: leave out ever smaller parts, and keep what still fails in the same way."""
    best, wanted = failure, kind_of(failure.error)
    runs, steps, deadline = 0, 0, monotonic() + MAX_SECONDS
    size = len(best.decisions)
    while size:
        start, before = 0, len(best.decisions)
        while start < len(best.decisions):
            runs, steps = runs + 1, steps + best.steps
            if runs > MAX_RUNS or (runs > 1 and (steps > MAX_STEPS or monotonic() > deadline)):
                return best
            tried = yield replay(best.decisions[:start] + best.decisions[start + size :])
            is_simpler = tried is not None and len(tried.decisions) < len(best.decisions)
            if tried is not None and is_simpler and kind_of(tried.error) == wanted:
                best = tried
            else:
                start += size
        if size > 1 or len(best.decisions) == before:
            size = min(size, 2 * len(best.decisions)) // 2
    return best


def kind_of(error: BaseException) -> tuple[object, ...]:
    """Its type, and the user's line that raised it. The message may differ from run to run."""
    root = root_of(error)
    return isinstance(error, Unretrieved), type(root), raised_at(root)


def raised_at(error: BaseException) -> tuple[str, int] | None:
    """The user's innermost file and line in its traceback."""
    walk = traceback.walk_tb(error.__traceback__)
    places = [(frame.f_code.co_filename, line) for frame, line in walk if is_users(frame)]
    return places[-1] if places else None


def root_of(error: BaseException) -> BaseException:
    """What the test's code raised."""
    cause = error.__cause__ if isinstance(error, Unretrieved) else None
    return first_leaf(cause or error)


def first_leaf(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
