"""OpenAI's routes for text models, and reranking in the form that Cohere and Jina share."""

import base64
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from starlette.responses import Response
from starlette.routing import Route

from ...errors import InputError
from ..text.embedder import Embedder
from ..text.generator import Generator
from ..text.model import TextModel
from ..text.reranker import Reranker
from ..text.tokens import Tokens
from .completions import Chat, Completion, generate
from .exchange import Endpoint, Exchange, Handler, json_response
from .refusals import Refusal
from .schemas import ChatRequest, CompletionRequest, EmbeddingRequest, ModelRequest, RerankRequest
from .service import Served, Service

T = TypeVar("T", bound=TextModel)

COMPLETION_TOKENS = 16
"""OpenAI's default for /v1/completions."""


def describe(refusal: Refusal) -> dict[str, Any]:
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    details = {"param": refusal.param, "code": refusal.code}
    return {"error": {"message": str(refusal), "type": kind, **details}}


def routes(service: Service) -> list[Route]:
    def post(name: str, handler: Handler) -> Route:
        return Route(f"/v1/{name}", Endpoint(service, handler, describe, name), methods=["POST"])

    def get(name: str, handler: Handler) -> Route:
        return Route(f"/v1/{name}", Endpoint(service, handler, describe), methods=["GET"])

    return [
        post("embeddings", embeddings),
        post("rerank", rerank),
        post("completions", completions),
        post("chat/completions", chat_completions),
        get("models", list_models),
        get("models/{name:path}", retrieve_model),
    ]


async def list_models(exchange: Exchange) -> Response:
    service = exchange.service
    listed = [_card(service, served) for served in _of_kind(service, TextModel)]
    return json_response({"object": "list", "data": listed})


async def retrieve_model(exchange: Exchange) -> Response:
    served = exchange.service.find(exchange.request.path_params["name"])
    return json_response(_card(exchange.service, served))


async def embeddings(exchange: Exchange) -> Response:
    request = exchange.parse(EmbeddingRequest)
    served, embedder = _admit(exchange, request, Embedder)
    _check_batch(exchange, "input", request.input)
    if request.dimensions not in (None, embedder.dimensions):
        message = f"dimensions must be {embedder.dimensions}, as shortening is not supported"
        raise Refusal(400, message, "dimensions", "unsupported_parameter")
    texts = await embedder.tokenize(request.input, request.truncate)
    vectors = await embedder.embed_tokens(texts)
    if request.encoding_format == "base64":
        rows = [base64.b64encode(vector.tobytes()).decode() for vector in vectors]
    else:
        rows = vectors.tolist()
    data = [{"object": "embedding", "index": n, "embedding": row} for n, row in enumerate(rows)]
    usage = _usage(exchange, texts)
    return json_response({"object": "list", "model": served.name, "data": data, "usage": usage})


async def rerank(exchange: Exchange) -> Response:
    request = exchange.parse(RerankRequest)
    served, reranker = _admit(exchange, request, Reranker)
    _check_batch(exchange, "documents", request.documents)
    # The query is tokenised with each document.
    if len(request.query) * len(request.documents) > (
        most := exchange.service.limits.max_json_bytes
    ):
        message = f"the query, once for each document, is over the limit of {most} characters"
        raise Refusal(413, message, "query")
    documents: list[Any] = [d.get("text") if isinstance(d, dict) else d for d in request.documents]
    pairs = await reranker.tokenize(request.query, documents, request.truncate)
    scores = await reranker.score_tokens(pairs)
    results = []
    for index in np.argsort(-scores, kind="stable")[: request.top_n].tolist():
        document = {"document": {"text": documents[index]}} if request.return_documents else {}
        results.append({"index": index, "relevance_score": float(scores[index]), **document})
    usage = _usage(exchange, pairs)
    return json_response({"model": served.name, "results": results, "usage": usage})


async def completions(exchange: Exchange) -> Response | None:
    request = exchange.parse(CompletionRequest)
    served, generator = _admit(exchange, request, Generator)
    if any(isinstance(p, list) and p and isinstance(p[0], dict) for p in request.prompt):
        raise InputError("prompt must hold strings or token ids; /v1/chat/completions takes a chat")
    most = request.max_tokens or min(COMPLETION_TOKENS, exchange.service.limits.max_tokens)
    return await generate(exchange, served, generator, request, request.prompt, most, Completion)


async def chat_completions(exchange: Exchange) -> Response | None:
    request = exchange.parse(ChatRequest)
    served, generator = _admit(exchange, request, Generator)
    prompts = [[message.for_template() for message in request.messages]]
    most = request.max_completion_tokens or request.max_tokens or exchange.service.limits.max_tokens
    return await generate(exchange, served, generator, request, prompts, most, Chat)


def _of_kind(service: Service, kind: type[TextModel]) -> list[Served]:
    return [served for served in service.models.values() if isinstance(served.model, kind)]


def _card(service: Service, served: Served) -> dict[str, Any]:
    return {
        "id": served.name,
        "object": "model",
        "created": service.created,
        "owned_by": "timelane",
    }


def _admit(exchange: Exchange, request: ModelRequest, kind: type[T]) -> tuple[Served, T]:
    """For the model that the request names, or else for the only one of its kind."""
    suitable = [served.name for served in _of_kind(exchange.service, kind)]
    name = request.model or (suitable[0] if len(suitable) == 1 else None)
    served = None if name is None else exchange.service.find(name)
    if served is None or not isinstance(served.model, kind):
        message = f"model must be one of the {kind.__name__.lower()}s here, which are {suitable}"
        raise Refusal(400, message, "model")
    exchange.admit(served)
    return served, served.model


def _check_batch(exchange: Exchange, field: str, texts: Sequence[Any]) -> None:
    if len(texts) > (limit := exchange.service.limits.max_batch):
        raise Refusal(400, f"{field} has {len(texts)} texts, but the limit is {limit}", field)


def _usage(exchange: Exchange, texts: Sequence[Tokens]) -> dict[str, int]:
    count = sum(len(text.ids) for text in texts)
    exchange.count_tokens("prompt", count)
    return {"prompt_tokens": count, "total_tokens": count}
