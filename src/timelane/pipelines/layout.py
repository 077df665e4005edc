"""How a list of stages is laid out in windows."""

from __future__ import annotations

from collections.abc import Iterable

from ..errors import InputError
from .options import AnyStage, Batch, Kind, Stage, Unbatch

DEFAULT_WINDOW = 32


def default_window(stages: list[AnyStage]) -> int:
    return max(DEFAULT_WINDOW, 2 * _workers(stages))


def _workers(stages: Iterable[AnyStage]) -> int:
    return sum(each.workers or 1 for each in stages if isinstance(each, Stage))


def pair_batches(stages: list[AnyStage]) -> dict[int, int]:
    """For the place of each `unbatch`, that of the `batch` which it undoes."""
    pairs: dict[int, int] = {}
    unpaired: list[int] = []
    for place, each in enumerate(stages):
        if isinstance(each, Batch):
            unpaired.append(place)
        elif isinstance(each, Unbatch):
            if not unpaired:
                raise InputError(
                    "tl.unbatch() needs a tl.batch of its own before it, with no flat_map in "
                    "between; to take other lists apart, use tl.flat_map(iter)"
                )
            pairs[place] = unpaired.pop()
        elif each.kind is Kind.FLAT_MAP:
            unpaired.clear()
    return pairs


def window_sizes(stages: list[AnyStage], window: int) -> list[int]:
    """That of the source's window, and of the one after each `flat_map`, `batch` and `unbatch`.

    A batch counts as all its members, but there are always enough for the workers and the consumer.
    """
    sizes, members = [window], [1]
    for place, each in enumerate(stages):
        if isinstance(each, Batch):
            members.append(members[-1] * each.size)
        elif isinstance(each, Unbatch):
            members.pop()
        elif each.kind is Kind.FLAT_MAP:
            members = [1]
        else:
            continue
        needed = _workers(stages[place + 1 :]) + 1
        sizes.append(min(max(window // members[-1], needed), window))
    return sizes
