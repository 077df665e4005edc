"""OpenAI's routes for text models."""

import base64
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from starlette.routing import Route

from ..text.embedder import Embedder
from ..text.generator import Generator
from ..text.model import TextModel
from .answers import Chat, Completion
from .completions import generate
from .exchange import Endpoint, Exchange, Handler
from .refusals import Refusal
from .replies import NUMBERS_IN_A_PIECE, Reply, json_reply
from .schemas import ChatRequest, CompletionRequest, EmbeddingRequest
from .service import Served, Service
from .texts import admit, check_batch, encode, of_kind, truncates, usage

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
        post("completions", completions),
        post("chat/completions", chat_completions),
        get("models", list_models),
        get("models/{name:path}", retrieve_model),
    ]


async def list_models(exchange: Exchange) -> Reply:
    service = exchange.service
    listed = [_card(service, served) for served in of_kind(service, TextModel)]
    return json_reply({"object": "list", "data": listed})


async def retrieve_model(exchange: Exchange) -> Reply:
    served = exchange.service.find(exchange.path_parameters["name"])
    return json_reply(_card(exchange.service, served))


async def embeddings(exchange: Exchange) -> Reply:
    request = await exchange.parse(EmbeddingRequest)
    served, embedder = admit(exchange, request, Embedder)
    texts = request.input = checked_texts(exchange, "input", request.input)
    if (request.dimensions or 0) > embedder.dimensions:
        raise Refusal(400, f"dimensions is at most {embedder.dimensions}", "dimensions")
    tokenize = partial(embedder.tokenize, texts, truncates(exchange, request), request.prompt_name)
    run = partial(embedder.embed_tokens, dimensions=request.dimensions)
    vectors = await encode(exchange, served, len(texts), tokenize, run)

    def rows(piece: slice) -> list[dict[str, Any]]:
        if request.encoding_format == "base64":
            written = [base64.b64encode(vector.tobytes()).decode() for vector in vectors[piece]]
        else:
            written = vectors[piece].tolist()
        numbered = enumerate(written, piece.start)
        return [{"object": "embedding", "index": n, "embedding": row} for n, row in numbered]

    reply = exchange.new_reply()
    reply.begin_object({"object": "list", "model": served.name, "usage": usage(exchange)}, "data")
    await reply.add_array(len(vectors), max(NUMBERS_IN_A_PIECE // embedder.dimensions, 1), rows)
    reply.add(b"}")
    return reply


async def completions(exchange: Exchange) -> Reply | None:
    request = await exchange.parse(CompletionRequest)
    served, generator = admit(exchange, request, Generator)
    request.prompt = checked_texts(exchange, "prompt", request.prompt)
    most = request.max_tokens or min(COMPLETION_TOKENS, exchange.service.limits.max_tokens)
    return await generate(exchange, served, generator, request, request.prompt, most, Completion)


async def chat_completions(exchange: Exchange) -> Reply | None:
    request = await exchange.parse(ChatRequest)
    served, generator = admit(exchange, request, Generator)
    prompts, request.messages = [[message.for_template() for message in request.messages]], []
    most = request.max_completion_tokens or request.max_tokens or exchange.service.limits.max_tokens
    return await generate(exchange, served, generator, request, prompts, most, Chat)


def _card(service: Service, served: Served) -> dict[str, Any]:
    return {
        "id": served.name,
        "object": "model",
        "created": service.created,
        "owned_by": "timelane",
    }


def checked_texts(exchange: Exchange, field: str, texts: list[Any]) -> list[Any]:
    """Each is a str, or an array of token ids, which the garbage collector need not visit."""
    check_batch(exchange, field, texts)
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
