"""Joins the branches of an If, even where they give tensors of different rank.

A tensor's rank is fixed in a program, so the rest of the graph then moves into the branches.
Usually it makes sense for only one of them, as after PyTorch's `squeeze` of a size that varies.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx

from ...errors import CompileError
from ..capture.builder import current, refuse, require
from ..capture.tracer import Tracer, as_dim
from ..numpy_api.control import cond
from ..numpy_api.state import current_value
from .values import Maps, Text

ADVICE = "export the model with the size that the branches test fixed"


class Draft:
    """Operations that are built apart, and join the program only if they are committed."""

    def __init__(self, build: Callable[[], list[Any]]) -> None:
        with current().nested() as self.scope:
            self.results = build()

    def commit(self) -> list[Any]:
        capture = current()
        capture.scope.block.ops += self.scope.block.ops
        for state, value in self.scope.states.items():
            current_value(capture, state)
            capture.scope.states[state] = value
        self.scope.open = True
        return self.results


class Diverges(Exception):
    """The results of an If's branches have no type in common."""

    def __init__(self, condition: Any, *arms: Draft) -> None:
        self.condition, self.arms = condition, arms


def _alike(left: Any, right: Any) -> bool:
    if isinstance(left, list | tuple) and isinstance(right, list | tuple):
        return len(left) == len(right) and all(map(_alike, left, right))
    plain = (isinstance(x, Tracer) and not isinstance(x, Text | Maps) for x in (left, right))
    return left is right is None or (all(plain) and left.ndim == right.ndim)


def join(condition: Any, first: Draft, second: Draft) -> list[Any]:
    if not _alike(first.results, second.results):
        raise Diverges(condition, first, second)
    return list(cond(condition, first.commit, second.commit))


def fork(
    diverging: Diverges,
    carry_on: Callable[[list[Any]], list[Any]],
    declared: Sequence[onnx.TypeProto | None],
) -> list[Any]:
    """What `carry_on` makes of the chosen branch's results. `declared` are the types of that.

    A call fails if it chooses a branch that the rest of the graph cannot take.
    """
    drafts: dict[bool, Draft] = {}
    problems: list[CompileError] = []
    for taken, arm in zip((True, False), diverging.arms, strict=True):
        try:
            drafts[taken] = Draft(lambda arm=arm: carry_on(arm.commit()))  # type: ignore[misc]
        except CompileError as error:
            problems.append(error)
    if not drafts:
        raise problems[0]
    if not problems and _alike(drafts[True].results, drafts[False].results):
        return join(diverging.condition, drafts[True], drafts[False])
    if not problems:
        drafts = {key: each for key, each in drafts.items() if _fits(each.results, declared)}
    if len(drafts) != 1:
        raise refuse(f"its branches lead to outputs of different ranks or kinds; {ADVICE}")
    ((taken, draft),) = drafts.items()
    problem = problems[0] if problems else "an output would not have its declared rank"
    require(
        as_dim((diverging.condition != taken).astype(np.uint8)),
        "==",
        f"these inputs choose a branch that the rest of the model cannot take: {problem}",
    )
    return draft.commit()


def _fits(results: Sequence[Any], declared: Sequence[onnx.TypeProto | None]) -> bool:
    return all(
        isinstance(result, Tracer) and result.ndim == len(type.tensor_type.shape.dim)
        for result, type in zip(results, declared, strict=True)
        if type is not None and type.tensor_type.HasField("shape")
    )
