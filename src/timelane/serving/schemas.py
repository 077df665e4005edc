"""The requests of the OpenAI routes. An option that is not here is refused by name."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator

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
TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,10}$")]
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


def _top_count(value: Any) -> Any:
    """Some clients send a chat's `"logprobs": false` with a plain prompt too."""
    return None if value is False else value


class JsonSchema(Schema):
    ignored = ("name", "description", "strict")  # A schema is always enforced.

    definition: dict[str, Any] = Field(default_factory=dict, alias="schema")


class ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def definition(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            message = 'response_format has a json_schema if, and only if, its type is "json_schema"'
            raise Refusal(400, message, "response_format")
        if self.json_schema is not None:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class GenerationRequest(ModelRequest):
    no_effect: ClassVar[NoEffect] = {
        # OpenAI's.
        "best_of": (1,),
        "echo": (False,),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "modalities": (["text"],),
        "parallel_tool_calls": (False, True),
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
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: dict[TokenId, float] = Field(default_factory=dict)
    response_format: ResponseFormat = ResponseFormat(type="text")
    cache_salt: Name | None = None

    def options(self) -> dict[str, Any]:
        """For `Generator.stream`."""
        penalty = self.repetition_penalty
        return {
            "temperature": self.temperature,
            "top_p": self.top_p,
            "stop": self.stop,
            "top_k": 0 if self.top_k == -1 else self.top_k,
            "min_p": self.min_p,
            "repetition_penalty": self.repeat_penalty if penalty is None else penalty,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "logit_bias": {int(token): bias for token, bias in self.logit_bias.items()},
            "json_schema": self.response_format.definition(),
            "cache_salt": self.cache_salt,
        }

    @classmethod
    def asks_for_nothing(cls, name: str, given: Mapping[str, Any]) -> bool:
        match name:
            case "tools" if given.get("tool_choice") == "none":
                return True
            case "functions" if given.get("function_call") == "none":
                return True
        return super().asks_for_nothing(name, given)


class CompletionRequest(GenerationRequest):
    prompt: Texts
    logprobs: Annotated[int | None, BeforeValidator(_top_count)] = None

    def options(self) -> dict[str, Any]:
        return super().options() | {"logprobs": self.logprobs}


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


class CalledFunction(Schema):
    ignored = ("parsed_arguments",)  # openai's client adds it.

    name: Name
    arguments: str


class ToolCall(Schema):
    ignored = ("index",)

    id: Name | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Schema):
    ignored = ("annotations", "cache_control", "parsed")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | None, BeforeValidator(_joined)] = Field(None, validate_default=True)
    name: Name | None = None
    tool_calls: Annotated[list[ToolCall], Field(max_length=MAX_ITEMS, fail_fast=True)] | None = None
    tool_call_id: Name | None = None

    @field_validator("content")
    @classmethod
    def _given(cls, content: str | None, info: ValidationInfo) -> str:
        if content is None and info.data.get("role") != "assistant":
            raise ValueError("only an assistant's message may have no content")
        return content or ""

    def for_template(self) -> dict[str, Any]:
        message = self.model_dump(exclude_none=True)
        if not self.tool_calls:  # A template may ask only whether the key is there.
            message.pop("tool_calls", None)
        return message | {"role": "system" if self.role == "developer" else self.role}


class ChatRequest(GenerationRequest):
    item_schemas: ClassVar[Mapping[str, type[Schema]]] = {"messages": Message}

    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_ITEMS, fail_fast=True)]
    max_completion_tokens: Positive | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: list[Any] | None = None
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] | None = None

    def options(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        return super().options() | {
            "logprobs": self.top_logprobs if self.logprobs else None,
            "tools": self.tools,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "chat_template_kwargs": self.chat_template_kwargs,
        }
