"""OpenAI's routes for text models, and reranking in the form that Cohere and Jina share."""

import base64
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from starlette.routing import Route

from ..text.embedder import Embedder
from ..text.generator import Generator
from ..text.model import TextModel
from ..text.reranker import Reranker
from ..text.tokens import Tokens
from .completions import Chat, Completion, generate
from .exchange import Endpoint, Exchange, Handler
from .refusals import Refusal
from .replies import NUMBERS_IN_A_PIECE, PIECE_BYTES, Reply, json_reply
from .schemas import ChatRequest, CompletionRequest, EmbeddingRequest, ModelRequest, RerankRequest
from .service import Served, Service

T = TypeVar("T", bound=TextModel)

COMPLETION_TOKENS = 16
"""OpenAI's default for /v1/completions."""
FOREIGN_IDS = (
    "which may be another tokenizer's, so send strings. With LangChain's OpenAIEmbeddings, set "
    "check_embedding_ctx_length=False. If the ids are this model's own, start the server with "
    "--token-ids, or pass token_ids=True to create_app"
)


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


async def list_models(exchange: Exchange) -> Reply:
    service = exchange.service
    listed = [_card(service, served) for served in _of_kind(service, TextModel)]
    return json_reply({"object": "list", "data": listed})


async def retrieve_model(exchange: Exchange) -> Reply:
    served = exchange.service.find(exchange.path_parameters["name"])
    return json_reply(_card(exchange.service, served))


async def embeddings(exchange: Exchange) -> Reply:
    request = await exchange.parse(EmbeddingRequest)
    served, embedder = _admit(exchange, request, Embedder)
    _check_batch(exchange, "input", request.input)
    request.input = _checked_texts(exchange, "input", request.input)
    if request.dimensions not in (None, embedder.dimensions):
        message = f"dimensions must be {embedder.dimensions}, as shortening is not supported"
        raise Refusal(400, message, "dimensions", "unsupported_parameter")
    tokenize = partial(embedder.tokenize, request.input, _truncates(exchange, request))
    vectors, usage = await _encode(exchange, served, request.input, tokenize, embedder.embed_tokens)

    def rows(piece: slice) -> list[dict[str, Any]]:
        if request.encoding_format == "base64":
            written = [base64.b64encode(vector.tobytes()).decode() for vector in vectors[piece]]
        else:
            written = vectors[piece].tolist()
        numbered = enumerate(written, piece.start)
        return [{"object": "embedding", "index": n, "embedding": row} for n, row in numbered]

    reply = exchange.new_reply()
    reply.begin_object({"object": "list", "model": served.name, "usage": usage}, "data")
    await reply.add_array(len(vectors), max(NUMBERS_IN_A_PIECE // embedder.dimensions, 1), rows)
    reply.add(b"}")
    return reply


async def rerank(exchange: Exchange) -> Reply:
    request = await exchange.parse(RerankRequest)
    served, reranker = _admit(exchange, request, Reranker)
    _check_batch(exchange, "documents", request.documents)
    documents = request.documents = [_text_of(document) for document in request.documents]
    # The query is tokenised with each document.
    if len(request.query) * len(documents) > (most := exchange.service.limits.max_json_bytes):
        message = f"the query, once for each document, is over the limit of {most} characters"
        raise Refusal(413, message, "query")
    tokenize = partial(reranker.tokenize, request.query, documents, _truncates(exchange, request))
    scores, usage = await _encode(exchange, served, documents, tokenize, reranker.relevance_tokens)
    best = np.argsort(-scores, kind="stable")[: request.top_n].tolist()

    def result(index: int) -> dict[str, Any]:
        document = {"document": {"text": documents[index]}} if request.return_documents else {}
        return {"index": index, "relevance_score": float(scores[index]), **document}

    is_long = request.return_documents and sum(map(len, documents)) > PIECE_BYTES
    reply = exchange.new_reply()
    reply.begin_object({"model": served.name, "usage": usage}, "results")
    step = 1 if is_long else len(best)
    await reply.add_array(len(best), step, lambda piece: [result(n) for n in best[piece]])
    reply.add(b"}")
    return reply


async def completions(exchange: Exchange) -> Reply | None:
    request = await exchange.parse(CompletionRequest)
    served, generator = _admit(exchange, request, Generator)
    _check_batch(exchange, "prompt", request.prompt)
    request.prompt = _checked_texts(exchange, "prompt", request.prompt)
    most = request.max_tokens or min(COMPLETION_TOKENS, exchange.service.limits.max_tokens)
    return await generate(exchange, served, generator, request, request.prompt, most, Completion)


async def chat_completions(exchange: Exchange) -> Reply | None:
    request = await exchange.parse(ChatRequest)
    served, generator = _admit(exchange, request, Generator)
    prompts, request.messages = [[message.for_template() for message in request.messages]], []
    most = request.max_completion_tokens or request.max_tokens or exchange.service.limits.max_tokens
    return await generate(exchange, served, generator, request, prompts, most, Chat)


def _of_kind(service: Service, kind: type[TextModel]) -> list[Served]:
    return [served for served in service.ready_models().values() if isinstance(served.model, kind)]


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


def _checked_texts(exchange: Exchange, field: str, texts: list[Any]) -> list[Any]:
    """Each is a str, or an array of token ids, which the garbage collector need not visit."""
    return [text if isinstance(text, str) else _token_ids(exchange, field, text) for text in texts]


def _token_ids(exchange: Exchange, field: str, ids: Any) -> NDArray[np.int64]:
    if not (isinstance(ids, list) and set(map(type, ids)) <= {int}):
        hint = "; /v1/chat/completions takes a chat" if field == "prompt" else ""
        raise Refusal(400, f"{field} must hold strings or lists of token ids{hint}", field)
    if not exchange.service.takes_token_ids:
        raise Refusal(400, f"{field} holds token ids, {FOREIGN_IDS}", field)
    try:
        return np.array(ids, np.int64)
    except OverflowError:
        raise Refusal(400, f"{field} holds a number that is no token id", field) from None


def _text_of(document: Any) -> str:
    text = document.get("text") if isinstance(document, dict) else document
    if not isinstance(text, str):
        raise Refusal(400, 'each document must be a string, or {"text": "..."}', "documents")
    return text


def _truncates(exchange: Exchange, request: ModelRequest) -> bool:
    return exchange.service.truncates if request.truncate is None else request.truncate


async def _encode(
    exchange: Exchange,
    served: Served,
    texts: Sequence[Any],
    tokenize: Callable[[], Awaitable[list[Tokens]]],
    run: Callable[[Sequence[Tokens]], Awaitable[NDArray[Any]]],
) -> tuple[NDArray[Any], dict[str, int]]:
    """A row for each text, and the usage."""
    async with served.batches.turn(len(texts)):
        tokens = await tokenize()
        rows = await served.batches.run(run, tokens)
    count = sum(len(text.ids) for text in tokens)
    exchange.count_tokens("prompt", count)
    return rows, {"prompt_tokens": count, "total_tokens": count}
