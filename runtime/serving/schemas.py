"""The requests of the OpenAI routes. An option that is not here is refused by name."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from ...errors import InputError
from .refusals import Refusal, unsupported

MAX_STOPS = 16
MAX_STOP_LENGTH = 256
MAX_MESSAGES = 10_000

NO_EFFECT: dict[str, tuple[Any, ...]] = {
    "annotations": ([],),
    "best_of": (1,),
    "echo": (False,),
    "frequency_penalty": (0,),
    "function_call": ("none",),
    "functions": ([],),
    "include_obfuscation": (False,),
    "logit_bias": ({},),
    "modalities": (["text"],),
    "parallel_tool_calls": (False, True),
    "presence_penalty": (0,),
    "response_format": ({"type": "text"},),
    "service_tier": ("auto", "default"),
    "store": (False,),
    "suffix": ("",),
    "tool_calls": ([],),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
}
"""Options that we lack, with the values that ask for nothing. Many clients always send them."""
LABELS = ("metadata", "prompt_cache_key", "safety_identifier", "user")
"""These describe a request, and change no answer."""


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _batched(value: Any) -> Any:
    """One text, or one list of token ids, is a batch of one."""
    is_ids = isinstance(value, list) and value and isinstance(value[0], int)
    return [value] if is_ids else _listed(value)


Texts = Annotated[list[Any], Field(min_length=1), BeforeValidator(_batched)]
Positive = Annotated[int, Field(ge=1)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]


class Schema(BaseModel, strict=True):
    @model_validator(mode="before")
    @classmethod
    def _without_idle_options(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known, kept = cls.model_fields, {}
        for name, value in given.items():
            if value is None or name in LABELS or value in NO_EFFECT.get(name, ()):
                continue
            if name not in known:
                raise unsupported(name)
            kept[name] = value
        return kept


class ModelRequest(Schema):
    model: str | None = None


class EmbeddingRequest(ModelRequest):
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Positive | None = None
    truncate: bool = True


class RerankRequest(ModelRequest):
    query: str
    documents: Annotated[list[Any], Field(min_length=1)]
    top_n: Positive | None = None
    return_documents: bool = False
    truncate: bool = True


class StreamOptions(Schema):
    include_usage: bool = False


class GenerationRequest(ModelRequest):
    max_tokens: Positive | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1
    top_p: Annotated[float, Field(ge=0, le=1)] = 1
    seed: int | None = None
    stop: Annotated[
        list[Stop], Field(max_length=MAX_STOPS, fail_fast=True), BeforeValidator(_listed)
    ] = []
    n: Positive = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    logprobs: Any = False

    @model_validator(mode="after")
    def _has_no_logprobs(self) -> "GenerationRequest":
        # Not in NO_EFFECT, where False would equal 0, which asks for those of the chosen tokens.
        if self.logprobs is not False:
            raise unsupported("logprobs")
        return self


class CompletionRequest(GenerationRequest):
    prompt: Texts


def _joined(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        match part:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case {"type": str(kind)} if kind != "text":
                raise Refusal(400, f"content of type {kind} is not supported", "messages")
            case _:
                raise InputError('each part must be {"type": "text", "text": "..."}')
    return "\n".join(texts)


class Message(Schema):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, BeforeValidator(_joined)]
    name: str | None = None

    def for_template(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        return self.model_dump(exclude_none=True) | {"role": role}


class ChatRequest(GenerationRequest):
    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    max_completion_tokens: Positive | None = None
