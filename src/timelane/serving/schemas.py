"""The requests of the OpenAI routes. An option that is not here is refused by name."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, ValidationInfo

from .. import InputError
from .refusals import Refusal, unsupported
from .validation import MAX_ITEMS, Name, NoEffect, Schema

MAX_STOPS = 16
MAX_STOP_LENGTH = 256


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _batched(value: Any) -> Any:
    """One text, or one list of token ids, is a batch of one."""
    is_ids = isinstance(value, list) and value and isinstance(value[0], int)
    return [value] if is_ids else _listed(value)


Texts = Annotated[list[Any], Field(min_length=1), BeforeValidator(_batched)]
Positive = Annotated[int, Field(ge=1)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]


class ModelRequest(Schema):
    ignored: ClassVar[tuple[str, ...]] = (
        "cache_salt",
        "metadata",
        "prompt_cache_key",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "user",
    )

    model: Name | None = None
    truncate: bool | None = None


class EmbeddingRequest(ModelRequest):
    no_effect: ClassVar[NoEffect] = {"add_special_tokens": (True,), "output_dtype": ("float",)}

    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Positive | None = None
    prompt_name: Name | None = None


class RerankRequest(ModelRequest):
    no_effect: ClassVar[NoEffect] = {"rank_fields": (["text"],), "raw_scores": (False,)}
    ignored = (*ModelRequest.ignored, "priority")

    query: str
    documents: Annotated[list[Any], Field(min_length=1)]
    top_n: Positive | None = None
    return_documents: bool = False
    max_tokens_per_doc: Positive | None = None


class StreamOptions(Schema):
    no_effect: ClassVar[NoEffect] = {"continuous_usage_stats": (False,)}
    ignored = ("include_obfuscation",)  # It pads events, and changes no text.

    include_usage: bool = False


def _stop_strings(value: Any) -> Any:
    """An empty string is how some clients say that there is none."""
    stops = _listed(value)
    return [stop for stop in stops if stop != ""] if isinstance(stops, list) else stops


def _only(neutral: int, *synonyms: int) -> BeforeValidator:
    def check(value: Any, info: ValidationInfo) -> int:
        if value not in (neutral, *synonyms):
            raise unsupported(str(info.field_name))
        return neutral

    return BeforeValidator(check)


class GenerationRequest(ModelRequest):
    no_effect: ClassVar[NoEffect] = {
        # OpenAI's.
        "best_of": (1,),
        "echo": (False,),
        "frequency_penalty": (0,),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "logit_bias": ({},),
        "modalities": (["text"],),
        "parallel_tool_calls": (False, True),
        "presence_penalty": (0,),
        "response_format": ({"type": "text"},),
        "store": (False,),
        "suffix": ("",),
        "tool_choice": ("none", "auto"),
        "tools": ([],),
        "top_logprobs": (0,),
        # Those that other servers add.
        "add_generation_prompt": (True,),
        "bad_words": ([],),
        "chat_template_kwargs": ({},),
        "continue_final_message": (False,),
        "ignore_eos": (False,),
        "include_stop_str_in_output": (False,),
        "length_penalty": (1,),
        "min_tokens": (0,),
        "stop_token_ids": ([],),
        "typical_p": (1,),
        "use_beam_search": (False,),
    }

    max_tokens: Positive | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: int | None = None
    stop: Annotated[
        list[Stop], Field(max_length=MAX_STOPS, fail_fast=True), BeforeValidator(_stop_strings)
    ] = Field(default_factory=list)
    n: Positive = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # Only their neutral values are taken. Those do turn off what the model's own files set.
    top_k: Annotated[int | None, _only(0, -1)] = None
    min_p: Annotated[float | None, _only(0)] = None
    repetition_penalty: Annotated[float | None, _only(1)] = None
    repeat_penalty: Annotated[float | None, _only(1)] = None

    @classmethod
    def asks_for_nothing(cls, name: str, given: Mapping[str, Any]) -> bool:
        match name:
            case "logprobs":  # 0, which equals False, asks for those of the chosen tokens.
                return given[name] is False
            case "tools" if given.get("tool_choice") == "none":
                return True
            case "functions" if given.get("function_call") == "none":
                return True
        return super().asks_for_nothing(name, given)


class CompletionRequest(GenerationRequest):
    prompt: Texts


_HINTS_OF_A_PART = {"annotations", "cache_control", "id", "index"}
"""What clients leave in a part beside its text, and no model is shown."""


def _joined(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    if len(content) > MAX_ITEMS:
        raise Refusal(400, f"a message has more parts than the limit of {MAX_ITEMS}", "messages")
    texts = []
    for part in content:
        match part:
            case {"type": "text", "text": str(text), **others}:
                for name, value in others.items():
                    if value is not None and name not in _HINTS_OF_A_PART:
                        raise unsupported(str(name))
                texts.append(text)
            case {"type": str(kind)} if kind != "text":
                raise Refusal(400, f"content of type {kind:.100} is not supported", "messages")
            case _:
                raise InputError('each part must be {"type": "text", "text": "..."}')
    return "\n".join(texts)


class Message(Schema):
    no_effect: ClassVar[NoEffect] = {"tool_calls": ([],)}
    ignored = ("annotations", "cache_control")

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, BeforeValidator(_joined)]
    name: Name | None = None

    def for_template(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        named = {} if self.name is None else {"name": self.name}
        return {"role": role, "content": self.content, **named}


class ChatRequest(GenerationRequest):
    item_schemas: ClassVar[Mapping[str, type[Schema]]] = {"messages": Message}

    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_ITEMS, fail_fast=True)]
    max_completion_tokens: Positive | None = None
