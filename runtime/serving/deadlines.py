"""The several reasons for which a request is cut short."""

import asyncio
from types import TracebackType
from typing import NamedTuple, Self

import anyio

from .refusals import Refusal


class _Deadline(NamedTuple):
    when: float
    status: int
    message: str


class Deadlines:
    """Cancels its block at the first of its deadlines, and then raises that one's `Refusal`.

    One cancel scope serves them all, since a scope costs about as much as parsing a request.
    """

    def __init__(self) -> None:
        self._scope = anyio.CancelScope()
        self._by_name: dict[str, _Deadline] = {}

    def set(self, name: str, seconds: float, status: int, message: str) -> None:
        self._by_name[name] = _Deadline(
            asyncio.get_running_loop().time() + seconds, status, message
        )
        self._update()

    def clear(self, name: str) -> None:
        if not self._scope.cancel_called:
            del self._by_name[name]
            self._update()

    def _update(self) -> None:
        self._scope.deadline = min(self._by_name.values()).when

    def __enter__(self) -> Self:
        self._scope.__enter__()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._scope.__exit__(kind, error, traceback):
            first = min(self._by_name.values())
            raise Refusal(first.status, first.message) from None
