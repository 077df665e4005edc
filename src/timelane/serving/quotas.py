"""Amounts that the requests under way share."""

import contextlib

from .refusals import Refusal


class Quota:
    """An amount that requests take parts of. One that does not fit is refused, and never waits."""

    def __init__(self, limit: int, what: str) -> None:
        self.used, self.limit, self._what = 0, limit, what
        self._shares: dict[contextlib.ExitStack, int] = {}

    def take(self, amount: int, until: contextlib.ExitStack) -> None:
        if self.used + amount > self.limit:
            raise Refusal(503, f"the server is at its limit of {self.limit} {self._what}")
        if until not in self._shares:
            self._shares[until] = 0
            until.callback(self._give_back, until)
        self._shares[until] += amount
        self.used += amount

    def share_of(self, holder: contextlib.ExitStack) -> int:
        return self._shares.get(holder, 0)

    def _give_back(self, holder: contextlib.ExitStack) -> None:
        self.used -= self._shares.pop(holder)
