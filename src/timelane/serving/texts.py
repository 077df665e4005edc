"""What the routes for text models share, whichever protocol they speak."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from numpy.typing import NDArray

from ..text.model import TextModel
from ..text.tokens import Tokens
from .exchange import Exchange
from .refusals import Refusal
from .schemas import ModelRequest
from .service import Served, Service

T = TypeVar("T", bound=TextModel)

UNNAMED = "dummy"
"""The model that huggingface_hub's client asks for when it was given only a URL."""


def of_kind(service: Service, kind: type[TextModel]) -> list[Served]:
    return [served for served in service.ready_models().values() if isinstance(served.model, kind)]


def admit(exchange: Exchange, request: ModelRequest, kind: type[T]) -> tuple[Served, T]:
    """For the model that the path or the request names, or else for the only one of its kind."""
    service, name = exchange.service, exchange.path_parameters.get("name") or request.model
    suitable = [served.name for served in of_kind(service, kind)]
    if not name or (name == UNNAMED and name not in service.models):
        name = suitable[0] if len(suitable) == 1 else None
    served = None if name is None else service.find(name)
    if served is None or not isinstance(served.model, kind):
        message = f"model must be one of the {kind.__name__.lower()}s here, which are {suitable}"
        raise Refusal(400, message, "model")
    exchange.admit(served)
    return served, served.model


def check_batch(exchange: Exchange, field: str, texts: Sequence[Any]) -> None:
    if len(texts) > (limit := exchange.service.limits.max_batch):
        raise Refusal(400, f"{field} has {len(texts)} texts, but the limit is {limit}", field)


def truncates(exchange: Exchange, request: ModelRequest) -> bool:
    return exchange.service.truncates if request.truncate is None else request.truncate


async def encode(
    exchange: Exchange,
    served: Served,
    count: int,
    tokenize: Callable[[], Awaitable[list[Tokens]]],
    run: Callable[[Sequence[Tokens]], Awaitable[NDArray[Any]]],
) -> NDArray[Any]:
    """A row for each of `count` texts."""
    async with served.batches.turn(count):
        tokens = await tokenize()
        rows = await served.batches.run(run, tokens)
    exchange.count_tokens("prompt", sum(len(text.ids) for text in tokens))
    return rows


def usage(exchange: Exchange) -> dict[str, int]:
    return dict.fromkeys(("prompt_tokens", "total_tokens"), exchange.tokens["prompt"])
