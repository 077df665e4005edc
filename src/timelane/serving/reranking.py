"""Reranking, in the form that Cohere and Jina share, and in that of Text Embeddings Inference."""

import secrets
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from starlette.routing import Route

from ..text.reranker import Reranker
from ..text.tokens import Truncate
from . import openai
from .exchange import Endpoint, Exchange
from .refusals import Refusal
from .replies import PIECE_BYTES, Reply
from .schemas import RerankRequest
from .service import Served, Service
from .texts import admit, check_batch, encode, truncates, usage


def describe(refusal: Refusal) -> dict[str, str]:
    """As Cohere does."""
    return {"message": str(refusal)}


def routes(service: Service) -> list[Route]:
    async def handler(exchange: Exchange) -> Reply:
        return await rerank(exchange, await exchange.parse(RerankRequest))

    return [
        Route(f"/{version}/rerank", Endpoint(service, handler, errors, "rerank"), methods=["POST"])
        for version, errors in (("v1", openai.describe), ("v2", describe))
    ]


async def rerank(exchange: Exchange, request: RerankRequest) -> Reply:
    served, reranker = admit(exchange, request, Reranker)
    check_batch(exchange, "documents", request.documents)
    documents = request.documents = [_text_of(document) for document in request.documents]
    # A client that limits its documents has asked for them to be cut.
    most = request.max_tokens_per_doc
    truncate = bool(most) if most and request.truncate is None else truncates(exchange, request)
    scores = await scored(exchange, served, reranker, request.query, documents, truncate, most)

    def result(index: int) -> dict[str, Any]:
        document = {"document": {"text": documents[index]}} if request.return_documents else {}
        return {"index": index, "relevance_score": float(scores[index]), **document}

    reply = exchange.new_reply()
    head = {"id": secrets.token_hex(12), "model": served.name, "usage": usage(exchange)}
    reply.begin_object(head, "results")
    shown = documents if request.return_documents else []
    await add_best_first(reply, scores, request.top_n, result, shown)
    reply.add(b"}")
    return reply


async def scored(
    exchange: Exchange,
    served: Served,
    reranker: Reranker,
    query: str,
    documents: list[str],
    truncate: Truncate,
    most: int | None = None,
    is_raw: bool = False,
) -> Any:
    """The relevance of each document, or its logit if it `is_raw`."""
    # The query is tokenised with each document.
    if len(query) * len(documents) > (limit := exchange.service.limits.max_json_bytes):
        message = f"the query, once for each document, is over the limit of {limit} characters"
        raise Refusal(413, message, "query")
    tokenize = partial(reranker.tokenize, query, documents, truncate, most)
    run = reranker.logits if is_raw else reranker.relevance_tokens
    return (await encode(exchange, served, len(documents), tokenize, run)).reshape(-1)


async def add_best_first(
    reply: Reply, scores: Any, count: int | None, result: Callable[[int], Any], shown: list[str]
) -> None:
    """An array of the `result` for each index. `shown` are the texts that those quote."""
    best = np.argsort(-scores, kind="stable")[:count].tolist()
    step = 1 if sum(map(len, shown)) > PIECE_BYTES else len(best)
    await reply.add_array(len(best), step, lambda piece: [result(n) for n in best[piece]])


def _text_of(document: Any) -> str:
    text = document.get("text") if isinstance(document, dict) else document
    if not isinstance(text, str):
        raise Refusal(400, 'each document must be a string, or {"text": "..."}', "documents")
    return text
