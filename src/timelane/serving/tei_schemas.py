"""The requests of Text Embeddings Inference, and of huggingface_hub's `InferenceClient`."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from .schemas import ModelRequest, Positive, Texts
from .validation import NoEffect, Schema

Strings = Annotated[list[str], Field(min_length=1, fail_fast=True)]


def _lowered(value: Any) -> Any:
    return value.lower() if value in ("Left", "Right") else value


class TextsRequest(ModelRequest):
    truncation_direction: Annotated[Literal["left", "right"], BeforeValidator(_lowered)] | None = (
        None
    )


class EmbedRequest(TextsRequest):
    no_effect: ClassVar[NoEffect] = {"encoding_format": ("float",), "parameters": ({},)}

    inputs: Texts
    normalize: bool = True
    prompt_name: str | None = None
    dimensions: Positive | None = None


class Sentences(Schema):
    source_sentence: str
    sentences: Strings


class SimilarityParameters(TextsRequest):
    prompt_name: str | None = None


class SimilarityRequest(ModelRequest):
    inputs: Sentences
    parameters: SimilarityParameters = SimilarityParameters()


class RankRequest(TextsRequest):
    query: str
    texts: Strings
    raw_scores: bool = False
    return_text: bool = False


class PipelineParameters(Schema):
    """Those of transformers' pipeline for classification."""

    top_k: Positive | None = None
    function_to_apply: Literal["sigmoid", "softmax", "none"] | None = None


class PredictRequest(TextsRequest):
    inputs: str | Annotated[list[Any], Field(min_length=1)]
    raw_scores: bool = False
    parameters: PipelineParameters | None = None


class GenerationParameters(Schema):
    """Those of Text Generation Inference. `CompletionRequest` checks the values."""

    no_effect: ClassVar[NoEffect] = {
        **dict.fromkeys(("decoder_input_details", "details", "watermark"), (False,)),
        **dict.fromkeys(("best_of", "typical_p"), (1,)),
        **dict.fromkeys(("frequency_penalty", "top_n_tokens"), (0,)),
        "return_full_text": (False,),
    }

    do_sample: bool = False
    max_new_tokens: Positive | None = None
    repetition_penalty: Any = None
    seed: Any = None
    stop: Any = None
    temperature: Any = None
    top_k: Any = None
    top_p: Any = None


class GenerateRequest(ModelRequest):
    inputs: str
    parameters: GenerationParameters = GenerationParameters()
    stream: bool = False
