"""The routes of Text Embeddings Inference, and those to which `InferenceClient` posts."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import numpy as np
from starlette.routing import Route

from .. import __version__
from ..text.classifier import Classifier, Scorer
from ..text.embedder import Embedder
from ..text.generator import Generator
from ..text.model import TextModel
from ..text.reranker import Reranker
from ..text.tokens import Truncate
from . import reranking
from .answers import Generation
from .completions import generate
from .exchange import Endpoint, Exchange
from .openai import checked_texts
from .refusals import Refusal
from .replies import NUMBERS_IN_A_PIECE, Reply, json_reply
from .schemas import CompletionRequest, RerankRequest
from .service import Service
from .tei_schemas import (
    EmbedRequest,
    GenerateRequest,
    PipelineParameters,
    PredictRequest,
    RankRequest,
    SimilarityRequest,
    TextsRequest,
)
from .texts import admit, check_batch, encode, of_kind, truncates
from .validation import Unchecked

Json = dict[str, Any]
Task = Callable[[Exchange, Json], Awaitable[Reply | None]]
"""It empties the request as it reads that, so as not to hold its many objects while it waits."""


def describe(refusal: Refusal) -> Json:
    kind = "overloaded" if refusal.status == 503 else "backend" if refusal.status >= 500 else None
    return {"error": str(refusal), "error_type": kind or "validation"}


def routes(service: Service) -> list[Route]:
    def post(path: str, task: Task, label: str) -> Route:
        async def handler(exchange: Exchange) -> Reply | None:
            return await task(exchange, (await exchange.parse(Unchecked)).members)

        return Route(path, Endpoint(service, handler, describe, label), methods=["POST"])

    def get(path: str) -> Route:
        return Route(path, Endpoint(service, info, describe), methods=["GET"])

    tasks = {"embed": embed, "predict": predict, "rerank": rerank, "similarity": similarity}
    return [
        *(post(f"/{name}", task, name) for name, task in tasks.items()),
        *(post(path, any_task, "task") for path in ("/", "/models/{name:path}")),
        *map(get, ("/info", "/models/{name:path}/info")),
    ]


async def any_task(exchange: Exchange, given: Json) -> Reply | None:
    """The client does not say which task it wants, so the request's shape and the models do."""
    if "query" in given:
        return await rerank(exchange, given)
    if isinstance(given.get("inputs"), dict):
        return await similarity(exchange, given)
    service, name = exchange.service, exchange.path_parameters.get("name") or given.get("model")
    models = [service.find(name)] if isinstance(name, str) else of_kind(service, TextModel)
    kinds = {kind for kind in _TASKS for each in models if isinstance(each.model, kind)}
    kinds = kinds if len(kinds) == 1 else kinds & _kinds_that_take(given)
    if len(kinds) != 1:
        names = [each.name for each in of_kind(service, TextModel)]
        raise Refusal(400, f"post to /models/NAME, with the name of a text model: {names}")
    return await _TASKS[kinds.pop()](exchange, given)


def _kinds_that_take(given: Json) -> set[type[TextModel]]:
    if not isinstance(options := given.get("parameters"), dict):
        return {Embedder}
    if given.get("stream") or not options.keys() <= PipelineParameters.model_fields.keys():
        return {Generator}
    return {Classifier} if "function_to_apply" in options else {Classifier, Generator}


