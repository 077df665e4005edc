"""Puts models and routes together."""

import os
from collections.abc import Mapping

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from .. import Device, InputError, Module, compile
from ..models.checkpoint import Width
from ..support import hub
from ..text.kinds import load_any
from ..text.model import Precision, TextModel
from . import kserve, openai, reranking, tei
from .exchange import Endpoint, Exchange
from .limits import Limits
from .logs import log_request
from .pacing import pace
from .refusals import Refusal
from .replies import Reply, to_json
from .service import Service

Model = Module | TextModel | str | os.PathLike[str]


def create_app(
    models: Mapping[str, Model],
    *,
    device: Device | None = None,
    api_key: str | None = None,
    limits: Limits | None = None,
    truncate: bool = False,
    token_ids: bool = False,
) -> Starlette:
    """An ASGI application that serves `models` by name. It needs no lifespan, so it can be mounted.

    Each is a `Module`, a model from `timelane.text`, or what `timelane serve` takes, which this
    loads on `device` before it returns. /metrics reports on `device`, whose idle memory goes back
    to the system after a burst.

    With `truncate`, a text that is too long to embed, rerank or classify is cut, unless its request
    says not to. With `token_ids`, a text may come as ids, which are taken to be the model's own.
    """
    check_settings(models, api_key)
    loaded = {
        name: model if isinstance(model, Module | TextModel) else load_model(model, None, device)
        for name, model in models.items()
    }
    service = Service(device, api_key, limits or Limits(), truncate=truncate, token_ids=token_ids)
    service.set_models(loaded)
    return app_for(service)


def app_for(service: Service) -> Starlette:
    metrics = Route("/metrics", Endpoint(service, _metrics, kserve.describe), methods=["GET"])
    protocols = (openai.routes, reranking.routes, kserve.routes, tei.routes)
    app = Starlette(
        routes=[*(route for routes in protocols for route in routes(service)), metrics],
        exception_handlers={HTTPException: _no_route},
    )
    app.state.service = service
    return app


def check_settings(models: Mapping[str, object], api_key: str | None) -> None:
    if not isinstance(models, Mapping) or not models:
        raise InputError("the models are a dict of name -> model, with at least one")
    for name in models:
        if not (isinstance(name, str) and name.isprintable() and all(name.split("/"))):
            raise InputError(f"{name!r} cannot be part of a URL, so it cannot name a model")
        if name.endswith(("/ready", "/config")) or "/versions/" in name:
            raise InputError(f"the name {name!r} would be read as another route")
    if api_key is not None and (not api_key or api_key != api_key.strip()):
        raise InputError("an API key cannot be empty, or begin or end with a space")


def is_text_model(source: object) -> bool:
    if isinstance(source, str) and hub.is_repository(source):
        return True
    return isinstance(source, str | os.PathLike) and os.path.isdir(source)


def load_model(
    source: str | os.PathLike[str],
    file: str | None,
    device: Device | None,
    trusted: bool = False,
    precision: Precision | None = None,
    weights: Width | None = None,
) -> Module | TextModel:
    if is_text_model(source):
        return load_any(source, file, device, precision=precision or "highest", weights=weights)
    return compile(source, device=device, precision=precision, trusted=trusted)


async def _metrics(exchange: Exchange) -> Reply:
    await pace()
    reply = Reply()
    reply.headers["content-type"] = CONTENT_TYPE_LATEST
    reply.add(generate_latest(exchange.service.metrics.registry))
    return reply


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
    describe = openai.describe if path.startswith("/v1") else kserve.describe
    refusal = Refusal(error.status_code, f"{error.detail}: {request.method} {path}")
    log_request(request.scope, refusal.status)
    return Response(to_json(describe(refusal)), refusal.status, error.headers, "application/json")