async def embed(exchange: Exchange, given: Json) -> Reply:
    request = EmbedRequest.taken_from(given)
    served, embedder = admit(exchange, request, Embedder)
    texts = request.inputs = checked_texts(exchange, "inputs", request.inputs)
    embedder.check_dimensions(request.dimensions)
    tokenize = partial(embedder.tokenize, texts, _truncate(exchange, request), request.prompt_name)
    run = partial(embedder.embed_tokens, dimensions=request.dimensions, unit=request.normalize)
    vectors, reply = await encode(exchange, served, len(texts), tokenize, run), exchange.new_reply()
    step = max(NUMBERS_IN_A_PIECE // vectors.shape[1], 1)
    await reply.add_array(len(vectors), step, lambda piece: vectors[piece].tolist())
    return reply


async def similarity(exchange: Exchange, given: Json) -> Reply:
    """The cosine of each sentence with the source."""
    request = SimilarityRequest.taken_from(given)
    served, embedder = admit(exchange, request, Embedder)
    check_batch(exchange, "sentences", request.inputs.sentences)
    texts, options = [request.inputs.source_sentence, *request.inputs.sentences], request.parameters
    truncate = _truncate(exchange, options) or bool(request.truncate)
    tokenize = partial(embedder.tokenize, texts, truncate, options.prompt_name)
    run = partial(embedder.embed_tokens, unit=True)
    vectors = await encode(exchange, served, len(texts), tokenize, run)
    return json_reply(np.vecdot(vectors[1:], vectors[0]).tolist())


async def rerank(exchange: Exchange, given: Json) -> Reply:
    if "documents" in given:  # Jina's and vLLM's clients post Cohere's form here.
        return await reranking.rerank(exchange, RerankRequest.taken_from(given))
    request = RankRequest.taken_from(given)
    served, reranker = admit(exchange, request, Reranker)
    check_batch(exchange, "texts", texts := request.texts)
    truncate = _truncate(exchange, request)
    scores = await reranking.scored(
        exchange, served, reranker, request.query, texts, truncate, is_raw=request.raw_scores
    )

    def result(index: int) -> Json:
        text = {"text": texts[index]} if request.return_text else {}
        return {"index": index, "score": float(scores[index]), **text}

    reply = exchange.new_reply()
    await reranking.add_best_first(
        reply, scores, None, result, texts if request.return_text else []
    )
    return reply


async def predict(exchange: Exchange, given: Json) -> Reply:
    """TEI takes a list of strings as one text or one pair. A pipeline takes it as a batch."""
    request = PredictRequest.taken_from(given)
    is_named = request.model or "name" in exchange.path_parameters
    kind = Scorer if is_named or not of_kind(exchange.service, Classifier) else Classifier
    served, model = admit(exchange, request, kind)
    inputs, options = request.inputs, request.parameters
    is_one = isinstance(inputs, str) or (options is None and isinstance(inputs[0], str))
    texts = [inputs] if is_one else list(inputs)
    check_batch(exchange, "inputs", texts)
    model.check_texts(texts)
    function = "none" if request.raw_scores else options.function_to_apply if options else None
    tokenize = partial(model.tokenize_each, texts, _truncate(exchange, request))
    run = partial(model.probabilities, function=function)
    rows, reply = await encode(exchange, served, len(texts), tokenize, run), exchange.new_reply()

    def ranked(row: Any) -> list[Json]:
        best = np.argsort(-row, kind="stable")[: options.top_k if options else None]
        return [{"label": model.labels[n], "score": float(row[n])} for n in best]

    if is_one and options is None:
        reply.add_json(ranked(rows[0]))
    else:
        step = max(NUMBERS_IN_A_PIECE // 16 // len(model.labels), 1)
        await reply.add_array(len(rows), step, lambda piece: list(map(ranked, rows[piece])))
    return reply


async def complete(exchange: Exchange, given: Json) -> Reply | None:
    """As Text Generation Inference does, it is greedy unless something asks for sampling."""
    request = GenerateRequest.taken_from(given)
    options = dict(request.parameters)
    most = options.pop("max_new_tokens") or exchange.service.limits.max_tokens
    if not (options.pop("do_sample") or options["top_p"] or options["temperature"]):
        options["temperature"] = 0
    options |= {"prompt": request.inputs, "stream": request.stream, "truncate": request.truncate}
    completion = CompletionRequest.model_validate(options)
    served, generator = admit(exchange, request, Generator)
    return await generate(
        exchange, served, generator, completion, completion.prompt, most, Generation
    )


_TASKS: dict[type[TextModel], Task] = {
    Classifier: predict,
    Embedder: embed,
    Generator: complete,
    Reranker: predict,
}


async def info(exchange: Exchange) -> Reply:
    """About the model that the path names, or else the first text model."""
    service, name = exchange.service, exchange.path_parameters.get("name")
    found = [service.find(name)] if name else of_kind(service, TextModel)
    if not found or not isinstance(model := found[0].model, TextModel):
        raise Refusal(404, "there is no such text model")
    kind: Json = {"generation": {}}
    if isinstance(model, Embedder):
        pooling = "+".join(model.pooling).replace("lasttoken", "last_token")
        kind = {"embedding": {"pooling": pooling or None}}
    elif isinstance(model, Scorer):
        numbers = {label: number for number, label in enumerate(model.labels)}
        labels = {"id2label": dict(enumerate(model.labels)), "label2id": numbers}
        kind = {"reranker" if isinstance(model, Reranker) else "classifier": labels}
    limits = service.limits
    return json_reply(
        {
            "model_id": found[0].name,
            "model_dtype": "float32",
            "model_type": kind,
            "max_concurrent_requests": limits.max_requests,
            "max_input_length": model.max_length,
            "max_batch_tokens": limits.max_batch * model.max_length,
            "max_client_batch_size": limits.max_batch,
            "auto_truncate": service.truncates,
            "version": __version__,
        }
    )


def _truncate(exchange: Exchange, request: TextsRequest) -> Truncate:
    return truncates(exchange, request) and (request.truncation_direction or True)
